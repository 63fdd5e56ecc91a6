"""The DLPack importer, on capsules built field by field, and the exporter's copies."""

import sys

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import dlpack, place, read

DATA = np.arange(64, dtype=np.int32)


class Producer:
    """Exports a `[4, 4]` int32 tensor over `DATA`, with some fields changed."""

    def __init__(self, **changes):
        self.fields = {
            "data": DATA.ctypes.data,
            "code": 0,
            "bits": 32,
            "shape": (4, 4),
            "strides": (4, 1),
        } | changes
        self.carrier = dlpack.Carrier(DATA)
        # Spare references turn a deleter that runs twice into a wrong count, not a crash.
        self._spares = [self.carrier] * 8
        self._idle_count = sys.getrefcount(self.carrier)

    @property
    def undeleted(self):
        return sys.getrefcount(self.carrier) - self._idle_count

    def __dlpack_device__(self):
        return self.fields.get("device_type", dlpack.CPU), self.fields.get("device_id", 0)

    def __dlpack__(self, **options):
        return dlpack.export(self.carrier, **self.fields)


@pytest.mark.parametrize(
    ("changes", "want"),
    [
        ({}, DATA[:16].reshape(4, 4)),
        ({"version": None}, DATA[:16].reshape(4, 4)),
        ({"version": (1, 99)}, DATA[:16].reshape(4, 4)),
        ({"strides": None, "version": None}, DATA[:16].reshape(4, 4)),
        ({"byte_offset": 60, "strides": (-4, -1)}, DATA[15::-1].reshape(4, 4)),
        ({"shape": None, "strides": None}, DATA[0, ...]),
        ({"shape": (0, 4), "data": None}, np.zeros((0, 4), np.int32)),
        ({"shape": (1, 4), "strides": (2**60, 1)}, DATA[None, :4]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_unusual_but_valid_tensors(changes, want):
    producer, got = Producer(**changes), np.full_like(want, -1)
    kv.copy(producer, got)
    assert (got.tolist(), producer.undeleted) == (want.tolist(), 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"code": 99},
        {"bits": 0},
        {"bits": 4},
        {"bits": 24},
        {"lanes": 4},
        {"lanes": 0},
        {"device_type": 7},
        {"device_type": 999},
        {"device_type": dlpack.CUDA, "device_id": -1},
        {"device_type": dlpack.CUDA, "device_id": 2**30},
        {"version": (2, 0)},
        {"data": None},
        {"data": None, "byte_offset": 64},
        {"ndim": -1},
        {"ndim": 2**30},
        {"ndim": 2, "shape": None},
        {"shape": (4, -4)},
        {"shape": (2**40, 2**40)},
        {"shape": (2**40, 2**40), "strides": None},
        {"shape": (2**40, 2**40), "strides": (0, 0)},
        {"strides": (2**62, 1)},
        {"strides": (-(2**63), 1)},
        {"strides": (2**59, 2**59)},
        {"byte_offset": 2**64 - 4},
    ],
    ids=str,
)
def test_bad_tensors_are_refused_and_deleted_once(changes):
    producer = Producer(**changes)
    errors = TypeError if changes.keys() & {"code", "bits", "lanes"} else ValueError
    if "device_id" in changes:
        errors = (errors, kv.CudaError)  # the second where there is no GPU
    for call in (kv.asarray, lambda array: kv.KVCache([DATA[:16].reshape(4, 4), array], "layer block dim")):
        with pytest.raises(errors):
            call(producer)
        assert producer.undeleted == 0


def test_the_deleter_runs_when_the_last_user_goes():
    producer = Producer()
    view = kv.KVCache(producer, "layer block").select(layers=1)
    assert producer.undeleted == 1
    del view
    assert producer.undeleted == 0


def test_a_producer_from_before_versioned_capsules():
    class Old(Producer):
        def __dlpack__(self, stream=None):
            assert stream is None
            return super().__dlpack__()

    assert kv.asarray(Old(version=None)).shape == (4, 4)


def test_producers_that_break_the_protocol():
    class Returns(Producer):
        def __dlpack__(self, **options):
            return self.fields["result"]

    used = Returns(result=DATA.__dlpack__())
    kv.asarray(used)
    for producer in (Returns(result=None), Returns(result=b"dltensor"), used):
        with pytest.raises(TypeError, match="asarray"):
            kv.asarray(producer)


def test_fuzzed_tensors_are_refused_or_reported_faithfully(rng, rounds):
    """Nothing is read through these: an importer cannot know how much memory lies behind a pointer."""
    extremes = [0, 1, 2, 3, 7, -1, 2**31, 2**32 + 1, 2**61, 2**63 - 1, -(2**63)]

    def wild(usual, choices):
        return choices[rng.integers(len(choices))] if rng.random() < 0.12 else usual

    accepted = 0
    for _ in range(3000 * rounds):
        ndim = wild(int(rng.integers(4)), [15, 16, 17, 64])
        fields = {
            "shape": tuple(wild(2, extremes) for _ in range(ndim)),
            "strides": wild(tuple(wild(1, extremes) for _ in range(ndim)), [None]),
            "code": wild(0, range(256)),
            "bits": wild(32, [0, 1, 4, 8, 16, 33, 64, 128, 255]),
            "lanes": wild(1, [0, 2, 65535]),
            "data": wild(DATA.ctypes.data, [None]),
            "device_type": wild(dlpack.CPU, [-1, 0, 4, 8, 10, 2**31 - 1]),
            "byte_offset": wild(0, [4, 2**63, 2**64 - 1]),
            "version": wild((1, 1), [None, (0, 0), (2, 0), (2**32 - 1, 0)]),
            "flags": wild(0, [1, 2, 2**64 - 1]),
        }
        producer = Producer(**fields)
        try:
            shape = kv.asarray(producer).shape
        except (TypeError, ValueError):
            pass
        else:
            accepted += 1
            assert shape == fields["shape"] and min(shape, default=0) >= 0 and fields["lanes"] == 1, fields
        assert producer.undeleted == 0, fields
    assert accepted > 300


@pytest.mark.parametrize("readonly", [False, True])
def test_an_export_says_whether_it_is_a_copy(backend, readonly):
    placed = backend.place(DATA, readonly=readonly)
    for copy in (None, False, True):
        capsule = kv.asarray(placed).__dlpack__(
            max_version=(1, 0), dl_device=placed.__dlpack_device__(), copy=copy
        )
        assert dlpack.flags_in(capsule) == (dlpack.IS_COPIED if copy else dlpack.READ_ONLY * readonly)
        assert (dlpack.tensor_in(capsule).data != placed.address) == bool(copy)


def test_a_consumer_on_the_host_gets_a_copy(backend):
    array = kv.asarray(backend.place(DATA.reshape(8, 8).T[::-1]))
    got = np.from_dlpack(array, device="cpu", copy=None if backend.is_cuda else True)
    assert got.tolist() == DATA.reshape(8, 8).T[::-1].tolist()
    got[:] = 0
    assert read(array).any()


@pytest.mark.parametrize(("source", "kind"), [("cuda", "CPU"), ("cpu", "CUDA"), ("pinned", "CUDA")])
def test_an_export_to_another_device(cuda, source, kind):
    array, device = kv.asarray(place(DATA, source)), (getattr(dlpack, kind), 0)

    class Elsewhere:
        def __dlpack__(self, max_version):
            return array.__dlpack__(max_version=max_version, dl_device=device)

    capsule = Elsewhere().__dlpack__((1, 0))
    assert (dlpack.flags_in(capsule), dlpack.tensor_in(capsule).device_type) == (dlpack.IS_COPIED, device[0])
    assert read(Elsewhere()).tolist() == DATA.tolist()
    with pytest.raises(BufferError, match="needs a copy; got copy=False"):
        array.__dlpack__(dl_device=device, copy=False)


@pytest.mark.parametrize("device", [(dlpack.CUDA, 999), (dlpack.CUDA, -1), (dlpack.CPU, 1), (10, 0)])
def test_an_export_to_a_device_that_is_not_there(device):
    with pytest.raises(BufferError, match="DLPack device"):
        kv.asarray(DATA).__dlpack__(dl_device=device)
