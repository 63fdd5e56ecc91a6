"""How one rank's messages travel on a process group: from which GPU, on which stream, and who waits."""

import contextlib
import dataclasses
import datetime
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from pykvcore._core.runtime import Event

# Keeps these messages apart from the caller's own on Gloo. NCCL has no tags.
TAG = 0x6B76
UNANSWERED_TAG = TAG + 1
# How long a wait goes without looking for Ctrl-C, and how long it then gives Gloo to let go.
SIGNAL_INTERVAL_S = 0.05
HANG_UP_S = 0.5


@dataclasses.dataclass
class _GroupState:
    in_use: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    interrupted: bool = False


_states: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _talking_to(peer: int, op: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise dist.DistNetworkError(f"{op}: lost rank {peer}: {error}") from error


def _gpu_index(device: Any) -> int | None:
    return None if device is None or device.type != "cuda" else device.index


class Transport:
    """This rank's end of a group, for one transfer among `ranks`, which are global.

    `cache_gpu` is None for a host cache, and `stream` is the caller's argument.
    """

    def __init__(self, op: str, group: Any, ranks: list[int], cache_gpu: int | None, stream: Any) -> None:
        self._op, self._group = op, group
        self._others = [rank for rank in ranks if rank != dist.get_rank()]
        self._state = _states.setdefault(group, _GroupState())
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self.carries_host = "cpu" in backends
        self.carries_gpu = backends.get("cuda") == "nccl"
        if not self.carries_host and not self.carries_gpu:
            raise ValueError(f"{op}: group must use Gloo or NCCL; got {dist.get_backend_config(group)}")
        bound_gpu = _gpu_index(group.bound_device_id)
        stream_gpu = _gpu_index(getattr(stream, "device", None)) if isinstance(stream, torch.Stream) else None
        self._gpu = next((gpu for gpu in (bound_gpu, cache_gpu, stream_gpu) if gpu is not None), None)
        # A batch uses the group's communicator. A lone message first builds one for its pair, and blocks
        # there out of the watchdog's sight. But building the group's takes all its ranks, so a batch is safe
        # only if `device_id` has had it built, or if all are here. Every rank comes to the same answer.
        self._batched = self.carries_gpu and (bound_gpu is not None or len(ranks) == group.size())
        # The (GPU, handle) of the transfer's copies, once that is known. None if all is on the host.
        self.stream: tuple[int, int] | None = None

    @property
    def gpu(self) -> int:
        """The GPU that NCCL uses. A new thread's current one is 0 on every rank, so that comes last."""
        return torch.cuda.current_device() if self._gpu is None else self._gpu

    def run(self, transfer: Callable[[], None]) -> None:
        """Runs a transfer with the group to itself: Gloo aborts the process if two mix their messages."""
        if self._state.interrupted:
            raise dist.DistNetworkError(f"{self._op}: a transfer on group was interrupted; build a new group")
        if self._state.in_use.locked():
            raise ValueError(
                f"{self._op}: group must run one transfer at a time; got one that is in use. Give each "
                "thread a group of its own"
            )
        # Unlike a call of `acquire`, a `with` leaves no gap in which an interrupt could leak the lock.
        with self._state.in_use:
            try:
                transfer()
            except (KeyboardInterrupt, SystemExit):
                self._hang_up()
                raise

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Makes the stream torch's current one, which is what its allocator and NCCL order against."""
        if self.stream is None or not torch.cuda.is_available():
            yield
            return
        gpu, handle = self.stream
        stream = torch.cuda.ExternalStream(handle, gpu) if handle else torch.cuda.default_stream(gpu)
        with torch.cuda.device(gpu), torch.cuda.stream(stream):
            yield

    def start(self, message: torch.Tensor, peer: int, op: str, *, sending: bool) -> Callable[[], None]:
        """Starts to send or receive. The result waits: the host on Gloo, the current stream on NCCL."""
        post: Any = dist.isend if sending else dist.irecv
        with _talking_to(peer, op):
            if self._batched and message.is_cuda:
                works = dist.batch_isend_irecv([dist.P2POp(post, message, peer, self._group, TAG)])
            else:
                works = [post(message, peer, group=self._group, tag=TAG)]

        def wait() -> None:
            with _talking_to(peer, op):
                for work in works:
                    work.wait()

        if message.is_cuda or threading.current_thread() is not threading.main_thread():
            return wait
        return lambda: self._heeding_signals(wait)

    def send(self, data: bytes, peer: int, op: str) -> None:
        """Sends a short message from the host, and waits until it has left."""
        message = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        with self.on_stream():
            self._exchange(message.to(self._note_device), peer, op, sending=True)

    def receive(self, size_bytes: int, peer: int, op: str) -> bytes:
        with self.on_stream():
            message = torch.zeros(size_bytes, dtype=torch.uint8, device=self._note_device)
            self._exchange(message, peer, op, sending=False)
            return message.cpu().numpy().tobytes()

    @property
    def _note_device(self) -> str:
        return "cpu" if self.carries_host else f"cuda:{self.gpu}"

    def _exchange(self, message: torch.Tensor, peer: int, op: str, *, sending: bool) -> None:
        if not message.is_cuda:
            return self.start(message, peer, op, sending=sending)()
        with torch.cuda.device(self.gpu):
            self.start(message, peer, op, sending=sending)()
            # torch's own waits are deaf to Ctrl-C.
            Event(self.gpu, torch.cuda.current_stream().cuda_stream).wait()

    def _heeding_signals(self, wait: Callable[[], None]) -> None:
        """Gloo can't be polled, and its wait is deaf to signals. So another thread makes it."""
        outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def report() -> None:
            try:
                outcome.put(wait())  # type: ignore[func-returns-value]
            except Exception as error:
                outcome.put(error)

        waiter = threading.Thread(target=report, name="pykvcore-wait", daemon=True)
        try:
            waiter.start()
            while True:
                with contextlib.suppress(queue.Empty):
                    failure = outcome.get(timeout=SIGNAL_INTERVAL_S)
                    break
        except BaseException:
            # A thread that came back from Gloo while the interpreter exits would abort the process.
            self._hang_up()
            if waiter.is_alive():
                waiter.join(HANG_UP_S)
            raise
        if failure is not None:
            raise failure

    def _hang_up(self) -> None:
        """Gives the group up, since messages that are half exchanged would meet those of the next transfer.

        Gloo can't cancel one, but it closes all its connections when a wait times out. That ends this rank's
        other waits, and tells its peers.
        """
        self._state.interrupted = True
        for peer in self._others if self.carries_host else ():
            with contextlib.suppress(RuntimeError):
                work: Any = dist.irecv(torch.zeros(1), peer, group=self._group, tag=UNANSWERED_TAG)
                work.wait(datetime.timedelta(milliseconds=1))
