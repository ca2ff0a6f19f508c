"""Plain calls of the samplers, from checks to launch. In Python that would outlast a small draw.

A *plain* call is unobserved and on the CPU, has one key or none, makes at least one draw, and would
pass every check of torchmx/_ops/. Each function here takes a sampler's general function, and gives
one that makes plain calls itself and passes the others on. `explain` words the error for bad input.
"""
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy

import torch

from torchmx._backend import devices
from torchmx._backend.cpu import Cpu
from torchmx._core import compat
from torchmx._core.dtypes import CODES, LARGEST_EXACT

from base.common cimport (ALL_GOOD, F32, F64, FOLD_IN, I64, MAX_DIMS, MULTINOMIAL, RACE, SPLIT,
                          U8, DeriveJob, Entry, Keys, Launch, Samples, Strided)
from bindings.views cimport (DLPACK_CPU, ExchangeApi, View, address_of, describe, find_exchange_api,
                             product, spread)
from elementwise.jobs cimport (MAX_PARAMETERS, POISSON_KERNEL, ElementwiseJob, PoissonJob,
                               gives_counts, kernel_of, stream_of_rule)
from logits.jobs cimport (LISTED_LOG2, SETTINGS, CategoricalJob, LogitBatch, SoftmaxJob, Summary,
                          neutral_setting)
from weights.jobs cimport MultinomialJob


cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)
    # Lists and their conversion to tuples would take a tenth of a tiny call.
    PyObject* new_int "PyLong_FromLongLong"(int64_t value) except NULL
    void PyTuple_SET_ITEM(tuple items, Py_ssize_t place, PyObject* owned)


cdef enum:
    # Releasing the GIL would take a good share of a call with fewer elements than this.
    BRIEF = 1024
    # What a kernel writes for so many rows fits on the stack.
    FEW_ROWS = 512

cdef const ExchangeApi* exchange = find_exchange_api()
cdef dict codes = CODES, largest_exact = LARGEST_EXACT, backends = vars(devices)
cdef object empty_on_cpu = compat.empty_on_cpu, int64 = torch.int64, float32 = torch.float32
cdef tuple no_filters = (None,) * (SETTINGS + 1)
cdef object cpu_backend = Cpu, LOWEST = -2**63, HIGHEST = 2**63 - 1


cdef class KeyTensor:
    """What `key_for` would draw from the default generator is drawn into one of these."""
    cdef object fill
    cdef char* words

    def __init__(self):
        with torch.inference_mode(False):
            tensor = torch.empty(2, dtype=int64, device="cpu")
        self.fill, self.words = tensor.random_, address_of(tensor)


cdef list spare_key_tensors = []  # A thread takes one while it draws a key.


cdef struct Call:
    Entry entry
    int dims, batch_dims  # Of the result.
    int64_t sizes[MAX_DIMS]
    int64_t rows, draws  # The batch's elements, and the draws for each.
    int dtype
    uint64_t key[2]


cdef bint view_on_cpu(tensor, View* view) except -1:
    try:
        describe(exchange, tensor, view)
    except (RuntimeError, BufferError):  # It is sparse, nested or quantized.
        return False
    return view.device_type == DLPACK_CPU and view.dims <= MAX_DIMS


cdef bint read_input(tensor, View* view, Strided* strided) except -1:
    if not view_on_cpu(tensor, view):
        return False
    strided.dtype = codes.get(tensor.dtype, -1)
    return strided.dtype >= 0


cdef bint read_key(key, uint64_t* words) except -1:
    """False unless it is one key, on the CPU."""
    cdef View view
    if not (view_on_cpu(key, &view) and key.dtype is int64):
        return False
    if view.dims != 1 or view.sizes[0] != 2 or view.strides[0] != 1:
        return False
    memcpy(words, address_of(key), 2 * sizeof(uint64_t))
    return True


cdef void point_at(Strided* strided, const void* data, int dtype, int64_t count) noexcept:
    strided.data, strided.dtype, strided.dims = data, dtype, 1
    strided.count, strided.sizes[0], strided.strides[0] = count, count, 1


