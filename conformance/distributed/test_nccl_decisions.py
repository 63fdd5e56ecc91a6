"""What `kv.distributed` would ask of NCCL, seen through stand-ins for torch's group and its GPUs."""

import contextlib
import types
from unittest import mock

import numpy as np
import pytest

import pykvcore as kv


@pytest.fixture
def world(monkeypatch):
    """Rank 0 of four, in a thread whose current GPU is 0. `posts` notes each message as it is started."""
    torch = pytest.importorskip("torch")
    dist = torch.distributed
    world = types.SimpleNamespace(torch=torch, posts=[], backends="cuda:nccl", gpu=0, stream=None)
    world.group = mock.Mock(dist.ProcessGroup, bound_device_id=None, size=lambda: 4)

    def post(how):
        world.posts.append((how, world.gpu, world.stream))
        return mock.Mock()

    @contextlib.contextmanager
    def current(name, value):
        with mock.patch.object(world, name, value):
            yield

    for owner, stand_ins in {
        dist: {
            "is_initialized": lambda: True,
            "get_rank": lambda: 0,
            "get_process_group_ranks": lambda group: [0, 1, 2, 3],
            "get_backend_config": lambda group: world.backends,
            "isend": lambda *args, **options: post("alone"),
            "irecv": lambda *args, **options: post("alone"),
            "P2POp": lambda *args: args,
            "batch_isend_irecv": lambda operations: [post("batched")],
        },
        torch.cuda: {
            "is_available": lambda: True,
            "current_device": lambda: world.gpu,
            "device": lambda gpu: current("gpu", gpu),
            "stream": lambda stream: current("stream", stream),
            "ExternalStream": lambda handle, gpu: handle,
            "current_stream": lambda: types.SimpleNamespace(cuda_stream=world.stream),
        },
    }.items():
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(owner, name, stand_in)
    return world


def transport(world, ranks=(0, 1), cache_gpu=None, stream=None):
    return kv.distributed._transport.Transport("send_blocks", world.group, list(ranks), cache_gpu, stream)


@pytest.mark.parametrize(
    ("backends", "device_id", "num_ranks", "on_gpu", "how"),
    [
        ("cuda:nccl", "cuda:1", 2, True, "batched"),
        ("cuda:nccl", None, 4, True, "batched"),
        ("cuda:nccl", None, 2, True, "alone"),  # a first batch would wait for ranks that call nothing
        ("cpu:gloo,cuda:nccl", "cuda:1", 2, True, "batched"),
        ("cpu:gloo,cuda:nccl", "cuda:1", 2, False, "alone"),
    ],
)
@pytest.mark.parametrize("sending", [True, False])
def test_messages_are_batched_where_the_group_allows(
    world, backends, device_id, num_ranks, on_gpu, how, sending
):
    world.backends, world.group.bound_device_id = backends, device_id and world.torch.device(device_id)
    transport(world, range(num_ranks)).start(mock.Mock(is_cuda=on_gpu), 1, "send_blocks", sending=sending)()
    assert [post[0] for post in world.posts] == [how]


@pytest.mark.parametrize(
    ("group_gpu", "cache_gpu", "stream_gpu", "gpu"),
    [(3, None, None, 3), (3, 1, 2, 3), (None, 1, 2, 1), (None, None, 2, 2), (None, None, None, 0)],
)
def test_a_thread_s_current_gpu_is_the_last_resort(world, group_gpu, cache_gpu, stream_gpu, gpu):
    torch = world.torch
    world.group.bound_device_id = group_gpu and torch.device("cuda", group_gpu)
    stream = stream_gpu and mock.Mock(torch.Stream, device=torch.device("cuda", stream_gpu))
    assert transport(world, cache_gpu=cache_gpu, stream=stream).gpu == gpu


def test_the_handshake_is_on_the_group_s_gpu_and_the_caller_s_stream(world, monkeypatch):
    """A host cache in a new thread. The peer's note is no note, so the transfer ends after one each way."""
    torch, handle, places = world.torch, 0x5EED, []
    world.group.bound_device_id = torch.device("cuda:3")
    message = mock.Mock(is_cuda=True, cpu=lambda: torch.ones(2048, dtype=torch.uint8))

    def on_gpu(device):
        places.append((device, world.stream))
        return message

    monkeypatch.setattr(torch, "zeros", lambda size, dtype, device: on_gpu(device))
    monkeypatch.setattr(torch, "frombuffer", lambda data, dtype: types.SimpleNamespace(to=on_gpu))
    monkeypatch.setattr(kv.distributed, "stream_for", lambda op, cache, stream, written, gpu: (gpu, stream))
    monkeypatch.setattr(kv.distributed._transport, "Event", event := mock.Mock())
    cache = kv.KVCache(np.zeros(2), "block")
    with pytest.raises(ValueError, match="rank 1 must send a pykv0001 note"):
        kv.distributed.send_blocks(cache, [0], senders=[0], receivers=[1], group=world.group, stream=handle)
    assert places == [("cuda:3", handle)] * 2
    assert world.posts == [("batched", 3, handle)] * 2
    assert event.call_args_list == [mock.call(3, handle)] * 2
