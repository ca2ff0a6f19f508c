# The bodies of the elementwise ops: samplers, and formulas.
from libc.string cimport memset

from torchmx._native.constants import MAX_COUNTED_LOG2, RULES
from torchmx._native.direct import is_recorded

from base.common cimport BERNOULLI, COUNTS, DIRICHLET, POISSON, Input
from elementwise.jobs cimport (BERNOULLI_KERNEL, BINOMIAL_KERNEL, DROPOUT_P, DROPOUT_SCALE,
                               DROPOUT_VALUES, INTEGERS_KERNEL, MAX_PARAMETERS, MAX_TRIALS,
                               POISSON_KERNEL, SKIPS_FIRST, ElementwiseJob, FormulaJob, PoissonJob,
                               are_coarse, are_valid, is_probability, is_valid_binomial,
                               is_valid_rate, stream_of_rule)


cdef int set_input(Call call, Input* target, given, int dims, int batch_dims) except -1:
    """Spread a tensor or a number over the result's first `dims`. It aligns with `batch_dims`."""
    target.tensor.data, target.constant = NULL, given if is_number(given) else 0
    target.integer = given if type(given) is int and LOWEST <= given <= HIGHEST else 0
    if not is_number(given):
        set_broadcast(&target.tensor, given, call.sizes.data(), dims, batch_dims, call.held)
    return 0


cdef int64_t read_parameters(
    Call call, tuple names, tuple parameters, bint has_rows, bint integers=False
) except -1:
    """Find the batch shape. With `has_rows`, return the categories of the last parameter."""
    cdef View view
    cdef int64_t categories = 0
    cdef int i
    for i in range(len(parameters)):
        if is_number(parameters[i]):
            continue
        call.read(names[i], parameters[i], &view, integers)
        if has_rows and i == len(parameters) - 1:
            categories = call.count_categories(names[i], parameters[i], &view, MAX_COUNTED_LOG2)
        if not call.broadcast(view.sizes, view.dims - (categories > 0)):
            found = " and ".join([
                f"{name} has shape {tuple(x.shape)}"
                for name, x in zip(names, parameters) if not is_number(x)
            ])
            what = "parameters, less the categories," if has_rows else "parameters"
            raise BadValueError(f"{call.name}: the {what} must broadcast, but {found}.")
    return categories


cdef tuple on_one_device(tuple parameters):
    cdef int on_cpu = 0, tensors = 0
    for x in parameters if len(parameters) > 1 else ():
        if not is_number(x):
            on_cpu, tensors = on_cpu + <bint>x.is_cpu, tensors + 1
    return checks.on_one_device(parameters) if 0 < on_cpu < tensors else parameters


@cython.final
cdef class Elementwise:
    """What the body needs of a `Sampler`, where it is quick to read. Each method calls the body."""
    cdef readonly object call
    cdef object sampler, default_dtype, record, gradient_rule
    cdef str name
    cdef tuple names
    cdef int rule
    cdef bint has_rows, gives_counts
    cdef Elementwise with_log

    def __init__(self, sampler, record):
        self.sampler, self.call, self.name = sampler, sampler.call, sampler.name
        self.names, self.rule = sampler.names, RULES.get(sampler.name, 0)
        self.has_rows, self.gives_counts = sampler.row_dims, sampler.gives_counts
        self.default_dtype = sampler.default_dtype
        self.record, gradients = record, sampler.gradients
        if gradients is not None:
            self.gradient_rule = self.kernel_op, (gradients.save, gradients.backward)
        if sampler.with_log is not None:
            self.with_log = Elementwise(sampler.with_log, record)

    def kernel_op(self, *given):
        cdef Py_ssize_t at = len(self.names)
        if len(given) == at + 1:  # The brief op.
            return draw_elements(self, given[:at], given[at], (), None, True, None)
        dtype = named_dtype(self.call, given[at + 2])
        return draw_elements(self, given[:at], given[at], given[at + 1], dtype, given[at + 3], None)

    def public_op(self, *given):
        cdef Py_ssize_t at = len(self.names), last = len(given) - 1
        cdef Elementwise own = self
        if self.with_log is not None and given[at + 2]:
            own = self.with_log
        return own.sample(
            given[:at], given[at], given[at + 1], given[last - 2], given[last - 1], given[last]
        )

    cpdef sample(self, tuple parameters, shape, dtype, key, generator, check, out=None):
        if self.gradient_rule is None or not is_recorded(parameters):
            return draw_elements(self, parameters, (key, generator), shape, dtype, check, out)
        # The backward pass needs the key, of which it keeps a copy.
        cdef Call call = open_call(self.call)
        parameters = on_one_device(parameters)
        read_parameters(call, self.names, parameters, self.has_rows)
        call.read_key((key, generator), self.names, True)
        draws = self.record(*parameters, call.key, shape, dtype, check, self.gradient_rule)
        call.release_key()
        return draws


