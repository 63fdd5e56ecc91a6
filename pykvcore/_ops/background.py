"""Copies that run beside the caller's own work.

Ctrl-C can strike the caller's thread between any two calls. So that thread takes only locks that are written
in C, in a ``with``, and changes shared state in single steps. `threading`'s Condition and Event are not such.
"""

import _thread
import collections
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Self

from pykvcore._core.arrays import parse_device
from pykvcore._core.call import MACHINE
from pykvcore._core.kvcore import CudaError, release_finished
from pykvcore._core.ordering import Stream, refuse_capture, waiting_streams
from pykvcore._core.runtime import Event, OnDevice, check_indices, handle_of
from pykvcore._ops.copy import TASKS
from pykvcore._ops.steps import Feeder, Steps
from pykvcore._ops.task import CopyTask, OwnFaults

# How long an awaiting coroutine sleeps between looks, at first and at most.
_FIRST_POLL_S, _LONGEST_POLL_S = 20e-6, 1e-3
# Layers smaller than this share a step of a layerwise copy on a GPU. It is 40 µs on the link, which is less
# than a layer takes to compute, and several times what a step costs the host and the link.
_LEAST_STEP_BYTES = 2 << 20
# A larger restore is packed in several slices, between which a second stream keeps the link busy.
_ONE_SLICE_BYTES = 64 << 20


class Transfer:
    """A copy that `CopyStream.submit` has taken. It can be polled, waited for or awaited.

    >>> import asyncio, numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.arange(2), "block")
    >>> async def fork():
    ...     with kv.CopyStream() as copies:
    ...         await copies.submit(kv.copy_blocks, cache, cache, [1], [0])
    >>> asyncio.run(fork())
    >>> cache.arrays.tolist()
    [1, 1]
    """

    _error: Exception | None = None
    _error_seen = False

    def __init__(self, task: CopyTask, steps: Steps, faults: OwnFaults | None, pid: int) -> None:
        self._nbytes, self._gpus, self._of_cupy = task.nbytes, task.gpus, task.of_cupy
        self._num_layers, self._steps, self._faults, self._pid = task.num_layers, steps, faults, pid

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise ValueError("Transfer: it belongs to the process that this one was forked from")

    def _failure(self) -> Exception | None:
        """The error that the host has met with it so far."""
        if self._error is None:
            try:
                self._steps.check()
            except Exception as error:
                self._error = error.with_traceback(None)
        return self._error

    def _reach(self, layer: int) -> None:
        """Waits until the host has done its part of a layer."""
        self._steps.reach(layer)
        if (failure := self._failure()) is not None:
            self._error_seen = True
            self._steps.note_error_seen()
            raise failure

    @property
    def nbytes(self) -> int:
        """The bytes of the destination that it was asked to write, scales included.

        With ids or token counts on a GPU it is an upper bound.
        """
        self._check_process()
        return self._nbytes

    @property
    def seconds(self) -> float | None:
        """The time that the copy itself took, without its wait for earlier work; None until it is done."""
        return self._steps.seconds() if self.done() else None

    @property
    def error(self) -> Exception | None:
        """Once it is done, its own error or the IndexError of its own bad GPU index; else None.

        Asking neither raises that error nor clears it.
        """
        try:
            if not self.done():
                return None
            if self._failure() is None and self._faults is not None:
                self._faults.check()
        except (CudaError, IndexError) as error:
            return error.with_traceback(None)
        return self._error

    def done(self) -> bool:
        """Whether the copy has finished or failed. It does not wait."""
        self._check_process()
        if not self._steps.done():
            return False
        release_finished()
        return True

    def wait(self) -> None:
        """Block until the copy has finished. Raises its error, or IndexError for any call's bad GPU index."""
        self._check_process()
        self._reach(self._num_layers - 1)
        self._steps.wait()
        check_indices()

    def wait_on(self, stream: Any = None, layer: int | None = None) -> None:
        """Make a stream wait for the copy, or for one layer of it.

        The host waits until that much is on the copy's stream. That takes all of a copy between host caches,
        and the host's share of one with pageable memory. Without ``layerwise=True``, waiting for a layer
        waits for all.
        """
        self._check_process()
        last = self._num_layers - 1
        if layer is not None:
            if isinstance(layer, bool) or not hasattr(layer, "__index__"):
                raise TypeError(f"wait_on: layer must be an integer; got {layer!r}")
            if not -self._num_layers <= layer < self._num_layers:
                raise IndexError(
                    f"wait_on: layer must be from {-self._num_layers} to {self._num_layers - 1}; got {layer}"
                )
            last = layer.__index__() % self._num_layers
        handle = handle_of(stream, "wait_on")
        waiters = waiting_streams(MACHINE, handle, self._gpus, self._of_cupy) if self._gpus else []
        refuse_capture(MACHINE, waiters, "wait_on")
        self._reach(last)
        for waiter in waiters:
            self._steps.hold_back(last, *waiter)

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        delay_s = _FIRST_POLL_S
        while not self.done():
            yield from asyncio.sleep(delay_s).__await__()
            delay_s = min(2 * delay_s, _LONGEST_POLL_S)
        self.wait()


