"""The decisions behind a copy between two GPUs, on described machines, and the questions that they ask."""

import dataclasses

import pytest

from conformance.harness import capture, gpu
from pykvcore._core.call import MACHINE
from pykvcore._core.ordering import copy_streams, refuse_capture, waiting_streams
from pykvcore._core.runtime import memory_access, require_access

# A stream's handle says whose it is, and ends in its GPU.
TORCH, CUPY, OWN = 0x1000, 0x2000, 0x3000


@dataclasses.dataclass
class Machine:
    in_use: tuple = (0, 1)
    captured: tuple = ()
    has_torch: bool = True
    has_cupy: bool = False

    def gpus_in_use(self):
        return list(self.in_use)

    def gpu_of(self, handle):
        return handle % 16

    def is_capturing(self, ordinal, handle):
        return (ordinal, handle) in self.captured

    def torch_stream(self, ordinal):
        return TORCH + ordinal if self.has_torch else 0

    def cupy_stream(self, ordinal):
        return CUPY + ordinal if self.has_cupy else 0


@pytest.mark.parametrize(
    ("machine", "handle", "of_cupy", "streams"),
    [
        (Machine(), None, False, [(1, TORCH + 1), (0, TORCH)]),
        (Machine(has_cupy=True), None, True, [(1, CUPY + 1), (0, CUPY)]),
        (Machine(has_torch=False), None, False, [(1, 0), (0, 0)]),
        (Machine(), 0, False, [(1, 0), (0, 0)]),
        (Machine(), 2, False, [(1, 2), (0, 2)]),
        (Machine(), OWN, False, [(0, OWN)]),
        (Machine(captured=[(0, OWN)]), OWN, False, [(0, OWN)]),
        (Machine(captured=[(0, TORCH)]), None, False, [(0, TORCH)]),
        (Machine(captured=[(1, TORCH + 1)]), None, False, [(1, TORCH + 1)]),
    ],
)
def test_the_streams_of_a_copy_from_gpu_1_to_gpu_0(machine, handle, of_cupy, streams):
    assert copy_streams(machine, [1, 0], handle, of_cupy) == streams


@pytest.mark.parametrize(
    ("machine", "handle", "gpus", "of_cupy", "streams"),
    [
        (Machine(), 0, None, False, [(0, 0), (1, 0)]),
        (Machine(in_use=[1]), 0, None, False, [(1, 0)]),
        (Machine(in_use=[]), OWN, None, False, []),
        (Machine(), 0, [1], False, [(1, 0)]),
        (Machine(), OWN, [1], False, [(0, OWN)]),
        (Machine(), None, [1, 0], False, [(1, TORCH + 1), (0, TORCH)]),
        (Machine(has_cupy=True), None, [1], False, [(1, CUPY + 1), (1, TORCH + 1)]),
        (Machine(), None, [1], True, [(1, 0), (1, TORCH + 1)]),
        (Machine(has_torch=False), None, [1], True, [(1, 0)]),
    ],
)
def test_the_streams_of_a_call_without_gpu_arrays(machine, handle, gpus, of_cupy, streams):
    assert waiting_streams(machine, handle, gpus, of_cupy) == streams


def test_a_capture_on_either_gpu_is_refused():
    streams = [(0, OWN), (1, OWN + 1)]
    refuse_capture(Machine(), streams, "submit")
    with pytest.raises(ValueError, match=r"submit: stream .* capture; got 0x3001 on cuda:1"):
        refuse_capture(Machine(captured=streams[1:]), streams, "submit")


@pytest.mark.parametrize(
    ("allocator", "remedy"), [("pool", "cudaMemPoolSetAccess"), ("mapped", "cuMemSetAccess")]
)
def test_the_memory_itself_must_allow_the_other_gpu(allocator, remedy):
    require_access((allocator, True, True), True, 0, 1)
    require_access((allocator, True, False), False, 0, 1)
    with pytest.raises(ValueError, match=f"cuda:0 must be allowed to write the arrays on cuda:1.*{remedy}"):
        require_access((allocator, True, False), True, 0, 1)
    with pytest.raises(ValueError, match=f"cuda:1 must be allowed to read the arrays on cuda:0.*{remedy}"):
        require_access((allocator, False, False), False, 1, 0)


def test_asking_for_a_streams_gpu_leaves_its_capture_whole(cuda, stream):
    placed = cuda.indices([0])
    with capture(stream) as graph:
        assert copy_streams(MACHINE, [1, 0], stream.handle, False) == [(0, stream.handle)]
        assert MACHINE.is_capturing(0, stream.handle)
        stream.fill(placed.address, 1, 4)
    graph.replay()
    assert placed.read().tolist() == [0x01010101]


def test_plain_and_pooled_memory_are_told_apart(cuda, stream):
    plain, pooled = cuda.indices([0]), int(gpu.call("cuMemAllocAsync", 256, stream.raw))
    stream.synchronize()
    assert memory_access(0, plain.address) == ("plain", True, True)
    assert memory_access(0, pooled + 100) == ("pool", True, True)
    gpu.call("cuMemFreeAsync", pooled, stream.raw)


def test_mapped_memory_reports_the_access_that_it_was_given(cuda):
    driver, size = gpu.driver(), 2 << 20
    properties, allowed = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = allowed.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    allowed.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    handle = gpu.call("cuMemCreate", size, properties, 0)
    address = int(gpu.call("cuMemAddressReserve", size, 0, 0, 0))
    gpu.call("cuMemMap", address, size, 0, handle, 0)
    assert memory_access(0, address + 100) == ("mapped", False, False)
    gpu.call("cuMemSetAccess", address, size, [allowed], 1)
    assert memory_access(0, address + size - 1) == ("mapped", True, True)
    gpu.call("cuMemUnmap", address, size)
    gpu.call("cuMemRelease", handle)
    gpu.call("cuMemAddressFree", address, size)
