# Checks the tensors that a table's op is given, and points the fields of a job at them.
from libc.stdint cimport uint8_t

from torchmx._data.parsed import Text as PackedText

from tables.jobs cimport Bucket, Header, KeyBatch, Table, Text, Values

cdef object boolean = torch.bool, uint8 = torch.uint8, uint64 = torch.uint64
cdef object torch_int32 = torch.int32


cdef str described(tensor):
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


@cython.final
@cython.no_gc
cdef class TableCall(Call):
    """Each method that takes a tensor leaves its description in `view`, and adds it to `held`."""

    cdef View view

    @staticmethod
    cdef TableCall named(str name):
        cdef TableCall call = TableCall.__new__(TableCall)
        call.name, call.held = name, []
        return call

    cdef int add(self, str name, tensor) except -1:
        """It may have any dtype."""
        if not can_describe(tensor, &self.view):
            checks.check_dense(self.name, name, tensor)
            raise TypeError(
                f"{self.name}: tables cannot read {name}, of {tensor.dtype} on {tensor.device}."
            )
        if self.view.bits < 8:  # DLPack counts each number of a packed element.
            self.view.bits = 8 * tensor.itemsize
        self.held.append(tensor)
        return self.adopt(name, tensor, &self.view)

    cdef inline int64_t count(self) noexcept:
        return product(self.view.sizes, 0, self.view.dims)

    cdef tuple shape(self):
        cdef int dim
        return tuple([self.view.sizes[dim] for dim in range(self.view.dims)])

    cdef int add_sizes(self, int dims) except -1:
        """Append the first `dims` of the tensor's sizes to the result's."""
        self.sizes.insert(self.sizes.end(), self.view.sizes, self.view.sizes + dims)
        return 0

    cdef char* contiguous(self, str name, tensor) except? NULL:
        """Its elements end to end, in a copy if need be. NULL for None."""
        if tensor is None:
            return NULL
        self.add(name, tensor)
        if self.count() and not is_contiguous(&self.view):
            return self.contiguous(name, tensor.contiguous())
        check_extent(tensor, self.view.data, self.count(), self.view.bits // 8)
        return self.view.data

    cdef object allocate(self, dtype, int64_t length=-1):
        """A vector of that length, or else a tensor of the result's sizes."""
        out = self.new_result(dtype) if length < 0 else self.new(&length, 1, dtype)
        self.add("the result", out)
        return out

    cdef int table(self, Table* table, slots) except -1:
        self.add("the table", slots)
        if not (
            slots.dtype is int64 and self.view.dims == 2 and self.view.sizes[0] > 1
            and 8 * self.view.sizes[1] == sizeof(Bucket) and is_contiguous(&self.view)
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
        strided.dtype = self.read(name, tensor, &self.view, True)
        self.held.append(tensor)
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
        if data.dtype is not uint8 or self.view.dims != 1:
            raise TypeError(
                f"{self.name}: {name} must be a vector of uint8, not {described(data)}."
            )
        return <const uint8_t*>first

    cdef int strings(self, Text* text, data, offsets) except -1:
        if type(data) is bytearray:  # From `pack`. Making tensors of them would slow a short list.
            if self.runs_on_host():
                text.data, text.size, text.width = <bytearray>data, len(data), 0
                text.offsets, text.wide = <char*><bytearray>offsets, True
                text.count = len(offsets) // 8 - 1
                return 0
            data, offsets = PackedText.of_buffers(data, offsets, self.first.device)
        text.data, text.width = self.utf8("the strings' data", data), 0
        text.size = self.view.sizes[0]
        text.offsets, dtype = self.contiguous("offsets", offsets), offsets.dtype
        text.wide, text.count = dtype is int64, self.count() - 1
        if not (text.wide or dtype is torch_int32) or self.view.dims != 1 or text.count < 0:
            raise TypeError(
                f"{self.name}: offsets must be a vector of int32 or int64 with an entry more than "
                f"there are strings, not {described(offsets)}."
            )
        return 0

    cdef int tuples(self, Text* text, str name, keys) except -1:
        """Kernels take each row of integers as the string of its bytes in int64."""
        checks.check_integers(self.name, name, keys)
        text.data, text.offsets = <uint8_t*>self.contiguous(name, keys.long()), NULL
        if not (self.view.dims and self.view.sizes[self.view.dims - 1]):
            raise ValueError(
                f"{self.name}: keys of several integers lie along a last dimension that is not "
                f"empty, but the shape of {name} is {self.shape()}."
            )
        text.size, text.width = 8 * self.count(), 8 * self.view.sizes[self.view.dims - 1]
        text.count, text.wide = text.size // text.width, False
        return 0

    cdef int keys(self, KeyBatch* batch, keys, offsets, bint tuples) except -1:
        """Of any kind: strings if there are `offsets`, or else integers, or rows of them."""
        batch.text.offsets, batch.text.width = NULL, 0
        if offsets is not None and tuples:
            raise ValueError(f"{self.name}: keys of several integers have no offsets.")
        if offsets is not None:
            self.strings(&batch.text, keys, offsets)
        elif tuples:
            self.tuples(&batch.text, "keys", keys)
        else:
            self.integers(&batch.integers, "keys", keys)
        batch.count = batch.text.count if batch.text.is_given() else batch.integers.count
        return 0