def _least_layers(task: CopyTask) -> int:
    """The fewest layers of a layerwise copy that travel together."""
    return -(-_LEAST_STEP_BYTES * task.num_layers // max(task.nbytes, 1)) if task.gpus else 1


def _create_stream(gpu: int) -> int:
    from cuda.bindings import driver

    with OnDevice(gpu):
        # The highest priority, so that a copy's few CTAs need not queue behind a large grid.
        status, _, priority = driver.cuCtxGetStreamPriorityRange()
        if status == driver.CUresult.CUDA_SUCCESS:
            status, stream = driver.cuStreamCreateWithPriority(
                driver.CUstream_flags.CU_STREAM_NON_BLOCKING, priority
            )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"CopyStream: creating a stream failed: {status.name}")
    return int(stream)


def _destroy_streams(handles: list[int], feeder: Feeder, pid: int) -> None:
    from cuda.bindings import driver

    if pid == os.getpid():
        feeder.wait()
        while handles:
            driver.cuStreamDestroy(handles.pop())


def _start_thread(target: Callable[..., None], *args: object) -> None:
    """Starts a thread that the interpreter lets finish before it exits.

    `Thread.start` waits on a Condition, and an interrupt there can hang the new thread. So it is called from
    a bare thread, which gets no signals.
    """
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def start() -> None:
        try:
            threading.Thread(target=target, args=args, name="pykvcore-copies", daemon=False).start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(start, ())
    if (failure := outcome.get()) is not None:
        raise failure


class _Queued(NamedTuple):
    task: CopyTask
    transfer: Transfer


