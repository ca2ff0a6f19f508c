"""The lock of a table."""
import os
import threading

cdef long forks = 0


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


cdef class Lock:
    """A reentrant lock that is free in a forked process, whichever thread held it in the parent.

    What it guards must therefore be whole at every line of Python. It is compiled so that no
    exception can fall between a call's end and the release.
    """

    cdef object acquire, release
    cdef long forks

    def __cinit__(self):
        self.renew()

    cdef int renew(self) except -1:
        lock = threading.RLock()
        self.acquire, self.release, self.forks = lock.acquire, lock.release, forks
        return 0

    def prepare(self):
        """For a subclass. It runs before each call, under the lock."""

    def locked(self, call, *arguments):
        """Make a call that no other thread's can overlap."""
        if self.forks != forks:
            self.renew()
        release = self.release
        self.acquire()
        try:
            self.prepare()
            return call(*arguments)
        finally:
            release()
