"""The body of each kernel op, for both devices: it checks, allocates and launches.

A body takes the arguments of its op's schema, after one that words its errors. It also takes a
number for a setting or parameter, a dtype for its name, and for the key a pair of the `key` and
`generator` that a user passed. torchmx/_native/kernels.pyi has the types.
"""
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from torchmx._backend import devices
from torchmx._backend.cpu import Cpu
from torchmx._arguments.dtypes import BY_NAME, CODES
from torchmx._arguments.errors import BadValueError

from base.common cimport ALL_GOOD, Entry, Launch

cdef dict backends = vars(devices)


cdef enum Report:
    # Whether the caller wants the index of the first bad input, which on a GPU means waiting.
    NEVER
    IF_FREE
    ALWAYS


cdef object launch(
    str kernel, const void* job, list held, Report report, tuple of_table=(), bint is_brief=False
):
    """Run a job, and return the first bad index or None.

    `held` is all the tensors that the job points to. Of those, `of_table` outlive the call.
    """
    cdef int64_t first_bad = ALL_GOOD
    cdef Launch here = Launch(0, NULL, NULL, NULL)
    cdef const char* error
    beside = held[0]
    backend = backends["for_cpu_tensors"] if beside.is_cpu else devices.backend_of(beside)
    if type(backend) is not Cpu:
        return backend.queue(kernel, <uintptr_t>job, held, report == ALWAYS, of_table)
    cdef Entry entry = <Entry><uintptr_t>(<dict>backend.entries)[kernel]
    if report != NEVER:
        here.first_bad = &first_bad
    if is_brief:  # Releasing the GIL would take a good share of the call.
        error = entry(job, &here)
    else:
        with nogil:
            error = entry(job, &here)
    if error != NULL:
        raise MemoryError(f"torchmx: {error.decode()}.")
    return None if first_bad == ALL_GOOD else first_bad


include "tensors.pxi"
include "call.pxi"
include "keys.pxi"
include "elementwise.pxi"
include "logits.pxi"
include "weights.pxi"
include "shuffles.pxi"
include "tables.pxi"
include "updates.pxi"
