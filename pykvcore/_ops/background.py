"""Copies that run beside the caller's own work."""

import collections
import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

from pykvcore._core.arrays import parse_device
from pykvcore._core.kvcore import CudaError, release_finished
from pykvcore._core.runtime import Event, OnDevice, check_indices, resolve_stream
from pykvcore._ops.copy import TASKS
from pykvcore._ops.task import CopyTask

# How long an awaiting coroutine sleeps between looks, at first and at most.
_FIRST_POLL_S, _LONGEST_POLL_S = 20e-6, 1e-3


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

    def __init__(self, num_layers: int, layerwise: bool, gpu: int | None) -> None:
        self._num_layers = num_layers
        self._num_steps = num_layers if layerwise else 1
        self._gpu = gpu
        self._pid = os.getpid()
        self._changed = threading.Condition()
        # One for each step that the host has finished with: where it ends on the GPU, or None if it is over.
        self._events: list[Event | None] = []
        self._error: BaseException | None = None
        self._error_seen = False

    def _publish(self, event: Event | None, error: BaseException | None = None) -> None:
        with self._changed:
            self._error = error
            self._events += [event] * (1 if error is None else self._num_steps - len(self._events))
            self._changed.notify_all()

    def _reach(self, step: int) -> None:
        """Waits until the host has done its part of a step."""
        if self._pid != os.getpid():
            raise ValueError("Transfer: it belongs to the process that this one was forked from")
        with self._changed:
            self._changed.wait_for(lambda: len(self._events) > step)

    def _event(self, step: int) -> Event | None:
        self._reach(step)
        if self._error is not None:
            self._error_seen = True
            raise self._error
        return self._events[step]

    def done(self) -> bool:
        """Whether the copy has finished or failed. It does not wait."""
        if len(self._events) < self._num_steps:
            return False
        event = self._events[-1]
        if event is not None and not event.done():
            return False
        release_finished()
        return True

    def wait(self) -> None:
        """Block until the copy has finished. Raises its error, or IndexError for a bad GPU index."""
        event = self._event(self._num_steps - 1)
        if event is not None:
            event.wait()
        check_indices()

    def wait_on(self, stream: Any = None, layer: int | None = None) -> None:
        """Make a stream wait for the copy, or for one layer of it.

        The host waits instead for a copy between host caches, and for the host's share of a copy with
        pageable memory. Without ``layerwise=True``, waiting for a layer waits for all.
        """
        step = self._num_steps - 1
        if layer is not None:
            if isinstance(layer, bool) or not hasattr(layer, "__index__"):
                raise TypeError(f"wait_on: layer must be an integer; got {layer!r}")
            if not -self._num_layers <= layer < self._num_layers:
                raise IndexError(
                    f"wait_on: layer must be from {-self._num_layers} to {self._num_layers - 1}; got {layer}"
                )
            step = min(step, layer % self._num_layers)
        waiter = resolve_stream(stream, self._gpu)
        event = self._event(step)
        if event is not None and waiter is not None:
            event.hold_back(*waiter)

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        delay_s = _FIRST_POLL_S
        while self._pid == os.getpid() and not self.done():
            yield from asyncio.sleep(delay_s).__await__()
            delay_s = min(2 * delay_s, _LONGEST_POLL_S)
        self.wait()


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


