# The bodies of the ops on logits. `filters` is the settings, and then the bitmask.
from torchmx._native.constants import PENALTY_PLACES, SETTING_PLACES
from torchmx._native.direct import is_recorded

from libc.math cimport sqrt

from base.common cimport MAX_DIMS, MULTINOMIAL, RACE
from logits.jobs cimport (LISTED_LOG2, PENALTIES, SETTINGS, TOP_K, BitmaskJob,
                          CategoricalJob, GradientJob, LogitBatch, PenaltyJob, ScoredBatch,
                          SoftmaxJob, Summary, neutral_setting)

cdef tuple NO_FILTERS = (None,) * (SETTINGS + 1)
cdef list setting_names = sorted(SETTING_PLACES, key=SETTING_PLACES.get)
cdef list penalty_names = sorted(PENALTY_PLACES, key=PENALTY_PLACES.get)
cdef int64_t SUMMARY_SIZE = sizeof(Summary) // sizeof(double)


cdef int64_t read_rows(Call call, Strided* rows, name, data, bint is_weights=False) except -1:
    """Take the batch shape from logits, or from weights, and return the categories."""
    cdef View view
    if not (is_weights or data.dtype.is_floating_point):
        raise TypeError(f"{call.name}: logits must hold floats, not {data.dtype}.")
    call.read(name, data, &view)
    cdef int64_t categories = call.count_categories(name, data, &view, LISTED_LOG2)
    call.broadcast(view.sizes, view.dims - 1)
    set_strided(rows, data, call.held)
    return categories


cdef int read_setting(
    Call call, Strided* by_row, double* constant, name, setting, bint integers=False
) except -1:
    """A number must be in range."""
    cdef View view
    by_row.data = NULL
    if is_number(setting):
        constant[0] = setting
        return 0
    call.read(name, setting, &view, integers)
    if not call.spreads_over_batch(view.sizes, view.dims):
        raise ValueError(
            f"{call.name}: {name} has shape {tuple(setting.shape)}, which does not broadcast to "
            f"the batch shape of logits, {call.batch_shape()}."
        )
    return call.set_batched(by_row, setting)


cdef int read_bitmask(Call call, LogitBatch* batch, bitmask) except -1:
    cdef View view
    cdef int64_t words = batch.words()
    if bitmask.dtype is not torch.int32:
        raise TypeError(
            f"{call.name}: bitmask must be int32, with a bit for each category, not "
            f"{bitmask.dtype}. To pack booleans, pass them to categorical_bitmask."
        )
    call.read("bitmask", bitmask, &view)
    if not view.dims or view.sizes[view.dims - 1] != words:
        raise ValueError(
            f"{call.name}: bitmask has shape {tuple(bitmask.shape)}, but the {batch.categories} "
            f"categories of logits need {words} words in its last dimension. Size it for the "
            "model's logits, which may be more than the tokenizer's tokens."
        )
    if not call.spreads_over_batch(view.sizes, view.dims - 1):
        raise ValueError(
            f"{call.name}: bitmask has shape {tuple(bitmask.shape)}, whose leading dimensions do "
            f"not broadcast to the batch shape of logits, {call.batch_shape()}."
        )
    cdef Sizes sizes = call.sizes
    sizes.push_back(words)
    bitmask = bitmask if view.strides[view.dims - 1] == 1 else bitmask.contiguous()
    set_broadcast(&batch.bitmask, bitmask, sizes.data(), sizes.size(), sizes.size(), call.held)
    return 0


cdef int read_logits(
    Call call, LogitBatch* batch, name, logits, tuple filters, bint is_weights=False
) except -1:
    cdef int i
    batch.categories = read_rows(call, &batch.logits, name, logits, is_weights)
    batch.rows, batch.weighted = call.rows(), is_weights
    batch.cuts, batch.bitmask.data = <double*>NULL, NULL
    for i in range(SETTINGS):
        if filters[i] is None:
            batch.settings[i].data, batch.constants[i] = NULL, neutral_setting(i)
        else:
            read_setting(
                call, &batch.settings[i], &batch.constants[i], setting_names[i], filters[i],
                i == TOP_K,
            )
    if filters[SETTINGS] is not None:
        read_bitmask(call, batch, filters[SETTINGS])
    return 0


