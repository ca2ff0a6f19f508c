# The body of the optimizers' ops, which torchmx/_ops/tables/updates.py registers.
from tables.jobs cimport ADAGRAD, ADAM, ROWWISE_ADAGRAD, UpdateJob


cdef char* changed_in_place(TableCall call, str name, tensor, dtype) except? NULL:
    call.add(name, tensor)
    if tensor.dtype is not dtype or (call.count() and not is_contiguous(&call.view)):
        raise ValueError(
            f"{call.name}: {name} must be contiguous and of the weight's {dtype}, but is "
            f"{described(tensor)} and strides {tensor.stride()}."
        )
    return call.contiguous(name, tensor)


def update_rows(
    str name, weight, squares, means, rows, gradients, double step_size, double eps, betas,
    bint maximize,
):
    cdef TableCall call = TableCall.named(name)
    cdef UpdateJob job
    job.dtype = codes.get(weight.dtype, -1)
    if not F16 <= job.dtype <= F64:
        raise TypeError(f"{name}: the weight must be a float of 16 to 64 bits, not {weight.dtype}.")
    job.weight = changed_in_place(call, "the weight", weight, weight.dtype)
    shape, changed = call.shape(), [weight, squares]
    if not shape or gradients.shape[1:] != shape[1:]:
        raise ValueError(
            f"{name}: the gradient's rows have shape {tuple(gradients.shape[1:])}, which does not "
            f"fit a weight of shape {shape}."
        )
    job.weight_rows, job.width = shape[0], product(call.view.sizes, 1, call.view.dims)
    job.rule, job.means = ADAGRAD, NULL
    job.squares = changed_in_place(call, "its state", squares, weight.dtype)
    if means is not None:
        job.rule, job.means = ADAM, changed_in_place(call, "its state", means, weight.dtype)
        changed.append(means)
    elif call.shape() != shape and call.shape() == shape[:1] + (1,) * (len(shape) - 1):
        job.rule = ROWWISE_ADAGRAD
    for state in changed if job.rule != ROWWISE_ADAGRAD else ():
        if state.shape != shape:
            raise ValueError(
                f"{name}: a state of shape {tuple(state.shape)} does not fit a weight of shape "
                f"{shape}. Load the state that was saved with this weight."
            )
    gradients = gradients.to(float64 if job.dtype == F64 else float32)
    job.gradients = call.contiguous("the gradient", gradients)
    job.rows, job.count = <int64_t*>call.contiguous("rows", rows), call.count()
    job.step_size, job.eps, job.maximize = step_size, eps, maximize
    job.beta1, job.beta2 = betas
    if job.count and job.width:
        at = launch("update_rows", &job, call.held, ALWAYS, (), job.count * job.width < BRIEF)
        if at is not None:
            raise ValueError(
                f"{name}: the gradient is for row {int(rows[at])}, but the weight has "
                f"{job.weight_rows} rows."
            )
        increment_version(changed)  # Writes through a pointer do not tell autograd of the change.