def _destroy_stream(handle: int, pid: int) -> None:
    from cuda.bindings import driver

    if pid == os.getpid():
        driver.cuStreamDestroy(handle)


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
    """

    def __init__(self, device: Any = None) -> None:
        self._gpu: int | None = None if device is None else parse_device(device, "CopyStream")[0]
        self._handle: int | None = None
        self._destroy: Callable[[], object] | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = False
        # What the worker has yet to finish, the one in hand first. It runs only while there is something.
        self._queue: collections.deque[tuple[CopyTask, Transfer, Event | None, bool]] = collections.deque()
        self._worker: threading.Thread | None = None
        self._last_event: Event | None = None
        self._failed: list[Transfer] = []

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise ValueError("CopyStream: it belongs to the process that this one was forked from")
        if self._closed:
            raise ValueError("CopyStream: it is closed")

    def _stream(self, default_gpu: int | None = None) -> tuple[int, int]:
        if self._gpu is None:
            self._gpu = parse_device("cuda", "CopyStream")[0] if default_gpu is None else default_gpu
        if self._gpu < 0:
            raise ValueError("CopyStream: this needs a GPU, but device is the host")
        if self._handle is None:
            self._handle = _create_stream(self._gpu)
            self._destroy = finalizer = weakref.finalize(self, _destroy_stream, self._handle, self._pid)
            finalizer.atexit = False
        return self._gpu, self._handle

    def __cuda_stream__(self) -> tuple[int, int]:
        self._check_open()
        with self._lock:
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
            The operation's own. Host ids are copied at once; arrays are kept alive until the copy is done.
        layerwise : bool
            Copies layer by layer, so that `Transfer.wait_on` can wait for one.
        stream : object with ``__cuda_stream__`` or int, optional
        """
        self._check_open()
        make_task = next((make for known, make in TASKS.items() if known is operation), None)
        if make_task is None:
            raise TypeError(
                "submit: operation must be copy_blocks, copy_tokens, reshard or reshard_tokens; "
                f"got {operation!r}"
            )
        task = make_task(*args, stream=stream, **options)
        with self._lock:
            self._check_open()
            callers = task.stream
            if callers is None:
                gpu, callers = None, resolve_stream(stream)
            else:
                gpu, handle = self._stream(callers[0])
                task.move_to(gpu, handle)
            needs_host = task.check() or gpu is None
            ready = None if callers is None else Event(*callers)
            transfer = Transfer(task.num_layers, bool(layerwise), gpu)
            if needs_host or self._queue:
                if not self._queue:
                    # Not a daemon, so the interpreter lets it finish before it exits. If Ctrl-C strikes
                    # before the append, it finds nothing to do, or a successor, and ends.
                    self._worker = threading.Thread(target=self._work, name="pykvcore-copies", daemon=False)
                    self._worker.start()
                self._queue.append((task, transfer, ready, needs_host))
            else:
                transfer._publish(self._run(task, transfer, ready, needs_host))
        return transfer

    def _run(self, task: CopyTask, transfer: Transfer, ready: Event | None, needs_host: bool) -> Event | None:
        """Publishes each step but the last, whose event it returns."""
        stream = task.stream
        if needs_host:
            for earlier in (ready, self._last_event):
                if earlier is not None:
                    earlier.wait()
        elif ready is not None and stream is not None:
            ready.hold_back(*stream)
        layers = task.num_layers // transfer._num_steps
        try:
            for step in range(transfer._num_steps):
                if step:
                    transfer._publish(stream and Event(*stream))
                task.run_layers(step * layers, layers)
        finally:
            task.finish()
        self._last_event = stream and Event(*stream)
        return self._last_event

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._worker is not threading.current_thread() or not self._queue:
                    return
                task, transfer, ready, needs_host = self._queue[0]
            event, error = None, None
            try:
                event = self._run(task, transfer, ready, needs_host)
            except Exception as failure:
                error = failure.with_traceback(None)
            with self._lock:
                self._queue.popleft()
                if error is not None:
                    self._failed.append(transfer)
                # Its arrays must be free by the time that a wait returns. The last reference may run any
                # finalizer, which is why the lock is re-entrant.
                del task
                transfer._publish(event, error)

    def close(self) -> None:
        """Wait for every transfer, and raise any error not yet seen. Closing again does nothing."""
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closed = True
            unfinished = [entry[1] for entry in self._queue]
        for transfer in unfinished:
            transfer._reach(transfer._num_steps - 1)
        with self._lock:
            if self._gpu is not None and self._handle is not None and self._destroy is not None:
                Event(self._gpu, self._handle).wait()
                self._destroy()
                self._handle = None
                release_finished()
            failed, self._failed = self._failed, []
        for transfer in failed:
            if not transfer._error_seen:
                transfer.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
