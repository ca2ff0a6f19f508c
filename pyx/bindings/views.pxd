"""Where a tensor's memory is. torch answers in one C call what takes several in Python."""
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t

from base.common cimport BF16, F16, F32, F64, I8, MAX_DIMS, U8, Strided


cdef extern from "cpu/dlpack.h" namespace "tmx":
    const int32_t DLPACK_CPU

    ctypedef struct View:
        char* data
        int32_t device_type, device, dims
        uint8_t kind, bits
        const int64_t* sizes
        const int64_t* strides
        uint64_t byte_offset

    ctypedef struct ExchangeApi:
        uint32_t major_version
        const ExchangeApi* older
        int (*describe)(PyObject* tensor, View* view) except -1


cdef inline const ExchangeApi* find_exchange_api() except NULL:
    import torch

    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise ImportError(f"torchmx needs torch 2.11 or later, but found {torch.__version__}.")
    cdef const ExchangeApi* api = <ExchangeApi*>PyCapsule_GetPointer(
        torch.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
    )
    while api != NULL and api.major_version != 1:
        api = api.older
    if api == NULL:
        raise ImportError(f"torch {torch.__version__} needs a later release of torchmx.")
    return api


cdef inline int describe(const ExchangeApi* api, tensor, View* view) except -1:
    api.describe(<PyObject*>tensor, view)
    view.data += view.byte_offset
    return 0


cdef inline int dtype_of(const View* view) noexcept:
    """Our code for a dtype that has one. DLPack's kinds are signed, unsigned, float, and others.

    To a kernel, a bool is a uint8.
    """
    cdef int width = (view.bits > 8) + (view.bits > 16) + (view.bits > 32)
    if view.kind == 2:
        return F16 if width == 1 else F32 if width == 2 else F64
    return I8 + width if view.kind == 0 else BF16 if view.kind == 4 else U8 + width


cdef inline int64_t product(const int64_t* sizes, Py_ssize_t begin, Py_ssize_t end) noexcept:
    cdef int64_t total = 1
    cdef Py_ssize_t dim
    for dim in range(begin, end):
        total *= sizes[dim]
    return total


cdef inline int check_extent(tensor, const char* data, int64_t extent, int itemsize) except -1:
    """Refuse a storage that was freed or shrunk under its tensor, as FSDP does to parameters."""
    cdef int64_t needed = (<int64_t>tensor.storage_offset() + extent) * itemsize
    if extent and (data == NULL or <int64_t>tensor.untyped_storage().nbytes() < needed):
        raise ValueError(
            f"torchmx: a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
            "but its storage has been freed or resized."
        )
    return 0


cdef inline bint spread(
    Strided* strided, tensor, const View* own, const int64_t* sizes, int dims, int batch_dims
) except -1:
    """Spread a tensor over the first `batch_dims` of the `dims` sizes, and then over the others.

    Dimensions of length 1 are dropped, and those that lie end to end are merged. False if too many
    are left. The caller sets the dtype.
    """
    cdef int64_t size, stride, extent = 1
    cdef int dim, at, last = 0
    strided.count = strided.sizes[0] = strided.strides[0] = 1
    for dim in range(dims - 1, -1, -1):
        size, at = sizes[dim], dim - batch_dims + own.dims
        if size == 1:
            continue
        stride = own.strides[at] if 0 <= at < own.dims and own.sizes[at] != 1 else 0
        if strided.count <= 1:
            strided.sizes[0], strided.strides[0] = size, stride
        elif stride == strided.sizes[last] * strided.strides[last]:
            strided.sizes[last] *= size
        elif last + 1 < MAX_DIMS:
            last += 1
            strided.sizes[last], strided.strides[last] = size, stride
        else:
            return False
        strided.count *= size
        extent += (size - 1) * stride
    strided.data, strided.dims = own.data, last + 1
    check_extent(tensor, own.data, extent if strided.count else 0, own.bits // 8)
    return True


cdef inline char* address_of(tensor) except? NULL:
    """Of a contiguous tensor, which may have any dtype."""
    cdef char* data = <char*><uintptr_t>tensor.data_ptr()
    check_extent(tensor, data, tensor.numel(), tensor.itemsize)
    return data
