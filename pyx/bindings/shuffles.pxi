# The bodies of the ops that shuffle.
from base.common cimport SHUFFLE
from shuffles.jobs cimport MAX_PERMUTED_LOG2, PermutationJob, SegmentsJob


def permutation(caller, key, int64_t n, index, bint check):
    cdef Call call = open_call(caller.call)
    cdef PermutationJob job
    cdef View view
    if not 0 <= n <= <int64_t>1 << MAX_PERMUTED_LOG2:
        raise ValueError(f"{call.name}: n must be from 0 to 2^{MAX_PERMUTED_LOG2}, but is {n}.")
    if index is not None:
        call.read("index", index, &view, True)
    call.read_key(key, "index", True)
    call.read_shape((n,) if index is None else index.shape)
    places = call.new_samples(&job.out, int64)
    if not job.out.count:
        return places
    job.n, job.index.data = n, NULL
    if index is not None:
        set_strided(&job.index, index, call.held)
    call.set_keys(&job.keys, SHUFFLE, call.rows(), call.draws)
    bad = call.launch("permutation", &job, check and index is not None)
    if bad is not None:
        raise caller.explain(n, index, bad)
    return places


cdef int64_t read_vector(Call call, name, tensor, bint integers) except -1:
    cdef View view
    call.read(name, tensor, &view, integers)
    if view.dims != 1 or (integers and not view.sizes[0]):
        needed = ", and one element more than there are segments" if integers else ""
        raise ValueError(
            f"{call.name}: {name} must have one dimension{needed}, but its shape is "
            f"{tuple(tensor.shape)}."
        )
    return view.sizes[0]


cdef object keys_of_segments(Call call, key, int64_t segments):
    call.broadcast(&segments, 1)
    call.read_key(key, "the segments")
    key = call.key[..., :2] if call.key.shape[call.key.dim() - 1] == 3 else call.key
    if key.dim() > 1:
        return key
    return derive_keys(key, torch.arange(segments, device=key.device), True)


cdef object in_order_of_arrival(offsets, arrivals):
    """The places of the weights, sorted within each segment. Only a GPU sorts them all."""
    order = arrivals.argsort(stable=True)
    segments = torch.searchsorted(offsets.long().contiguous(), order, right=True)
    return order[segments.argsort(stable=True)]


def segments(caller, offsets, key, int64_t k, weights, bint replacement):
    cdef Call call = open_call(caller.call)
    cdef SegmentsJob job
    cdef int64_t most
    job.segments = read_vector(call, "offsets", offsets, True) - 1
    job.k, job.replacement, job.is_weighted = k, replacement, weights is not None
    job.limit = <int64_t>1 << MAX_PERMUTED_LOG2
    if job.is_weighted:
        job.limit = read_vector(call, "weights", weights, False)
    if k < 0:
        raise ValueError(f"{call.name}: k must not be negative, but is {k}.")
    if replacement and (multiply_overflows(k, job.segments, &most) or most >> MAX_PERMUTED_LOG2):
        raise BadValueError(f"{call.name}: {k} draws from each segment are too many to allocate.")
    own_keys = keys_of_segments(call, key, job.segments)
    most = job.segments + 1
    ends = call.new(&most, 1, int64).zero_()
    job.total = 0
    if not job.segments:
        return call.new(&job.total, 1, int64), ends

    job.ends, job.keys = <int64_t*>output(ends, call.held), <uint64_t*>packed(own_keys, call.held)
    set_strided(&job.offsets, offsets, call.held)
    if job.is_weighted:
        set_strided(&job.weights, weights, call.held)
    work = call.new(&job.limit, 1, int64) if job.is_weighted and not call.runs_on_host() else None
    job.work = <int64_t*>output(work, call.held)
    bad = call.launch("count_segments", &job, True)
    if bad is not None:
        raise caller.explain(offsets, weights, bad)
    job.total = ends.cumsum_(0)[job.segments].item()
    places = call.new(&job.total, 1, int64)
    if work is not None:
        work = work.cumsum_(0) if replacement else in_order_of_arrival(offsets, work)
        job.work = <int64_t*>output(work, call.held)
    job.places, call.most_elements = <int64_t*>output(places, call.held), max(job.total, most)
    call.launch("draw_segments", &job, False)
    return places, ends