cdef bint open_call(Call* call, str kernel, shape, dtype, key, bint check) except -1:
    """Complete a call that has its batch shape. False if it is not plain."""
    cdef int64_t count = 1
    cdef int dim
    backend = backends["for_cpu_tensors"]
    call.dims, call.dtype = call.batch_dims + len(shape), codes.get(dtype, -1)
    if type(backend) is not cpu_backend or call.dims > MAX_DIMS:
        return False
    if call.dtype < 0 or (call.dtype >= U8 and not check):
        return False
    for dim in range(call.batch_dims, call.dims):
        call.sizes[dim] = shape[dim - call.batch_dims]
    for dim in range(call.dims):
        if call.sizes[dim] <= 0 or multiply_overflows(count, call.sizes[dim], &count):
            return False
    if key is not None and not read_key(key, call.key):
        return False
    call.entry = <Entry><uintptr_t>(<dict>backend.entries)[kernel]
    call.rows = product(call.sizes, 0, call.batch_dims)
    call.draws = count // call.rows
    return True


cdef object allocate(const Call* call, dtype, View* view):
    cdef tuple sizes = PyTuple_New(call.dims), strides = PyTuple_New(call.dims)
    cdef int dim
    for dim in range(call.dims):
        PyTuple_SET_ITEM(sizes, dim, new_int(call.sizes[dim]))
        PyTuple_SET_ITEM(strides, dim, new_int(product(call.sizes, dim + 1, call.dims)))
    tensor = empty_on_cpu(sizes, strides, dtype)
    describe(exchange, tensor, view)
    return tensor


cdef object new_samples(Call* call, dtype, key, int stream, Keys* keys, Samples* out):
    """It also draws the key, if none was given."""
    cdef View view
    cdef KeyTensor drawn
    samples = allocate(call, dtype, &view)
    if key is None:
        drawn = spare_key_tensors.pop() if spare_key_tensors else KeyTensor()
        drawn.fill(LOWEST, HIGHEST)
        memcpy(call.key, drawn.words, sizeof(call.key))
        spare_key_tensors.append(drawn)
    out.data, out.dtype, out.count = view.data, call.dtype, call.rows * call.draws
    out.must_resolve = False
    keys.data, keys.words, keys.stream, keys.skipped = call.key, 2, stream, 0
    keys.draws_per_row, keys.draws_per_key = call.draws, out.count
    return samples


cdef int64_t run(const Call* call, const void* job, int64_t inputs, bint check) except -1:
    """Returns the first bad index, or ALL_GOOD."""
    cdef int64_t first_bad = ALL_GOOD
    cdef Launch here = Launch(0, NULL, NULL, NULL)
    cdef const char* error
    if check:
        here.first_bad = &first_bad
    if inputs < BRIEF and call.rows * call.draws < BRIEF:
        error = call.entry(job, &here)
    else:
        with nogil:
            error = call.entry(job, &here)
    if error != NULL:
        raise MemoryError(f"torchmx: {error.decode()}.")
    return first_bad


cdef bint broadcast(Call* call, const View* views, int count) noexcept:
    """Set the batch shape. False if the tensors do not broadcast."""
    cdef int i, dim, at
    call.batch_dims = 0
    for i in range(count):
        call.batch_dims = max(call.batch_dims, views[i].dims)
    for at in range(call.batch_dims):
        call.sizes[at] = 1
        for i in range(count):
            dim = at - call.batch_dims + views[i].dims
            if dim >= 0 and views[i].sizes[dim] != 1:
                if call.sizes[at] != 1 and call.sizes[at] != views[i].sizes[dim]:
                    return False
                call.sizes[at] = views[i].sizes[dim]
    return True