cdef char* read_by_row(Call call, name, tensor, dtype, const int64_t* own, int dims) except? NULL:
    """For what one kernel op hands to another: a tensor of those sizes for each row, or None."""
    cdef View view
    if tensor is None:
        return NULL
    call.read(name, tensor, &view)
    if not (
        tensor.dtype is dtype and view.dims == call.batch_dims + dims
        and call.starts_with_batch(&view)
        and starts_with(view.sizes + call.batch_dims, dims, own, dims)
    ):
        wanted = call.batch_shape() + tuple([own[dim] for dim in range(dims)])
        raise ValueError(f"{call.name}: {name} must be a tensor of {dtype} in shape {wanted}.")
    return packed(tensor, call.held)


cdef double* read_cuts(Call call, cuts) except? NULL:
    cdef int64_t two = 2
    return <double*>read_by_row(call, "cuts", cuts, float64, &two, 1)


cdef tuple draw_categories(
    Call call, CategoricalJob* job, name, key, shape, bint check, list log_probs
):
    """Returns the samples and the first bad row. With no draws, it still checks and cuts logits."""
    call.read_key(key, name)
    call.read_shape(shape)
    job.draws = call.draws
    if check and not job.replacement and job.rows and job.draws > job.categories:
        return None, 0  # Before their memory is sought.
    samples = call.new_samples(&job.out, int64)
    if log_probs is not None:
        log_probs.append(call.new_result(float32))
        job.log_probs = <float*>output(log_probs[0], call.held)
    if not job.out.count:
        reads_rows = job.rows and not job.weighted and (check or job.cuts != NULL)
        return samples, launch_for_cuts(call, job, check) if reads_rows else None
    if job.replacement:
        call.set_keys(&job.keys, MULTINOMIAL, job.rows, job.draws)
    else:
        call.set_keys(&job.keys, RACE, job.rows, job.categories)
    return samples, call.launch("categorical", job, check)


cdef object launch_for_cuts(Call call, CategoricalJob* job, bint check):
    job.log_probs, job.out.data, job.out.dtype, job.out.count = <float*>NULL, NULL, 0, 0
    job.draws, job.replacement = 0, True
    if job.cuts == NULL:
        job.cuts = <double*>output(call.new_for_rows(float64, 2), call.held)
    return call.launch("categorical", job, check)


cpdef tuple categorical(
    caller, logits, key, temperature, top_k, top_p, min_p, shape, bint replacement, bint get_prob,
    bint get_cut, bint check, bitmask=None, bint omits_unwanted=False,
):
    cdef Call call = open_call(caller.call)
    cdef CategoricalJob job
    filters = temperature, top_k, top_p, min_p, bitmask
    read_logits(call, &job, "logits", logits, filters)
    if get_prob and not replacement:
        raise ValueError(f"{call.name}: without replacement, log-probabilities come from the cut.")
    cuts = call.new_for_rows(float64, 2 * get_cut) if get_cut or not omits_unwanted else None
    job.log_probs, job.replacement = <float*>NULL, replacement
    job.cuts = <double*>output(cuts if get_cut else None, call.held)
    log_probs = [] if get_prob else None
    samples, bad = draw_categories(call, &job, "logits", key, shape, check, log_probs)
    if bad is not None:
        raise caller.explain(caller, logits, filters, bad, shape)
    if get_prob:
        return samples, log_probs[0], cuts
    return samples, None if omits_unwanted else call.new_for_rows(float32, 0), cuts


def sample_categorical(tuple bound, *given):
    """The public op. `bound` is a caller, and a function that adds to `categorical`'s results."""
    logits, shape, get_prob, dtype, t, k, p, m, replacement, key, generator, check, bitmask = given
    if get_prob or not (dtype is None or dtype is int64) or not logits.is_cpu:
        return bound[1](*given)
    return [categorical(
        bound[0], logits, (key, generator), t, k, p, m, shape, replacement, False, False, check,
        bitmask, True,
    )[0]]


def find_cuts(caller, logits, temperature, top_k, top_p, min_p, bitmask, name, bint check):
    cdef Call call = open_call(name)
    cdef CategoricalJob job
    filters = temperature, top_k, top_p, min_p, bitmask
    read_logits(call, &job, "logits", logits, filters)
    cuts = call.new_for_rows(float64, 2)
    job.cuts = <double*>output(cuts, call.held)
    bad = launch_for_cuts(call, &job, check) if job.rows else None
    if bad is not None:
        raise caller.explain(name, logits, filters, bad)
    return cuts


