# What the body of every kernel op does alike: checking tensors, finding the key, and allocating.
cimport cython
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport INT64_MAX, int32_t
from libcpp.vector cimport vector

import torch

from torchmx._arguments import checks, convert, keys
from torchmx._torch import compat

from base.common cimport F16, F32, F64, I8, I64, U8, largest_exact
from bindings.views cimport DLPACK_CPU, check_extent


cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)
    # A list and its conversion to a tuple would take a tenth of a small call.
    PyObject* new_int "PyLong_FromLongLong"(int64_t value) except NULL
    void PyTuple_SET_ITEM(tuple items, Py_ssize_t place, PyObject* owned)


ctypedef vector[int64_t] Sizes

cdef object int64 = torch.int64, float32 = torch.float32, float64 = torch.float64
cdef object torch_bool = torch.bool
cdef object Generator = torch.Generator, CPU = torch.device("cpu")
cdef object empty_on_cpu = compat.empty_on_cpu
cdef object increment_version = torch.autograd.graph.increment_version
cdef object LOWEST = convert.INT64_MIN, HIGHEST = convert.INT64_MAX
cdef dict dtypes_by_name = {name: x for name, x in BY_NAME.items() if x in CODES}


cdef object named_dtype(call, dtype):
    """A kernel op takes its dtype by name. "default" is None."""
    if type(dtype) is not str:
        return dtype
    if dtype == "default":
        return None
    return dtypes_by_name.get(dtype) or convert.as_dtype(call, dtype)


cdef bint can_describe(tensor, View* view) except -1:
    try:
        describe(exchange, tensor, view)
    except (RuntimeError, BufferError):  # It is sparse, nested or quantized.
        return False
    return True


cdef bint is_contiguous(const View* view) noexcept:
    cdef int64_t stride = 1
    cdef int dim
    for dim in range(view.dims - 1, -1, -1):
        if view.sizes[dim] != 1 and view.strides[dim] != stride:
            return False
        if multiply_overflows(stride, view.sizes[dim], &stride):
            return False
    return True


cdef bint starts_with(const int64_t* sizes, int dims, const int64_t* start, int length) noexcept:
    cdef int dim
    for dim in range(length):
        if dim >= dims or sizes[dim] != start[dim]:
            return False
    return True


