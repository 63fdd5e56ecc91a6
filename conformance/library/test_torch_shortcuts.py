"""The quick ways into torch, and the public ones that stand in for them, give the same answers."""

import copy
import pickle

import numpy as np
import pytest

import pykvcore as kv
from conformance.library.test_frameworks import torch_on
from conformance.library.test_moved_memory import MOVES, is_refused
from pykvcore._core.tensors import use_shortcuts


@pytest.fixture(params=[True, False], ids=["quick", "public"])
def torch(request, backend):
    torch = torch_on(backend)
    use_shortcuts(request.param)
    yield torch
    assert use_shortcuts(True) == request.param, "this version of torch has lost the quick ways"


def test_a_lazy_negation(torch, backend):
    plain = torch.ones(2, dtype=torch.bfloat16, device=backend.device)
    assert kv.asarray(torch.nn.Parameter(plain)).shape == (2,)
    with pytest.raises(ValueError, match="lazy conjugate or negation"):
        kv.asarray(torch._neg_view(plain))


def test_moved_memory(torch, backend):
    for move in MOVES.values():
        pool = torch.zeros(4, 2, device=backend.device)
        cache = kv.KVCache(pool[1:], "block dim")
        assert not is_refused(kv.read_tokens, cache, [0])
        move(pool)
        assert is_refused(kv.read_tokens, cache, [0])


@pytest.mark.parametrize("count", [0, 3])
def test_a_result_is_what_torch_empty_gives(torch, backend, count):
    cache = kv.KVCache(torch.ones(2, 4, 3, 5, device=backend.device), "layer block head dim")
    key, _ = kv.read_tokens(cache, range(count), dtype="bfloat16")
    like = torch.empty(2, count, 3, 5, dtype=torch.bfloat16, device=backend.device)
    for quality in (type, torch.Tensor.size, torch.Tensor.stride, lambda x: (x.dtype, x.device)):
        assert quality(key) == quality(like)
    assert key.all()


def test_a_routings_fields_are_pickled_without_their_neighbours(torch, backend):
    ids = torch.tensor([[1, 0], [1, -1]], device=backend.device)
    for sizes in ({}, {"hidden_size": 8, "intermediate_size": 4}):
        routing, want = kv.moe.prepare(ids, 2, **sizes), kv.moe.prepare(ids.cpu().numpy(), 2, **sizes)
        assert list(vars(routing)) == list(vars(kv.moe.Routing(**vars(want))))
        for name, field in vars(pickle.loads(pickle.dumps(routing))).items():
            assert (field is None) == (getattr(want, name) is None)
            if field is not None:
                assert np.array_equal(field.cpu(), getattr(want, name))
                assert field.untyped_storage().nbytes() == field.nbytes


@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_a_routings_fields_lie_apart_in_one_allocation(torch, backend, tokens):
    ids = torch.zeros(tokens, 2, dtype=torch.int32, device=backend.device)
    routing = kv.moe.prepare(ids, 64, hidden_size=8, intermediate_size=4)
    fields = list(vars(routing).values())
    assert len({field.untyped_storage().data_ptr() for field in fields}) == 1
    assert copy.copy(routing).row_experts is routing.row_experts
    for number, field in enumerate(fields):
        assert type(field) is torch.Tensor and field.stride() == torch.empty(field.shape).stride()
        assert field.data_ptr() % 64 == 0 and field._base is None
        field.fill_(number)
    assert all((field == number).all() for number, field in enumerate(fields))


def test_a_result_that_does_not_fit(torch, backend):
    wide = torch.ones(1, 1, device=backend.device).expand(1, 2**40)
    with pytest.raises(MemoryError, match="shuffle_rows"):
        kv.moe.shuffle_rows(wide, [0] * 64)
