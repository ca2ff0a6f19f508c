# The body of the op that derives keys from keys.
from base.common cimport FOLD_IN, SPLIT, DeriveJob


def derive_keys(key, data, bint split):
    cdef Call call = open_call("split" if split else "fold_in")
    cdef DeriveJob job
    cdef View view
    cdef int64_t number
    if not call.is_key(key, &view, 2):
        key = keys.signed_key(call.name, key)
        describe(exchange, key, &view)
    call.adopt("key", key, &view)
    call.broadcast(view.sizes, view.dims - 1)
    if not is_number(data):
        call.read("data", data, &view, True)
        if not call.broadcast(view.sizes, view.dims):
            raise ValueError(
                f"{call.name}: data has shape {tuple(data.shape)}, which does not broadcast with "
                f"the keys' {tuple(key.shape)[:key.dim() - 1]}."
            )
    call.sizes.push_back(2)
    children = call.new_result(int64)
    if call.is_nonempty():
        job.children = <uint64_t*>output(children, call.held)
        job.stream = SPLIT if split else FOLD_IN
        set_broadcast(
            &job.parents, key, call.sizes.data(), call.sizes.size(), call.sizes.size(), call.held
        )
        if is_number(data):
            number = data
            call.set_number(&job.data, data, int64, &number)
        else:
            call.set_batched(&job.data, data)
        call.launch("derive_keys", &job, False)
    return children