cdef const char* end_of(const View* view) noexcept:
    cdef int64_t last = 0
    cdef int dim
    for dim in range(view.dims):
        last += max(view.sizes[dim] - 1, 0) * view.strides[dim]
    return view.data + (last + 1) * (view.bits // 8)


@cython.final
cdef class SpareKey:
    """A tensor to draw a key into, since a new one would cost a sixth of a small call."""
    cdef object tensor, fill
    cdef const uint64_t* words

    def __init__(self):
        with torch.inference_mode(False):
            self.tensor = torch.empty(2, dtype=int64, device=CPU)
        self.fill, self.words = self.tensor.random_, <uint64_t*>address_of(self.tensor)


cdef list spare_keys = []  # A call takes one until its kernel has run.


@cython.no_gc
cdef class Call:
    """One call of a kernel op. Its tensors share the device of the first one that it reads."""
    cdef object name, first, first_name
    cdef int32_t device_type, device
    cdef list held
    cdef Sizes sizes  # Of the result: the batch, and then the draws for each of its rows.
    cdef int batch_dims
    cdef int64_t draws  # For each row.
    cdef int64_t most_elements  # Of any input.
    cdef int64_t most_exact  # The largest integer up to which some input's dtype holds them all.
    cdef object key
    cdef SpareKey spare

    cdef int adopt(self, name, tensor, const View* view) except -1:
        if self.first is None:
            self.first, self.first_name = tensor, name
            self.device_type, self.device = view.device_type, view.device
        elif not self.is_here(view):
            checks.check_same_device(self.name, name, tensor, self.first_name, self.first)
        return 0

    cdef bint is_here(self, const View* view) noexcept:
        return view.device_type == self.device_type and view.device == self.device

    cdef bint runs_on_host(self) except -1:
        """Whether the kernel can read any memory of this thread, and ends before the call does."""
        return self.device_type == DLPACK_CPU and type(backends["for_cpu_tensors"]) is Cpu

    cdef int read(self, name, tensor, View* view, bint integers=False) except -1:
        """Check an input, and return the code of its dtype."""
        cdef int dtype = codes.get(tensor.dtype, -1)
        if dtype < (I8 if integers else F16) or not can_describe(tensor, view):
            (checks.check_integers if integers else checks.check_numeric)(self.name, name, tensor)
            describe(exchange, tensor, view)
        self.adopt(name, tensor, view)
        self.most_elements = max(self.most_elements, product(view.sizes, 0, view.dims))
        self.most_exact = max(self.most_exact, largest_exact(dtype))
        return dtype

    cdef bint is_narrow(self) noexcept:
        """Whether there are tensors among the inputs, and float32 holds all that they can."""
        return 0 < self.most_exact <= largest_exact(F32)

    cdef int64_t count_categories(self, name, tensor, const View* view, int log2) except -1:
        cdef int64_t categories = view.sizes[view.dims - 1] if view.dims else 0
        if not 0 < categories <= <int64_t>1 << log2:
            raise BadValueError(
                f"{self.name}: the last dimension of {name} must hold from 1 to 2^{log2} "
                f"categories, but its shape is {tuple(tensor.shape)}."
            )
        return categories

    cdef bint broadcast(self, const int64_t* sizes, int dims) except -1:
        """Widen the batch shape to take in these sizes. False if they do not fit it."""
        cdef int dim, at
        if dims > self.batch_dims:
            self.sizes.insert(self.sizes.begin(), <size_t>(dims - self.batch_dims), <int64_t>1)
            self.batch_dims = dims
        for dim in range(dims):
            at = self.batch_dims - dims + dim
            if self.sizes[at] == 1:
                self.sizes[at] = sizes[dim]
            elif sizes[dim] != 1 and sizes[dim] != self.sizes[at]:
                return False
        return True

    cdef bint spreads_over_batch(self, const int64_t* sizes, int dims) noexcept:
        cdef int dim
        if dims > self.batch_dims:
            return False
        for dim in range(dims):
            if sizes[dim] != 1 and sizes[dim] != self.sizes[self.batch_dims - dims + dim]:
                return False
        return True

    cdef bint starts_with_batch(self, const View* view) noexcept:
        return starts_with(view.sizes, view.dims, self.sizes.data(), self.batch_dims)

    cdef tuple batch_shape(self):
        return tuple(self.sizes)[:self.batch_dims]

    cdef int64_t rows(self) noexcept:
        return product(self.sizes.data(), 0, self.batch_dims)

    cdef bint is_nonempty(self) noexcept:
        """Whether the result has an element."""
        cdef int64_t size
        for size in self.sizes:
            if size == 0:
                return False
        return True

    cdef int set_batched(self, Strided* strided, tensor) except -1:
        """Point at a tensor that broadcasts to the batch."""
        cdef int dims = self.batch_dims
        return set_broadcast(strided, tensor, self.sizes.data(), dims, dims, self.held)

    cdef int set_number(self, Strided* strided, number, dtype, const void* on_host) except -1:
        """The same for a number of that dtype, which is at `on_host` too."""
        if not self.runs_on_host():
            return self.set_batched(strided, self.first.new_full((), number, dtype=dtype))
        strided.data, strided.dtype, strided.dims = on_host, codes[dtype], 1
        strided.count, strided.sizes[0], strided.strides[0] = self.rows(), self.rows(), 0
        return 0

    cdef int check_dtype(self, dtype, bint check) except -1:
        """For a result of counts or indices."""
        if not F16 <= <int>codes.get(dtype, -1) < U8:
            checks.check_sample_dtype(self.name, dtype, check)
        return 0

    cdef bint is_key(self, key, View* view, int most_words) except -1:
        return (
            key.dtype is int64 and can_describe(key, view) and view.dims > 0
            and 2 <= view.sizes[view.dims - 1] <= most_words
        )

    cdef int read_key(self, key, data_name, bint may_give_batch=False) except -1:
        """Take a kernel op's key, or a pair of the `key` and `generator` that a user passed."""
        cdef View view
        if type(key) is tuple:
            key, generator = <tuple>key
            if key is None and self.runs_on_host() and (
                generator is None or (type(generator) is Generator and generator.device == CPU)
            ):
                return self.draw_key(generator)
            if not (
                key is not None and generator is None and self.is_key(key, &view, 2)
                and (self.first is None or self.is_here(&view))
            ):
                like = self.first if self.first is not None else key
                key = keys.key_for(self.name, CPU if like is None else like.device, key, generator)
        if not self.is_key(key, &view, 3):
            keys.check_key(self.name, key, placed=True)
            describe(exchange, key, &view)
        self.key = key
        self.adopt("key", key, &view)
        if may_give_batch and not self.batch_dims:
            self.broadcast(view.sizes, view.dims - 1)
        elif not starts_with(self.sizes.data(), self.batch_dims, view.sizes, view.dims - 1):
            if type(data_name) is tuple:
                data_name = " and ".join(data_name)
            keys.check_key_batch(self.name, data_name, key, self.batch_shape())
        return 0

    cdef int draw_key(self, generator) except -1:
        """The key that `key_for` would draw."""
        self.spare = spare_keys.pop() if spare_keys else SpareKey()
        if generator is None:
            self.spare.fill(LOWEST, HIGHEST)
        else:
            self.spare.fill(LOWEST, HIGHEST, generator=generator)
        self.key = self.spare.tensor
        if self.first is None:
            self.first = self.key
        return 0

    cdef int release_key(self) except -1:
        if self.spare is not None:
            spare_keys.append(self.spare)
            self.spare = self.key = None
        return 0

    cdef int set_keys(self, Keys* target, int stream, int64_t rows, int64_t draws) except -1:
        """For `draws` uniform numbers a row."""
        cdef View view
        cdef int64_t count = 1
        if self.spare is not None:
            target.data, target.words = self.spare.words, 2
        else:
            describe(exchange, self.key, &view)
            if not is_contiguous(&view):
                self.key = self.key.contiguous()
                describe(exchange, self.key, &view)
            count, target.words = product(view.sizes, 0, view.dims - 1), view.sizes[view.dims - 1]
            check_extent(self.key, view.data, count * target.words, sizeof(uint64_t))
            target.data = <uint64_t*>view.data
            self.held.append(self.key)
        target.draws_per_row, target.draws_per_key = draws, rows // count * draws
        target.stream, target.skipped = stream, 0
        return 0

    cdef int read_shape(self, shape) except -1:
        """Add the draws for each row to the result's sizes. AOTInductor passes [] as None."""
        cdef int64_t size
        self.draws = 1
        for size in shape or ():
            if size < 0:
                raise ValueError(f"{self.name}: shape must not be negative, but is {tuple(shape)}.")
            self.sizes.push_back(size)
            if multiply_overflows(self.draws, size, &self.draws):
                self.draws = INT64_MAX
        self.check_size()
        return 0

    cdef int check_size(self) except -1:
        """After this, no product of the result's sizes overflows."""
        cdef int64_t size, count = 1
        for size in self.sizes:
            if multiply_overflows(count, max(size, 1), &count):
                raise BadValueError(
                    f"{self.name}: a result of shape {tuple(self.sizes)} is too large to allocate."
                )
        return 0

    cdef object new(self, const int64_t* own, int dims, dtype):
        """A contiguous tensor of those sizes."""
        cdef tuple sizes = PyTuple_New(dims), strides = PyTuple_New(dims)
        cdef int64_t stride = 1
        cdef bint fits = True
        cdef int dim
        for dim in range(dims - 1, -1, -1):
            PyTuple_SET_ITEM(sizes, dim, new_int(own[dim]))
            PyTuple_SET_ITEM(strides, dim, new_int(stride))
            fits &= not multiply_overflows(stride, max(own[dim], 1), &stride)
        if self.device_type == DLPACK_CPU and fits:
            return empty_on_cpu(sizes, strides, dtype)
        return self.first.new_empty(sizes, dtype=dtype)

    cdef object new_for_rows(self, dtype, int64_t length=-1):
        """In the batch's shape, and then that length if there is one."""
        cdef Sizes sizes = self.sizes
        sizes.resize(self.batch_dims)
        if length >= 0:
            sizes.push_back(length)
        return self.new(sizes.data(), sizes.size(), dtype)

    cdef object new_result(self, dtype):
        return self.new(self.sizes.data(), self.sizes.size(), dtype)

    cdef object new_samples(self, Samples* target, dtype, out=None):
        """It is `out` if the kernel can write straight into that. Point at the inputs first."""
        samples = out if out is not None and self.can_fill(out, dtype) else self.new_result(dtype)
        set_samples(target, samples, self.held)
        return samples

    cdef bint can_fill(self, out, dtype) except -1:
        cdef View view, other
        if not (
            out.dtype is dtype and can_describe(out, &view) and self.is_here(&view)
            and view.dims == <int>self.sizes.size() and is_contiguous(&view)
            and starts_with(view.sizes, view.dims, self.sizes.data(), view.dims)
            and not (out.requires_grad and torch.is_grad_enabled()) and not out.is_inference()
        ):
            return False
        check_extent(out, view.data, product(view.sizes, 0, view.dims), view.bits // 8)
        for tensor in self.held if self.key is None else [*self.held, self.key]:
            describe(exchange, tensor, &other)
            if view.data < end_of(&other) and other.data < end_of(&view):
                return False
        increment_version(out)  # Writes through a pointer do not tell autograd of the change.
        return True

    cdef object launch(self, str kernel, const void* job, bint check, tuple of_table=()):
        """Returns the index of the first bad input, which only a `check` looks for."""
        cdef int64_t results = product(self.sizes.data(), 0, self.sizes.size())
        cdef bint is_brief = max(results, self.most_elements) < 1024
        bad = launch(kernel, job, self.held, ALWAYS if check else NEVER, of_table, is_brief)
        self.release_key()
        return bad


cdef Call open_call(name):
    cdef Call call = Call.__new__(Call)
    call.name, call.held, call.device_type = name, [], DLPACK_CPU
    call.sizes.reserve(8)
    return call