cdef object draw_elements(
    Elementwise sampler, tuple parameters, key, shape, given, bint check, out
):
    cdef Call call = open_call(sampler.call)
    cdef ElementwiseJob job
    cdef PoissonJob poisson
    cdef int i, last = len(parameters) - 1, stream
    cdef bint has_rows = sampler.has_rows
    parameters = on_one_device(parameters)
    job.rule = sampler.rule
    job.categories = read_parameters(
        call, sampler.names, parameters, has_rows, job.rule == INTEGERS_KERNEL
    )
    dtype = sampler.default_dtype if given is None else given
    cdef bint must_resolve = given is None and dtype is float32 and not call.is_narrow()
    if sampler.gives_counts:
        if job.rule != BERNOULLI_KERNEL or dtype is not torch_bool:
            call.check_dtype(dtype, check)
    elif not F16 <= <int>codes.get(dtype, -1) <= F64:
        raise TypeError(f"{call.name}: dtype must be a float of 16 bits or more, not {dtype}.")
    call.read_key(key, sampler.names, True)
    call.read_shape(shape)
    cdef int dims = call.sizes.size(), draw_dims = dims - call.batch_dims
    if has_rows:
        call.sizes.push_back(job.categories)
        call.check_size()
    if not call.is_nonempty():
        if check and draw_dims:  # Bad parameters are refused even for no draws.
            widest = int64 if job.rule == INTEGERS_KERNEL else float64
            draw_elements(sampler, parameters, call.key, (), widest, check, None)
        return call.new_result(dtype)

    cdef double rate
    if job.rule == POISSON_KERNEL:  # It repeats each rate for its draws itself.
        if is_number(parameters[0]):
            rate = parameters[0]
            call.set_number(&poisson.rates, rate, float64, &rate)
        else:
            call.set_batched(&poisson.rates, parameters[0])
        draws = call.new_samples(&poisson.out, dtype, out)
        poisson.draws, poisson.out.must_resolve = call.draws, must_resolve
        call.set_keys(&poisson.keys, POISSON, call.rows(), call.draws)
        bad = call.launch("poisson", &poisson, check)
    else:
        for i in range(last + 1 - has_rows):
            set_input(call, &job.inputs[i], parameters[i], dims, call.batch_dims)
        if has_rows:
            rows = parameters[last]
            for i in range(draw_dims):  # Each of a row's draws reads the row.
                rows = rows.unsqueeze(-2)
            set_input(call, &job.inputs[last], rows, dims + 1, dims + 1)
            kernel = sampler.name
            stream = DIRICHLET if kernel == "dirichlet" else COUNTS
        else:
            kernel = sampler.name if job.rule < 0 else "elementwise"
            stream = stream_of_rule(job.rule)
        draws = call.new_samples(&job.out, dtype, out)
        job.out.must_resolve = must_resolve
        call.set_keys(&job.keys, stream, call.rows(), job.out.count // call.rows())
        bad = call.launch(kernel, &job, check)
    if bad is not None:
        raise sampler.sampler.explain(parameters, draws, bad, draw_dims, must_resolve)
    return draws


cdef int read_values(values, double* own) except -1:
    for i in range(MAX_PARAMETERS):
        own[i] = values[i] if i < len(values) else 0
    return 0


def parameters_are_coarse(int rule, values):
    cdef double own[MAX_PARAMETERS]
    read_values(values, own)
    return are_coarse(rule, own)


def parameters_are_valid(int rule, values):
    cdef double own[MAX_PARAMETERS]
    read_values(values, own)
    if rule == BINOMIAL_KERNEL:  # Python compares an integer with a float exactly.
        return is_valid_binomial(own[0], own[1]) and values[0] <= <object>MAX_TRIALS
    if rule == INTEGERS_KERNEL:
        return values[0] < values[1] <= HIGHEST
    if rule == BERNOULLI_KERNEL:
        return is_probability(own[0])
    return is_valid_rate(own[0]) if rule == POISSON_KERNEL else are_valid(rule, own)


def formula(declared, *given):
    cdef Call call = open_call(declared.call)
    cdef FormulaJob job
    cdef tuple inputs = given[:len(given) - 1]
    cdef int i, outputs = declared.outputs
    read_parameters(call, declared.names, inputs, False)
    dtype = float64 if declared.is_wide else float32
    for x in inputs:
        dtype = float64 if x.dtype is float64 else dtype
    memset(&job, 0, sizeof(job))
    job.formula, job.options, job.dtype = declared.place, given[len(inputs)], codes[dtype]
    cdef int64_t nothing = 0
    results = []
    for i in range(outputs):
        if outputs > 1 and job.options & SKIPS_FIRST << i:
            results.append(call.new(&nothing, 1, dtype))
        else:
            results.append(call.new_result(dtype))
            job.outputs[i] = output(results[i], call.held)
    if call.held and call.is_nonempty():
        job.count = call.rows()
        for i in range(len(inputs)):
            set_input(call, &job.inputs[i], inputs[i], call.batch_dims, call.batch_dims)
        call.launch("formula", &job, False)
    return results[0] if outputs == 1 else tuple(results)


def dropout(caller, input, key, double p, bint inplace=False):
    """With `inplace` it returns `input`, unless the kernel cannot write there."""
    cdef Call call = open_call(caller.call)
    cdef ElementwiseJob job
    cdef View view
    if not F16 <= <int>codes.get(input.dtype, -1) <= F64:
        raise TypeError(f"{call.name}: input must hold floats of 16 bits or more: {input.dtype}.")
    if not is_probability(p):
        raise ValueError(f"{call.name}: p must be from 0 to 1, but is {p}.")
    call.read("input", input, &view)
    call.broadcast(view.sizes, view.dims)
    call.read_key(key, "input")
    call.check_size()
    scale = 1 / (1 - p) if p < 1 else 0.0
    # A kernel goes in the order of the draws. For a result in another order, such as channels_last,
    # it takes less time to move a mask of bytes than to move the values there and back.
    like = None if is_contiguous(&view) else torch.empty_like(input)
    is_permuted = like is not None and not like.is_contiguous()
    dtype = torch_bool if is_permuted else input.dtype
    results = call.new_samples(&job.out, dtype, input if inplace else like)
    if job.out.count:
        set_input(call, &job.inputs[<int>DROPOUT_P], p, 0, 0)
        set_input(call, &job.inputs[<int>DROPOUT_VALUES], input, view.dims, view.dims)
        set_input(call, &job.inputs[<int>DROPOUT_SCALE], scale, 0, 0)
        call.set_keys(&job.keys, BERNOULLI, job.out.count, 1)
        call.launch("bernoulli" if is_permuted else "dropout", &job, False)
    if not is_permuted:
        return results
    return like.copy_(results.logical_not_()).mul_(input.detach()).mul_(scale)