cdef object draw_elements(int rule, tuple parameters, shape, given, key, bint check, explain):
    """A `given` dtype of None is float32, which must resolve the draws."""
    dtype = float32 if given is None else given
    cdef ElementwiseJob job
    cdef PoissonJob poisson
    cdef View views[MAX_PARAMETERS]
    cdef Call call
    cdef int i, count = len(parameters), stream = stream_of_rule(rule)
    job.rule = rule
    for i in range(count):
        views[i].dims, job.inputs[i].tensor.data = 0, NULL
        if isinstance(parameters[i], (float, int)):
            job.inputs[i].constant, job.inputs[i].tensor.dtype = parameters[i], -1
        elif not read_input(parameters[i], &views[i], &job.inputs[i].tensor):
            return None
    kernel = kernel_of(rule)
    if not (broadcast(&call, views, count) and open_call(&call, kernel, shape, dtype, key, check)):
        return None
    if call.dtype > F64 and not gives_counts(rule):
        return None
    # The Poisson kernel repeats each rate for its draws itself.
    cdef int dims = call.batch_dims if rule == POISSON_KERNEL else call.dims
    for i in range(count):
        if job.inputs[i].tensor.dtype >= 0:
            spread(
                &job.inputs[i].tensor, parameters[i], &views[i], call.sizes, dims, call.batch_dims
            )
    cdef int64_t bad
    if rule == POISSON_KERNEL:
        poisson.rates, poisson.draws = job.inputs[0].tensor, call.draws
        if poisson.rates.dtype < 0:
            point_at(&poisson.rates, &job.inputs[0].constant, F64, 1)
        draws = new_samples(&call, dtype, key, stream, &poisson.keys, &poisson.out)
        poisson.out.must_resolve = given is None
        bad = run(&call, &poisson, 0, check)
    else:
        draws = new_samples(&call, dtype, key, stream, &job.keys, &job.out)
        job.out.must_resolve = given is None
        bad = run(&call, &job, 0, check)
    if bad != ALL_GOOD:
        raise explain(parameters, draws, bad, len(shape), given)
    return draws


def elementwise(general, int rule, needs_gradient, explain):
    """`needs_gradient` is None for a distribution that has none."""

    def sample(tuple parameters, shape, dtype, key, generator, check, out=None):
        if out is None and generator is None:
            if needs_gradient is None or not needs_gradient(parameters):
                draws = draw_elements(rule, parameters, shape, dtype, key, check, explain)
                if draws is not None:
                    return draws
        return general(parameters, shape, dtype, key, generator, check, out)

    return sample


cdef int64_t open_rows(
    Call* call, Strided* strided, str kernel, data, shape, dtype, key, bint check
) except -1:
    """The number of categories, or 0 if the call is not plain."""
    cdef View view
    if not (read_input(data, &view, strided) and view.dims):
        return 0
    cdef int64_t categories = view.sizes[view.dims - 1]
    call.batch_dims = view.dims - 1
    memcpy(call.sizes, view.sizes, call.batch_dims * sizeof(int64_t))
    if not open_call(call, kernel, shape, dtype, key, check):
        return 0
    if not (0 < categories <= <int64_t>1 << LISTED_LOG2 and categories - 1 <= largest_exact[dtype]):
        return 0
    spread(strided, data, &view, view.sizes, view.dims, view.dims)
    return categories


def weights(general, with_log_probs, explain):
    def sample(data, shape, get_prob, dtype, key, generator, check, out=None):
        cdef MultinomialJob job
        cdef Call call
        job.categories, job.normalized = 0, get_prob
        if out is None and generator is None:
            job.categories = open_rows(
                &call, &job.weights, "multinomial", data, shape, dtype, key, check
            )
        if not job.categories or (job.normalized and job.weights.dtype > F64):
            return general(data, shape, get_prob, dtype, key, generator, check, out)
        job.rows, job.draws = call.rows, call.draws
        samples = new_samples(&call, dtype, key, MULTINOMIAL, &job.keys, &job.out)
        cdef int64_t bad = run(&call, &job, job.weights.count, check)
        if bad != ALL_GOOD:
            raise explain(data, bad)
        return with_log_probs(data, samples, True, check) if job.normalized else [samples]

    return sample


cdef bint read_filters(LogitBatch* job, filters) except -1:
    """False if any is a tensor."""
    cdef int i
    job.bitmask.data, job.cuts = NULL, <double*>NULL
    for i in range(SETTINGS):
        setting, job.settings[i].data = filters[i], NULL
        if not (setting is None or isinstance(setting, (float, int))):
            return False
        job.constants[i] = neutral_setting(i) if setting is None else setting
    return filters[SETTINGS] is None


