"""Collects small batches of integers, which take longer to convert one by one than to count."""
from cpython cimport array
from libc.stdint cimport int64_t

import array

import numpy as np
import torch

from base.common cimport I64
from bindings.views cimport (DLPACK_CPU, ExchangeApi, View, check_extent, describe, dtype_of,
                             find_exchange_api, product)

cdef const ExchangeApi* exchange = find_exchange_api()
cdef object Tensor = torch.Tensor, ndarray = np.ndarray, INT64 = np.dtype(np.int64)


cdef class IntegerBuffer:
    cdef array.array integers

    def __cinit__(self):
        self.integers = array.array("q")

    def __len__(self):
        return len(self.integers)

    def add(self, batch):
        """Append a list of ints, or an int64 array or CPU tensor. False for anything else."""
        if type(batch) is Tensor:
            return self.add_tensor(batch)
        if type(batch) is ndarray and batch.dtype is INT64:
            self.integers.frombytes(batch.tobytes())
            return True
        if type(batch) is not list or not batch or type(batch[0]) is not int:
            return False
        try:
            self.integers.fromlist(batch)  # It adds all or nothing.
        except (TypeError, OverflowError):
            return False
        return True

    cdef bint add_tensor(self, tensor) except -1:
        cdef View view
        try:
            describe(exchange, tensor, &view)
        except (RuntimeError, BufferError):  # It is sparse, nested or quantized.
            return False
        if view.device_type != DLPACK_CPU or view.data == NULL or dtype_of(&view) != I64:
            return False
        if tensor.is_neg() or not tensor.is_contiguous():
            return self.add_tensor(tensor.resolve_neg().contiguous())
        cdef int64_t count = product(view.sizes, 0, view.dims)
        check_extent(tensor, view.data, count, 8)
        array.extend_buffer(self.integers, view.data, count)
        return True

    def contents(self):
        """An array that shares its memory, so nothing may be added afterwards."""
        return np.frombuffer(self.integers, INT64)
