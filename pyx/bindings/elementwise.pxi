# The elementwise kernels. Each element of the batch has its draws in the last dimensions of `out`.
from libc.string cimport memset

import torch

from base.common cimport COUNTS, DIRICHLET, POISSON, Input
from elementwise.jobs cimport (BINOMIAL_KERNEL, MAX_OUTPUTS, MAX_PARAMETERS, MAX_TRIALS,
                               POISSON_KERNEL, ElementwiseJob, FormulaJob, PoissonJob, are_coarse,
                               are_valid, is_valid_binomial, is_valid_rate, kernel_of,
                               stream_of_rule)


cdef int set_input(
    Input* target, given, const int64_t* sizes, int dims, int batch_dims, list held
) except -1:
    """As `set_broadcast`, for a tensor or a number."""
    target.tensor.data, target.constant = NULL, given if is_number(given) else 0
    if not is_number(given):
        set_broadcast(&target.tensor, given, sizes, dims, batch_dims, held)
    return 0


cdef object launch_draws(
    str kernel, ElementwiseJob* job, int stream, key, out, int batch_dims, list held, bint check,
    bint must_resolve
):
    cdef View view
    describe(exchange, out, &view)
    cdef int64_t rows = product(view.sizes, 0, batch_dims)
    set_samples(&job.out, out, held)
    job.out.must_resolve = must_resolve
    set_keys(&job.keys, key, stream, rows, product(view.sizes, batch_dims, view.dims), held)
    return launch(kernel, job, held, ALWAYS if check else NEVER)


def elementwise(
    int rule, tuple parameters, key, out, int draw_dims, bint check, bint must_resolve
):
    cdef View view
    describe(exchange, out, &view)
    cdef int batch_dims = view.dims - draw_dims
    if rule == POISSON_KERNEL:
        return poisson(parameters[0], key, out, view, batch_dims, check, must_resolve)
    cdef ElementwiseJob job
    cdef list held = []
    job.rule = rule
    for i in range(len(parameters)):
        set_input(&job.inputs[i], parameters[i], view.sizes, view.dims, batch_dims, held)
    return launch_draws(
        kernel_of(rule), &job, stream_of_rule(rule), key, out, batch_dims, held, check, must_resolve
    )


cdef object poisson(
    rates, key, out, const View& view, int batch_dims, bint check, bint must_resolve
):
    cdef PoissonJob job
    cdef list held = []
    if is_number(rates):
        rates = out.new_full((), rates, dtype=torch.float64)
    set_broadcast(&job.rates, rates, view.sizes, batch_dims, batch_dims, held)
    job.draws = product(view.sizes, batch_dims, view.dims)
    set_keys(&job.keys, key, POISSON, job.rates.count, job.draws, held)
    set_samples(&job.out, out, held)
    job.out.must_resolve = must_resolve
    return launch("poisson", &job, held, ALWAYS if check else NEVER)


def rows(str kernel, tuple parameters, key, out, int draw_dims, bint check, bint must_resolve):
    cdef View view
    describe(exchange, out, &view)
    cdef ElementwiseJob job
    cdef list held = []
    cdef int last = len(parameters) - 1, batch_dims = view.dims - draw_dims - 1
    job.categories = view.sizes[view.dims - 1]
    for i in range(last):
        set_input(&job.inputs[i], parameters[i], view.sizes, view.dims - 1, batch_dims, held)
    # Each of a row's draws reads the row.
    repeated = parameters[last]
    for _ in range(draw_dims):
        repeated = repeated.unsqueeze(-2)
    set_input(&job.inputs[last], repeated, view.sizes, view.dims, view.dims, held)
    cdef int stream = DIRICHLET if kernel == "dirichlet" else COUNTS
    return launch_draws(kernel, &job, stream, key, out, batch_dims, held, check, must_resolve)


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
    return is_valid_rate(own[0]) if rule == POISSON_KERNEL else are_valid(rule, own)


def formula(int place, inputs, int options, outputs):
    cdef FormulaJob job
    cdef View view
    cdef list held = []
    memset(&job, 0, sizeof(job))
    for i in range(MAX_OUTPUTS):
        job.outputs[i] = output(outputs[i], held) if i < len(outputs) else NULL
    describe(exchange, held[0], &view)
    job.count, job.dtype = product(view.sizes, 0, view.dims), codes[held[0].dtype]
    job.formula, job.options = place, options
    for i in range(len(inputs)):
        set_input(&job.inputs[i], inputs[i], view.sizes, view.dims, view.dims, held)
    launch("formula", &job, held, NEVER)