def race(general, explain):
    def sample(data, draws, key, generator, check):
        cdef CategoricalJob job
        cdef Call call
        job.categories = 0
        if generator is None:
            job.categories = open_rows(
                &call, &job.logits, "categorical", data, (draws,), int64, key, check
            )
        if not job.categories or call.draws > job.categories:
            return general(data, draws, key, generator, check)
        read_filters(&job, no_filters)
        job.rows, job.draws, job.replacement, job.weighted = call.rows, call.draws, False, True
        job.log_probs = NULL
        samples = new_samples(&call, int64, key, RACE, &job.keys, &job.out)
        job.keys.draws_per_row, job.keys.draws_per_key = job.categories, job.logits.count
        cdef int64_t bad = run(&call, &job, job.logits.count, check)
        if bad != ALL_GOOD:
            raise explain(data, bad, draws)
        return samples

    return sample


def logits(general, is_differentiated, explain):
    def sample(
        data, shape, get_prob, dtype, key, generator, check, filters=no_filters, replacement=True
    ):
        cdef CategoricalJob job
        cdef Call call
        cdef View view
        job.categories = 0
        if generator is None and replacement and dtype is int64 and read_filters(&job, filters):
            job.categories = open_rows(
                &call, &job.logits, "categorical", data, shape, dtype, key, check
            )
        # The kernel's log-probabilities are float32, and have no gradient.
        if (
            not job.categories or job.logits.dtype > (F32 if get_prob else F64)
            or (get_prob and is_differentiated(data))
        ):
            return general(
                data, shape, get_prob, dtype, key, generator, check, filters, replacement
            )
        job.rows, job.draws, job.replacement, job.weighted = call.rows, call.draws, True, False
        job.log_probs = NULL
        results = [new_samples(&call, dtype, key, MULTINOMIAL, &job.keys, &job.out)]
        if get_prob:
            results.append(allocate(&call, float32, &view))
            job.log_probs = <float*>view.data
        cdef int64_t bad = run(&call, &job, job.logits.count, check)
        if bad != ALL_GOOD:
            raise explain(data, filters, bad, call.draws)
        return results

    return sample


def log_probs(general, is_differentiated):
    """For one sample a row, and no filter but a temperature. It passes bad input on too."""

    def score(data, samples, filters, get_entropy, pads, check):
        cdef SoftmaxJob job
        cdef Call call
        cdef View view
        cdef Strided given
        cdef Summary summaries[FEW_ROWS]
        cdef float entropy[FEW_ROWS]
        job.categories = 0
        if (
            samples is not None and read_filters(&job, filters) and not job.may_cut()
            and not is_differentiated(data) and read_input(samples, &view, &given)
        ):
            job.categories = open_rows(&call, &job.logits, "softmax", data, (), int64, None, True)
        if (
            job.categories and job.logits.dtype <= F32 and call.rows <= FEW_ROWS
            and given.dtype == I64 and view.dims == call.dims and samples.is_contiguous()
            and memcmp(view.sizes, call.sizes, call.dims * sizeof(int64_t)) == 0
        ):
            job.rows, job.draws, job.samples = call.rows, 1, <int64_t*>address_of(samples)
            job.weighted, job.every_category, job.pads = False, False, pads
            results = [allocate(&call, float32, &view)]
            job.log_probs, job.summaries, job.entropy = view.data, summaries, entropy
            if get_entropy:
                results.append(allocate(&call, float32, &view))
                job.entropy = view.data
            if run(&call, &job, job.logits.count, True) == ALL_GOOD:
                return results
        return general(data, samples, filters, get_entropy, pads, check)

    return score


def derived_keys(general, bint split):
    """For `split(key, n)`, or else `fold_in(key, data)`. A few keys need no kernel."""

    def derive(key, number):
        cdef Call call
        cdef DeriveJob job
        cdef View view
        cdef int64_t i, data
        if not (
            type(number) is int and (not split or 0 < number < BRIEF) and read_key(key, call.key)
            and type(backends["for_cpu_tensors"]) is cpu_backend
        ):
            return general(key, number)
        call.dims, call.sizes[0], call.sizes[1] = 1 + split, number if split else 2, 2
        children = allocate(&call, int64, &view)
        point_at(&job.parents, call.key, I64, 2)
        point_at(&job.data, &data, I64, 1)
        job.stream = SPLIT if split else FOLD_IN
        for i in range(call.sizes[0] if split else 1):
            data = i if split else <int64_t>number
            job.children = <uint64_t*>view.data + 2 * i
            job.derive(0)
        return children

    return derive
