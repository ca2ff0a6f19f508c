# The bodies of the ops that draw from weights.
from base.common cimport ALIAS, MULTINOMIAL
from weights.jobs cimport AliasCell, AliasJob, MultinomialJob


cdef enum:
    # The integer rule drops up to 2^-62 of the total for each category.
    MAX_WEIGHTS_LOG2 = 36


cpdef multinomial(caller, data, key, shape, dtype, bint normalized, bint check, out=None):
    cdef Call call = open_call(caller.call)
    cdef MultinomialJob job
    cdef View view
    name, dtype = caller.data, named_dtype(call.name, dtype)
    cdef bint is_float = call.read(name, data, &view) <= F64
    call.check_dtype(dtype, check)
    if normalized and not is_float:
        raise TypeError(
            f"{call.name}: get_prob needs float probabilities, but data is {data.dtype}."
        )
    job.categories = call.count_categories(name, data, &view, MAX_WEIGHTS_LOG2)
    if job.categories - 1 > largest_exact(codes[dtype]):
        checks.check_index_dtype(call.name, name, job.categories, dtype)
    call.broadcast(view.sizes, view.dims - 1)
    call.read_key(key, name)
    call.read_shape(shape)
    job.rows, job.draws, job.normalized = call.rows(), call.draws, normalized
    if not call.is_nonempty():
        if check and job.rows:  # Bad rows are refused even for no draws.
            multinomial(caller, data, call.key, (), dtype, normalized, check)
        return call.new_result(dtype)
    set_strided(&job.weights, data, call.held)
    samples = call.new_samples(&job.out, dtype, out)
    call.set_keys(&job.keys, MULTINOMIAL, job.rows, job.draws)
    bad = call.launch("multinomial", &job, check)
    if bad is not None:
        raise caller.explain(caller, data, bad)
    return samples


def sample_multinomial(tuple bound, data, shape, get_prob, dtype, key, generator, check, out=None):
    """The public op. `bound` is a caller, and what adds log-probabilities to the samples."""
    dtype = torch_int32 if dtype is None else dtype
    samples = multinomial(bound[0], data, (key, generator), shape, dtype, get_prob, check, out)
    return bound[1](data, samples, check) if get_prob else [samples]


def race(caller, weights, key, draws, bint check):
    cdef Call call = open_call(caller.call)
    cdef CategoricalJob job
    read_logits(call, &job, caller.data, weights, NO_FILTERS, True)
    job.log_probs, job.replacement = <float*>NULL, False
    samples, bad = draw_categories(call, &job, caller.data, key, (draws,), check, None)
    if bad is not None:
        raise caller.explain(caller, weights, bad, draws)
    if check and job.rows and not job.draws:  # Bad rows are refused even for no draws.
        race(caller, weights, call.key, 1, check)
    return samples


def alias(caller, table, key, shape):
    cdef Call call = open_call(caller.call)
    cdef AliasJob job
    cdef View view
    if (
        call.read("table", table, &view) != I64 or view.dims != 2 or view.sizes[1] != 2
        or not 0 < view.sizes[0] <= <int64_t>1 << 32
    ):
        raise caller.explain(table)
    job.count = view.sizes[0]
    call.read_key(key, "table", True)
    call.read_shape(shape)
    samples = call.new_samples(&job.out, int64)
    if job.out.count:
        job.cells = <AliasCell*>packed(table, call.held)
        call.set_keys(&job.keys, ALIAS, job.out.count, 1)
        call.launch("alias", &job, False, (table,))
    return samples
