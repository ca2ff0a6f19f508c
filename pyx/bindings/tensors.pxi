# Tensors as jobs point to them. Each function adds to `held` what must live until the job has run.
from base.common cimport Keys, Samples, Strided
from bindings.views cimport (ExchangeApi, View, address_of, describe, dtype_of, find_exchange_api,
                             product, spread)

cdef dict codes = CODES
cdef const ExchangeApi* exchange = find_exchange_api()


cdef char* packed(tensor, list held) except? NULL:
    """The tensor's elements end to end, in a copy if need be. NULL for None."""
    if tensor is None:
        return NULL
    tensor = tensor.contiguous()
    held.append(tensor)
    return address_of(tensor)


cdef char* output(tensor, list held) except? NULL:
    """For a contiguous result, which is new. NULL for None."""
    if tensor is None:
        return NULL
    held.append(tensor)
    return <char*><uintptr_t>tensor.data_ptr()


cdef int set_samples(Samples* out, tensor, list held) except -1:
    """The same holds of the tensor as in `output`."""
    cdef View view
    describe(exchange, tensor, &view)
    out.data, out.dtype, out.must_resolve = view.data, dtype_of(&view), False
    out.count = product(view.sizes, 0, view.dims)
    held.append(tensor)
    return 0


cdef int set_strided(Strided* strided, tensor, list held) except -1:
    cdef View view
    describe(exchange, tensor, &view)
    return set_broadcast(strided, tensor, view.sizes, view.dims, view.dims, held)


cdef int64_t set_rows(Strided* strided, tensor, list held) except -1:
    """As `set_strided`. It returns the length of the last dimension."""
    cdef View view
    describe(exchange, tensor, &view)
    set_broadcast(strided, tensor, view.sizes, view.dims, view.dims, held)
    return view.sizes[view.dims - 1]


cdef int set_broadcast(
    Strided* strided, tensor, const int64_t* sizes, int dims, int batch_dims, list held
) except -1:
    """As `spread`, from a copy if the tensor has too many dimensions."""
    cdef View own
    describe(exchange, tensor, &own)
    if not spread(strided, tensor, &own, sizes, dims, batch_dims):
        copy = tensor.expand([sizes[dim] for dim in range(batch_dims)]).contiguous()
        return set_broadcast(strided, copy, sizes, dims, batch_dims, held)
    strided.dtype = dtype_of(&own)
    held.append(tensor)
    return 0


cdef inline bint is_number(value) noexcept:
    return isinstance(value, (float, int))