class CopyStream:
    """Runs copies in the background, in order, on its own CUDA stream and worker thread.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.ones((4, 8, 16), np.float32), "layer block dim")
    >>> cold = cache.empty_like(num_blocks=100)
    >>> with kv.CopyStream() as copies:
    ...     transfer = copies.submit(kv.copy_blocks, cache, cold, [0, 1], [50, 51], layerwise=True)
    ...     transfer.wait_on(layer=0)
    >>> transfer.done()
    True

    Parameters
    ----------
    device : str, optional
        ``"cuda"``, ``"cuda:N"``, or ``"cpu"`` for host-only copies. By default the GPU of the first copy.
    deferred : bool
        A native thread queues the steps of a layerwise copy on a GPU, so that `submit` returns sooner.
        Another library's wait for the whole GPU, such as ``torch.cuda.synchronize()``, then misses them.
    """

    def __init__(self, device: Any = None, *, deferred: bool = False) -> None:
        if not isinstance(deferred, bool):
            raise TypeError(f"CopyStream: deferred must be a bool; got {deferred!r}")
        self._gpu: int | None = None if device is None else parse_device(device, "CopyStream")[0]
        # The stream of the copies, and then one for the link's share of a restore, once needed.
        self._handles: list[int] = []
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = False
        # What the worker has yet to finish, the one in hand first. It runs only while there is something.
        self._queue: collections.deque[_Queued] = collections.deque()
        self._worker = 0  # the number of the only one that may take from the queue
        self._failed: list[Transfer] = []
        # If `_defers`, it queues the steps of a GPU's layerwise copy, and what follows them.
        self._feeder, self._defers = Feeder(), deferred

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise ValueError("CopyStream: it belongs to the process that this one was forked from")
        if self._closed:
            raise ValueError("CopyStream: it is closed")

    def _stream(self, default_gpu: int | None = None) -> Stream:
        if self._gpu is None:
            self._gpu = parse_device("cuda", "CopyStream")[0] if default_gpu is None else default_gpu
        if self._gpu < 0:
            raise ValueError("CopyStream: this needs a GPU, but device is the host")
        if not self._handles:
            weakref.finalize(self, _destroy_streams, self._handles, self._feeder, self._pid).atexit = False
            self._handles.append(_create_stream(self._gpu))
        return self._gpu, self._handles[0]

    def _link_stream(self) -> int:
        if len(self._handles) < 2:
            self._handles.append(_create_stream(self._stream()[0]))
        return self._handles[1]

    def __cuda_stream__(self) -> tuple[int, int]:
        self._check_open()
        with self._lock:
            self._feeder.wait()
            # Whoever has the handle may wait for it, so all of a copy must be on it after `submit`.
            self._defers = False
            return 0, self._stream()[1]

    def submit(
        self,
        operation: Callable[..., None],
        /,
        *args: Any,
        layerwise: bool = False,
        stream: Any = None,
        **options: Any,
    ) -> Transfer:
        """Check a copy now, and start it after earlier transfers and the work queued on ``stream``.

        Parameters
        ----------
        operation : `copy_blocks`, `copy_tokens`, `reshard` or `reshard_tokens`
        *args, **options
            The operation's own. Ids are copied, on the host at once and on a GPU in the order of ``stream``.
            Arrays are kept alive until the copy is done.
        layerwise : bool
            Copies layer by layer, so that `Transfer.wait_on` can wait for one.
        stream : object with ``__cuda_stream__`` or int, optional
            It must not be under graph capture.
        """
        self._check_open()
        make_task = TASKS.get(operation) if type(operation).__hash__ is not None else None
        if make_task is None:
            raise TypeError(
                "submit: operation must be copy_blocks, copy_tokens, reshard or reshard_tokens; "
                f"got {operation!r}"
            )
        task = make_task(*args, stream=stream, **options)
        callers = task.streams or waiting_streams(MACHINE, handle_of(stream, "submit"))
        refuse_capture(MACHINE, callers, "submit")
        with self._lock:
            self._check_open()
            faults = None
            if task.gpus:
                gpu, handle = self._stream(callers[0][0])
                refuse_capture(MACHINE, [(gpu, handle)], "submit", "the CopyStream")
                faults = task.move_to(gpu, handle)
            needs_host = task.check() or not task.gpus
            least_layers = _least_layers(task) if layerwise else task.num_layers
            steps = Steps(task, least_layers, needs_host, callers)
            transfer = Transfer(task, steps, faults, self._pid)
            has_steps = least_layers < task.num_layers
            if task.gpus and (has_steps or transfer._nbytes > _ONE_SLICE_BYTES):
                task.set_link_stream(self._link_stream())
            if needs_host or self._queue:
                if not self._queue:
                    # If Ctrl-C strikes before the append, it finds nothing to do, or a successor, and ends.
                    self._worker += 1
                    _start_thread(self._work, self._worker)
                self._queue.append(_Queued(task, transfer))
            elif (has_steps and self._defers) or self._feeder.is_busy():
                self._feeder.push(steps, task)
            else:
                steps.run(task)
                steps.publish_all()
        return transfer

    def _wait_for_stream(self) -> None:
        self._feeder.wait()
        if self._handles:
            Event(*self._stream()).wait()

    def _run(self, queued: _Queued) -> None:
        task, transfer = queued
        self._feeder.wait()
        if transfer._steps.needs_host:
            transfer._steps.wait_for_followed()
            self._wait_for_stream()
        transfer._steps.run(task)

    def _work(self, worker: int) -> None:
        while True:
            with self._lock:
                if self._worker != worker or not self._queue:
                    return
                queued = self._queue[0]
            transfer = queued.transfer
            try:
                self._run(queued)
            except Exception as error:
                transfer._error = error.with_traceback(None)
                # What it had queued must be over by the time that it counts as done.
                with contextlib.suppress(CudaError):
                    self._wait_for_stream()
            with self._lock:
                self._queue.popleft()
                if transfer._error is not None:
                    self._failed.append(transfer)
                # Its arrays must be free by the time that a wait returns. The last reference may run any
                # finalizer, which is why the lock is re-entrant.
                del queued
                transfer._steps.publish_all()

    def close(self) -> None:
        """Wait for every transfer, and raise any error not yet seen. Closing again does nothing."""
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closed = True
            unfinished = [queued.transfer for queued in self._queue]
        for transfer in unfinished:
            transfer._steps.reach(transfer._num_layers - 1)
        with self._lock:
            if self._handles:
                self._wait_for_stream()
                _destroy_streams(self._handles, self._feeder, self._pid)
                release_finished()
            unseen = [transfer._error for transfer in self._failed if not transfer._error_seen]
            self._failed = []
            self._feeder.close()
            if unseen and unseen[0] is not None:
                raise unseen[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