def kept_bitmask(caller, logits, bitmask, cuts):
    cdef Call call = open_call(caller.call)
    cdef BitmaskJob job
    read_logits(call, &job, "logits", logits, (None, None, None, None, bitmask))
    job.cuts = read_cuts(call, cuts)
    kept = call.new_for_rows(torch.int32, job.words())
    if job.rows:
        job.out = <uint32_t*>output(kept, call.held)
        call.launch("bitmask", &job, False)
    return kept


cdef Call open_scoring(ScoredBatch* job, logits, tuple filters, cuts, samples):
    """The call's sizes are those of the log-probabilities: with no samples, of every category."""
    cdef Call call = open_call(
        "categorical_log_softmax" if samples is None else "categorical_log_prob"
    )
    cdef View view
    cdef int dim
    read_logits(call, job, "logits", logits, filters)
    job.cuts, job.every_category, job.draws = read_cuts(call, cuts), samples is None, 0
    job.samples = NULL
    if samples is None:
        call.sizes.push_back(job.categories)
        return call
    if call.read("samples", samples, &view, True) != I64:
        raise TypeError(f"{call.name}: the kernel's samples must be int64, not {samples.dtype}.")
    if not call.starts_with_batch(&view):
        raise ValueError(
            f"{call.name}: samples has shape {tuple(samples.shape)}, which must start with the "
            f"batch shape of logits, {call.batch_shape()}."
        )
    for dim in range(call.batch_dims, view.dims):
        call.sizes.push_back(view.sizes[dim])
    if job.rows:
        job.draws = product(view.sizes, call.batch_dims, view.dims)
    job.samples = <int64_t*>packed(samples, call.held)
    return call


cpdef tuple softmax(
    caller, logits, temperature, bitmask, cuts, samples, bint pads, bint check,
    bint get_entropy=True, bint get_summaries=True,
):
    """Without `get_summaries`, a result that is not wanted may be None."""
    cdef SoftmaxJob job
    filters = temperature, None, None, None, bitmask
    cdef Call call = open_scoring(&job, logits, filters, cuts, samples)
    cdef bint needs_all = not call.runs_on_host()
    dtype = float64 if job.logits.dtype == F64 else float32
    log_probs = call.new_result(dtype)
    entropy = call.new_for_rows(dtype) if get_entropy or needs_all else None
    summaries = call.new_for_rows(float64, SUMMARY_SIZE) if get_summaries or needs_all else None
    if job.rows:
        job.log_probs, job.entropy = output(log_probs, call.held), output(entropy, call.held)
        job.summaries, job.pads = <Summary*>output(summaries, call.held), pads
        bad = call.launch("softmax", &job, check)
        if bad is not None:
            raise caller.explain(call.name, logits, filters, samples, pads, bad)
    if get_summaries and not get_entropy:
        entropy = call.new_for_rows(dtype, 0)
    return log_probs, entropy, summaries


def log_prob(tuple bound, *given):
    """The public op. `bound` is a caller, and a function for calls with a cut or a gradient."""
    logits, samples, get_entropy, t, k, p, m, bitmask, check = given
    if not (
        k is p is m is None and (t is None or (type(t) is float and t != 0)) and logits.is_cpu
        and (samples is None or samples.dtype is int64)
    ) or is_recorded((logits,)):
        return bound[1](*given)
    results = softmax(bound[0], logits, t, bitmask, None, samples, True, check, get_entropy, False)
    return [results[0], results[1]] if get_entropy else [results[0]]


def log_softmax(tuple bound, logits, *rest):
    return log_prob(bound, logits, None, False, *rest)[0]


