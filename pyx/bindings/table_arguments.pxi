# Checks the tensors that a table's op is given, and points the fields of a job at them.
cimport cython
from libc.stdint cimport int32_t, uint8_t

import torch

from torchmx._core import compat
from torchmx._core.checks import check_dense, check_integers, check_same_device
from torchmx._core.dtypes import INTEGERS

from bindings.views cimport DLPACK_CPU, View, check_extent, describe, product, spread
from tables.jobs cimport Bucket, Header, KeyBatch, Table, Text, Values

cdef object new_on_cpu = compat.empty_on_cpu
cdef object torch_bool = torch.bool, torch_uint8 = torch.uint8, torch_uint64 = torch.uint64
cdef object torch_int32 = torch.int32, torch_int64 = torch.int64
cdef dict integer_codes = {dtype: CODES[dtype] for dtype in INTEGERS}


cdef str described(tensor):
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


@cython.final
cdef class TableCall:
    """The tensors of one call, which must all be on the device of the first.

    Each method that takes a tensor leaves its description in `view`, and adds it to `held`.
    """

    cdef str name, first  # In messages: the call, and its first tensor.
    cdef list held
    cdef int32_t device_type, device
    cdef View view

    @staticmethod
    cdef TableCall named(str name):
        cdef TableCall call = TableCall.__new__(TableCall)
        call.name, call.held = name, []
        return call

    cdef int add(self, str name, tensor) except -1:
        try:
            describe(exchange, tensor, &self.view)
        except (RuntimeError, BufferError):
            check_dense(self.name, name, tensor)
            raise TypeError(
                f"{self.name}: tables cannot read {name}, of {tensor.dtype} on {tensor.device}."
            ) from None
        if not self.held:
            self.first = "the table" if name == "slots" else name
            self.device_type, self.device = self.view.device_type, self.view.device
        elif self.view.device_type != self.device_type or self.view.device != self.device:
            check_same_device(self.name, name, tensor, self.first, self.held[0])
        self.held.append(tensor)
        return 0

    cdef inline int64_t count(self) noexcept:
        return product(self.view.sizes, 0, self.view.dims)

    cdef tuple shape(self):
        cdef int dim
        return tuple([self.view.sizes[dim] for dim in range(self.view.dims)])

    cdef bint is_contiguous(self) noexcept:
        cdef int64_t stride = 1
        cdef int dim
        for dim in range(self.view.dims - 1, -1, -1):
            if self.view.sizes[dim] != 1 and self.view.strides[dim] != stride:
                return self.count() == 0
            stride *= self.view.sizes[dim]
        return True

    cdef char* contiguous(self, str name, tensor) except? NULL:
        """Its elements end to end, in a copy if need be. NULL for None."""
        if tensor is None:
            return NULL
        self.add(name, tensor)
        if not self.is_contiguous():
            return self.contiguous(name, tensor.contiguous())
        check_extent(tensor, self.view.data, self.count(), self.view.bits // 8)
        return self.view.data

    cdef object allocate(self, tuple shape, dtype):
        cdef Py_ssize_t dim
        cdef tuple strides = (1,) if shape else ()
        for dim in range(len(shape) - 1, 0, -1):
            strides = (strides[0] * (shape[dim] or 1),) + strides
        if self.device_type == DLPACK_CPU:
            out = new_on_cpu(shape, strides, dtype)
        else:
            out = self.held[0].new_empty(shape, dtype=dtype)
        self.add("the result", out)
        return out

    cdef int table(self, Table* table, slots) except -1:
        self.add("slots", slots)
        if not (
            slots.dtype is torch_int64 and self.view.dims == 2 and self.view.sizes[0] > 1
            and 8 * self.view.sizes[1] == sizeof(Bucket) and self.is_contiguous()
        ):
            raise ValueError(
                f"{self.name}: slots must be contiguous int64 from hash_table_build, but is "
                f"{described(slots)} and strides {slots.stride()}."
            )
        check_extent(slots, self.view.data, self.count(), 8)
        table.header, table.bucket_count = <Header*>self.view.data, self.view.sizes[0] - 1
        table.buckets = <Bucket*>table.header + 1
        return 0

    cdef int integers(self, Strided* strided, str name, tensor) except -1:
        self.add(name, tensor)
        strided.dtype = integer_codes.get(tensor.dtype, -1)
        if strided.dtype < 0:
            check_integers(self.name, name, tensor)
        if not spread(strided, tensor, &self.view, self.view.sizes, self.view.dims, self.view.dims):
            self.integers(strided, name, tensor.contiguous())  # It has too many dimensions.
        return 0

    cdef int values(self, Values* values, str name, tensor, int leading_dims) except -1:
        """Each value is a slice along the first `leading_dims` dimensions. With -1, an element."""
        values.data, values.width, values.count = self.contiguous(name, tensor), 8, 0
        if tensor is not None:
            if not 0 <= leading_dims <= self.view.dims:
                leading_dims = self.view.dims
            values.count = product(self.view.sizes, 0, leading_dims)
            values.width = self.view.bits // 8 * product(
                self.view.sizes, leading_dims, self.view.dims
            )
        return 0

    cdef const uint8_t* utf8(self, str name, data) except? NULL:
        cdef const char* first = self.contiguous(name, data)
        if data.dtype is not torch_uint8 or self.view.dims != 1:
            raise TypeError(
                f"{self.name}: {name} must be a vector of uint8, not {described(data)}."
            )
        return <const uint8_t*>first

    cdef tuple strings(self, Text* text, data, offsets):
        """It returns the shape of the batch, as `tuples` and `keys` do."""
        text.data, text.width = self.utf8("the strings' data", data), 0
        text.size = self.view.sizes[0]
        text.offsets, dtype = self.contiguous("offsets", offsets), offsets.dtype
        text.wide, text.count = dtype is torch_int64, self.count() - 1
        if not (text.wide or dtype is torch_int32) or self.view.dims != 1 or text.count < 0:
            raise TypeError(
                f"{self.name}: offsets must be a vector of int32 or int64 with an entry more than "
                f"there are strings, not {described(offsets)}."
            )
        return (text.count,)

    cdef tuple tuples(self, Text* text, str name, keys):
        """Kernels take each row of integers as the string of its bytes in int64."""
        check_integers(self.name, name, keys)
        text.data, text.offsets = <uint8_t*>self.contiguous(name, keys.long()), NULL
        if not (self.view.dims and self.view.sizes[self.view.dims - 1]):
            raise ValueError(
                f"{self.name}: keys of several integers lie along a last dimension that is not "
                f"empty, but the shape of {name} is {self.shape()}."
            )
        text.size, text.width = 8 * self.count(), 8 * self.view.sizes[self.view.dims - 1]
        text.count = text.size // text.width
        return self.shape()[:self.view.dims - 1]

    cdef tuple keys(self, KeyBatch* batch, keys, offsets, bint tuples):
        """Of any kind: strings if there are `offsets`, or else integers, or rows of them."""
        if offsets is None and not tuples:
            batch.text.offsets, batch.text.width = NULL, 0
            self.integers(&batch.integers, "keys", keys)
            batch.count = batch.integers.count
            return self.shape()
        if offsets is None:
            shape = self.tuples(&batch.text, "keys", keys)
        elif tuples:
            raise ValueError(f"{self.name}: keys of several integers have no offsets.")
        else:
            shape = self.strings(&batch.text, keys, offsets)
        batch.count = batch.text.count
        return shape
