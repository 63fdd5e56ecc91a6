"""Runs a copy some layers at a time, on this thread or on a native one, while others wait for single steps.

Being compiled, no run can be interrupted halfway.
"""

import atexit

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.memory cimport shared_ptr, unique_ptr

from pykvcore._core.anchor cimport Anchor
from pykvcore._core.kvcore cimport Launch, raise_error, release_finished
from pykvcore._ops.copy_api cimport StepFunction
from pykvcore._ops.task cimport CopyTask


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    cdef cppclass DeviceScope:
        DeviceScope(int device, const char* op) except +raise_error

    cdef cppclass Event:
        cbool wait_for(int milliseconds) except +raise_error const
        void hold_back(void* stream) except +raise_error const


cdef extern from "runtime/feeder.h" namespace "kv::cuda" nogil:
    cdef cppclass NativeSteps "kv::cuda::Steps":
        NativeSteps(int64_t num_layers, const char* op) except +raise_error
        int64_t num_layers()
        void follow(int device, void* stream) except +raise_error
        cbool may_start(int milliseconds) except +raise_error
        void run(const Launch& launch, const StepFunction& run_step) except +raise_error
        void mark_end(int device, void* stream) except +raise_error
        void publish_all()
        cbool reach(int64_t layer, int milliseconds)
        cbool is_at_end()
        const Event* end_of(int64_t layer)
        void check() except +raise_error
        atomic[cbool] is_error_seen
        double seconds() except +raise_error

    cdef cppclass NativeFeeder "kv::cuda::Feeder":
        NativeFeeder() except +raise_error
        void push(
            shared_ptr[NativeSteps] steps, Launch& launch, StepFunction run_step, void* owner
        ) except +raise_error
        shared_ptr[NativeSteps] unfinished()
        void check() except +raise_error

    void wait_for_feeders() except +raise_error


# How long a wait goes without looking for Ctrl-C.
cdef int SIGNAL_INTERVAL_MS = 50


cdef int _reach(NativeSteps* steps, int64_t layer) except -1:
    cdef bint reached = steps.reach(layer, 0)
    while not reached:
        with nogil:
            reached = steps.reach(layer, SIGNAL_INTERVAL_MS)
        PyErr_CheckSignals()
    return 0


@cython.final
cdef class Steps:
    """How far a task has got. It starts after the work now on the `followed` streams, each (GPU, handle).

    A step has `least_layers` or more. A layer is published once the host has done its part. The task is not
    held, so that its arrays can go.
    """

    cdef shared_ptr[NativeSteps] native
    cdef int64_t least_layers
    cdef readonly bint needs_host

    def __init__(self, CopyTask task not None, int64_t least_layers, bint needs_host, followed):
        self.least_layers, self.needs_host = least_layers, needs_host
        self.native.reset(new NativeSteps(task.num_layers, task.call.launch.op))
        for gpu, handle in followed:
            self.native.get().follow(gpu, <void*><size_t>handle)

    cdef StepFunction function_for(self, CopyTask task) except *:
        return task.job.in_steps(task.call.launch, self.least_layers, not self.needs_host)

    def wait_for_followed(self):
        with nogil:
            while not self.native.get().may_start(SIGNAL_INTERVAL_MS):
                pass

    def run(self, CopyTask task not None):
        """Publishes every step but the last."""
        cdef Launch* launch = &task.call.launch
        cdef StepFunction run_step = self.function_for(task)
        try:
            for anchor in task.anchors:
                (<Anchor>anchor).check(launch.op, "each cache", "cache")
            with nogil:
                self.native.get().run(launch[0], run_step)
        finally:
            task.call.finish()
        self.native.get().mark_end(launch.device, launch.stream)

    def publish_all(self):
        self.native.get().publish_all()

    def reach(self, int64_t layer):
        """Waits until it is published."""
        _reach(self.native.get(), layer)

    def check(self):
        """Raises the error that a `Feeder` has met."""
        self.native.get().check()

    def note_error_seen(self):
        self.native.get().is_error_seen.store(True)

    def share_a_step(self, int64_t layer, int64_t other):
        """For tests: whether two published layers on a GPU end together."""
        return self.native.get().end_of(layer) == self.native.get().end_of(other)

    def hold_back(self, int64_t layer, int gpu, size_t stream):
        """Makes a stream wait for a published layer."""
        cdef const Event* end = self.native.get().end_of(layer)
        cdef DeviceScope* scope
        if end:
            scope = new DeviceScope(gpu, "wait_on")
            try:
                end.hold_back(<void*>stream)
            finally:
                del scope

    cdef bint is_over(self, int milliseconds) except -1 nogil:
        cdef const Event* end = self.native.get().end_of(self.native.get().num_layers() - 1)
        return not end or end.wait_for(milliseconds)

    def done(self):
        return self.native.get().is_at_end() and self.is_over(0)

    def wait(self):
        """Only once every layer is published."""
        cdef bint over = False
        while not over:
            with nogil:
                over = self.is_over(SIGNAL_INTERVAL_MS)
            PyErr_CheckSignals()

    def seconds(self):
        """Only once it is done."""
        return self.native.get().seconds()


@cython.final
cdef class Feeder:
    """Runs tasks that keep the host idle, in order, on a native thread that starts with the first."""

    cdef unique_ptr[NativeFeeder] native

    def push(self, Steps steps not None, CopyTask task not None):
        release_finished()
        if not self.native:
            self.native.reset(new NativeFeeder())
        owner = task, task.call.outlasting()
        self.native.get().push(steps.native, task.call.launch, steps.function_for(task), <void*>owner)
        # The GIL is held, so nobody can collect the reference before it has been counted.
        Py_INCREF(owner)

    def is_busy(self):
        return self.native.get() != NULL and self.native.get().unfinished().get() != NULL

    def wait(self):
        """Waits until its tasks are on their stream."""
        cdef shared_ptr[NativeSteps] last
        if self.native:
            last = self.native.get().unfinished()
        if last:
            _reach(last.get(), last.get().num_layers() - 1)

    def close(self):
        """Ends the thread, and raises any error that nobody has seen."""
        self.wait()
        try:
            if self.native:
                self.native.get().check()
        finally:
            self.native.reset()


@atexit.register
def _let_feeders_finish():
    """No thread may be inside CUDA while the process takes it down."""
    with nogil:
        wait_for_feeders()