def softmax_gradient(
    caller, logits, temperature, bitmask, cuts, samples, summaries, by_log_probs, by_entropy
):
    cdef GradientJob job
    cdef Call call = open_scoring(
        &job, logits, (temperature, None, None, None, bitmask), cuts, samples
    )
    cdef View view
    dtype = float64 if job.logits.dtype == F64 else float32
    job.summaries = <Summary*>read_by_row(call, "summaries", summaries, float64, &SUMMARY_SIZE, 1)
    job.by_entropy = read_by_row(call, "by_entropy", by_entropy, dtype, NULL, 0)
    call.read("by_log_probs", by_log_probs, &view)
    if by_log_probs.dtype is not dtype or tuple(by_log_probs.shape) != tuple(call.sizes):
        raise ValueError(
            f"{call.name}: by_log_probs must be a tensor of {dtype} in shape {tuple(call.sizes)}."
        )
    gradient = call.new_for_rows(logits.dtype, job.categories)
    if not job.rows:
        return gradient
    pulls = by_log_probs
    # Many samples are first summed by category. The CPU kernel goes through a row's for each tile
    # of 1,024 logits, and the CUDA kernel compares every pair of them.
    cdef double most = 1024 if call.runs_on_host() else sqrt(job.categories + 64)
    if job.draws > most or (samples is None and not is_contiguous(&view)):
        # The kernel can read these from the memory that it overwrites.
        pulls = gradient if gradient.dtype is dtype else call.new_for_rows(dtype, job.categories)
        if samples is None:
            pulls.copy_(by_log_probs)
        else:
            given = samples.reshape(job.rows, job.draws)
            indices = given.clamp(0, job.categories - 1)
            counted = by_log_probs.reshape(job.rows, job.draws).where(given == indices, 0)
            pulls.zero_().view(job.rows, job.categories).scatter_add_(1, indices, counted)
            job.every_category, job.draws, job.samples = True, 0, <int64_t*>NULL
    job.by_log_probs = packed(pulls, call.held)
    set_samples(&job.out, gradient, call.held)
    call.launch("softmax_gradient", &job, False)
    return gradient


def eager_softmax_gradient(tuple bound, *given):
    """`bound` is a caller, and a function for pulls that only the dispatcher can read.

    Those of `is_grads_batched` look like any tensor from Python, but have no memory of their own.
    """
    cdef View view
    for pull in given[len(given) - 2:]:
        if pull is not None and not (
            can_describe(pull, &view) and (view.data or not product(view.sizes, 0, view.dims))
        ):
            return bound[1](*given)
    return softmax_gradient(bound[0], *given)


cpdef tuple penalized(
    caller, logits, history, repetition, frequency, presence, bint check, bint in_place=False
):
    """`in_place` is for the CPU, and for logits that `can_change` allows. It then gives Nones."""
    cdef Call call = open_call(caller.call)
    cdef PenaltyJob job
    cdef View view
    cdef int i
    job.categories = read_rows(call, &job.logits, "logits", logits)
    call.read("history", history, &view, True)
    if view.dims != call.batch_dims + 1 or not call.starts_with_batch(&view):
        raise ValueError(
            f"{call.name}: history has shape {tuple(history.shape)}, which must be the batch shape "
            f"of logits, {call.batch_shape()}, and then a dimension of tokens."
        )
    if view.sizes[view.dims - 1] >> 32:  # Tokens are counted in 32 bits.
        raise ValueError(
            f"{call.name}: a row of history must have under 2^32 tokens, but has "
            f"{view.sizes[view.dims - 1]}."
        )
    job.rows, job.length = call.rows(), set_rows(&job.history, history, call.held)
    penalties = repetition, frequency, presence
    for i in range(PENALTIES):
        read_setting(call, &job.settings[i], &job.constants[i], penalty_names[i], penalties[i])
    places = values = None
    if not in_place:
        places = call.new_for_rows(int64, job.length)
        values = call.new_for_rows(float64 if job.logits.dtype == F64 else float32, job.length)
    if job.rows and job.length:
        job.places, job.values = <int64_t*>output(places, call.held), output(values, call.held)
        bad = call.launch("penalties", &job, check)
        if bad is not None:
            raise caller.explain(logits, history, penalties, bad)
    return places, values


cdef bint can_change(logits) except -1:
    """Whether a CPU kernel may write into them. Where torch would refuse that, it is left to."""
    cdef View view
    cdef int dim
    if not (logits.is_cpu and can_describe(logits, &view) and view.dims <= MAX_DIMS):
        return False
    for dim in range(view.dims):
        if view.strides[dim] == 0 and view.sizes[dim] > 1:
            return False
    return open_call(None).runs_on_host() and (
        not logits.is_inference() or torch.is_inference_mode_enabled()
    )


def penalize(tuple bound, logits, history, repetition, frequency, presence, bint check):
    """The public op. `bound` is a caller, and a function for the less usual calls."""
    penalties = (
        1.0 if repetition is None else repetition, 0.0 if frequency is None else frequency,
        0.0 if presence is None else presence,
    )
    if is_recorded(penalties + (logits,)) or not can_change(logits):
        return bound[1](logits, history, *penalties, check)
    # A penalty may be a view of the logits, which change while the kernel reads it.
    own = [x if is_number(x) else x.clone() for x in penalties]
    penalized(bound[0], logits, history, own[0], own[1], own[2], check, True)
    increment_version(logits)
