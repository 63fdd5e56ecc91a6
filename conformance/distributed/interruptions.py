"""Ctrl-C during a transfer, and two threads on one group. Each case is rank 0's and rank 1's."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

from conformance.distributed.ranks import TIMEOUT, case, one_to_one, transfer
from pykvcore.distributed import _pipeline, _wire


@contextlib.contextmanager
def once_waiting(action):
    """Calls `action` on another thread, a moment after this rank has begun to wait for a message."""
    real, timer = dist.irecv, threading.Timer(0.1, action)

    def irecv(*args, **options):
        if timer.ident is None:
            timer.start()
        return real(*args, **options)

    with mock.patch.object(dist, "irecv", irecv):
        yield


@contextlib.contextmanager
def raises_before_the_timeout(kind, match=None):
    start = time.monotonic()
    with pytest.raises(kind, match=match):
        yield
    assert time.monotonic() - start < TIMEOUT.total_seconds() / 2


def ctrl_c_while_waiting(move, meet):
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with once_waiting(lambda: os.kill(os.getpid(), signal.SIGINT)):  # noqa: SIM117
            with raises_before_the_timeout(KeyboardInterrupt):
                move()
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join(TIMEOUT.total_seconds() / 4)
                assert not thread.is_alive()
    meet()
    with raises_before_the_timeout(dist.DistNetworkError, ["interrupted", "lost rank 0"][dist.get_rank()]):
        move()


def ctrl_c_between_messages(move, meet):
    with mock.patch.object(_wire, "CHUNK_BYTES", 64):
        if dist.get_rank() == 0:
            interrupted = mock.patch.object(
                _pipeline.Pipeline, "_copy", side_effect=[None, KeyboardInterrupt]
            )
            with interrupted, pytest.raises(KeyboardInterrupt):
                move()
        else:
            with raises_before_the_timeout(dist.DistNetworkError, "lost rank 0"):
                move()


def a_signal_that_is_handled(move, meet):
    """The handler runs during the wait, and the transfer goes on."""
    if dist.get_rank() == 0:
        signal.signal(signal.SIGUSR1, lambda *_: meet())
        with once_waiting(lambda: os.kill(os.getpid(), signal.SIGUSR1)):
            move()
    else:
        meet()
        move()


def two_threads(move, meet):
    """The second is refused, and the first goes on."""
    if dist.get_rank() == 0:
        waiting = threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1) as pool, once_waiting(waiting.set):
            first = pool.submit(move)
            assert waiting.wait(TIMEOUT.total_seconds())
            with pytest.raises(ValueError, match="send_blocks: group must run one transfer at a time"):
                move()
            meet()
            first.result()
    else:
        meet()
        move()
    move()


def run():
    pair = dist.new_group([0, 1], timeout=TIMEOUT)
    for check in ctrl_c_while_waiting, ctrl_c_between_messages, a_signal_that_is_handled, two_threads:
        group = dist.new_group([0, 1], timeout=TIMEOUT)
        if dist.get_rank() < 2:
            with case(check.__name__):
                check(lambda on=group: transfer("cpu", *one_to_one(), group=on), lambda: dist.barrier(pair))
