"""The module that holds the native library, and turns its errors into Python's."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libcpp cimport bool as cbool
from libcpp.vector cimport vector


cdef extern from "core/error.h" nogil:
    """
    // The kind of the C++ exception being handled, as an index into _EXCEPTIONS, and its message.
    static int current_error(const char** message) {
      try {
        throw;
      } catch (const kv::Error& error) {
        return *message = error.what(), int(error.kind);
      } catch (const std::bad_alloc&) {
        return *message = "pykvcore ran out of host memory", int(kv::ErrorKind::kMemory);
      } catch (const std::length_error&) {
        return *message = "pykvcore ran out of host memory", int(kv::ErrorKind::kMemory);
      } catch (const std::exception& error) {
        return *message = error.what(), 5;
      }
    }
    """
    int current_error(const char** message)


cdef extern from "core/explanation.h" nogil:
    vector[string] native_route_names "kv::route_names"() except +raise_error
    vector[string] native_kernel_names "kv::kernel_names"() except +raise_error


cdef extern from "runtime/pending.h" namespace "kv::cuda" nogil:
    cbool finish(Launch& launch, void* owner) except +raise_error
    cbool has_pending()
    void collect(vector[void*]& owners) except +raise_error


class CudaError(RuntimeError):
    """The CUDA runtime failed, or an operation needs a GPU and there is none."""


CudaError.__module__ = "pykvcore"

cdef tuple _EXCEPTIONS = (TypeError, ValueError, IndexError, MemoryError, CudaError, RuntimeError)


cdef int raise_error() except -1:
    cdef const char* message = NULL
    kind = current_error(&message)
    raise _EXCEPTIONS[kind]((<bytes>message).decode("utf-8", "replace"))


cdef int finish_launch(Launch& launch, object owner) except -1:
    release_finished()
    # The GIL is held, so nobody can collect the reference before it has been counted.
    if finish(launch, NULL if owner is None else <void*>owner):
        Py_INCREF(owner)
    return 0


cpdef int release_finished() except -1:
    cdef vector[void*] owners
    if not has_pending():
        return 0
    try:
        collect(owners)
    finally:
        for owner in owners:
            Py_DECREF(<object>owner)
    return 0


@cython.final
cdef class Recorder:
    """Passed as a call's ``stream``, in place of the one it wraps, it has the call plan and not run."""

    def __init__(self, stream):
        self.stream = stream

    @property
    def lines(self):
        """The plan as (kind, name, detail); the kinds are those of core/explanation.h."""
        return [(line.kind, line.name, line.detail) for line in self.explanation.lines]

    @property
    def scratch_bytes(self):
        return self.explanation.scratch_bytes


def route_names():
    """Every route that an explanation can name."""
    return [name for name in native_route_names()]


def kernel_names():
    """Every kernel that an explanation can name. It needs no GPU."""
    return [name for name in native_kernel_names()]
