"""Whether a call may skip the dispatcher. In Python the question would outlast a small draw."""
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

import torch

from torchmx._torch import compat

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, Dtype = torch.dtype
cdef object is_grad_enabled = torch.is_grad_enabled
cdef dict profiler_state = compat.PROFILER_STATE, forward_state = compat.FORWARD_STATE
cdef str profiler_flag = compat.PROFILER_FLAG, forward_level = compat.FORWARD_LEVEL
cdef object in_dispatch_mode = compat.in_dispatch_mode, in_function_mode = compat.in_function_mode
cdef object in_torch_func = compat.in_torch_func, in_jit_trace = compat.in_jit_trace


cdef bint are_ordinary(tuple arguments) except -1:
    for x in arguments:
        if x is None or type(x) is bool or type(x) is Dtype:
            continue
        if type(x) is Tensor or type(x) is Parameter:
            if x.is_neg() or not (x.is_cpu or x.is_cuda):
                return False
        elif type(x) is tuple:
            if not are_ordinary(x):
                return False
        elif PyObject_TypeCheck(x, <PyTypeObject*>Tensor):
            return False
    return True


cpdef bint is_unobserved(tuple arguments) except -1:
    """Whether no mode, transform or subclass would see an op on these, or on those in tuples."""
    if in_dispatch_mode() or in_function_mode() or in_torch_func() or in_jit_trace():
        return False
    if profiler_state[profiler_flag] or forward_state[forward_level] >= 0:
        return False
    return are_ordinary(arguments)


def composite_kernel(tuple names, tuple defaults, eager, observed):
    """A composite op's kernel, which calls `eager` or else `observed` with every argument in order.

    The dispatcher leaves out those that have their defaults, and passes some as keywords.
    """
    cdef dict places = {name: place for place, name in enumerate(names)}

    def kernel(*given, **keywords):
        cdef tuple arguments = given + defaults[len(given):]
        if keywords:
            bound = list(arguments)
            for name, value in keywords.items():
                bound[places[name]] = value
            arguments = tuple(bound)
        return (eager if is_unobserved(arguments) else observed)(*arguments)

    return kernel


def autograd_kernel(eager, observed):
    """`observed` takes the dispatcher's keys first, and `eager` does not."""

    def kernel(dispatch_keys, *arguments):
        if is_unobserved(arguments):
            return eager(*arguments)
        return observed(dispatch_keys, *arguments)

    return kernel


cpdef bint is_recorded(tuple arguments) except -1:
    """Whether autograd would record an op on these."""
    for x in arguments:
        if PyObject_TypeCheck(x, <PyTypeObject*>Tensor) and x.requires_grad:
            return is_grad_enabled()
    return False


def recording(record, run, gradient):
    """A function that calls `run`, through `record` if autograd is to see the call."""
    cdef tuple rule = ((run, gradient),)

    def call(*arguments):
        return record(*(arguments + rule)) if is_recorded(arguments) else run(*arguments)

    return call
