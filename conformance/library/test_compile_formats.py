"""`kv.torch` with scales for groups, four bits, joined caches, records and a tuple as key."""

import pytest

import pykvcore as kv
from conformance.library.test_frameworks import torch_on
from conformance.oracle.records import TOKEN_BYTES
from pykvcore._cache.description import Description

LAYOUT = "layer block token dim"


def make_cache(torch, kind, device):
    """A cache of two layers, and its tensors."""
    tensors = []

    def layers(width, dtype=torch.uint8):
        tensors.extend(torch.zeros(3, 4, width, dtype=dtype, device=device) for _ in range(2))
        return tensors[-2:]

    if kind in TOKEN_BYTES:
        return kv.torch.mla_cache(layers(TOKEN_BYTES[kind]), kind, block_size=4), tensors
    scales = kv.torch.KVCache(layers(4), LAYOUT, dtype="float8_e4m3fn", scales=[[[0.5]], [[0.3]]])
    cache = kv.torch.KVCache(layers(32), LAYOUT, dtype="e2m1", scales=scales, min_scale=0.4)
    if kind == "joined":
        cache = kv.torch.KVCache.join([cache, kv.torch.KVCache(layers(16, torch.float16), LAYOUT)])
    return cache, tensors


@pytest.mark.parametrize("kind", ["nvfp4", "joined", *TOKEN_BYTES])
def test_a_compiled_write_of_a_tuple_equals_the_plain_one(backend, kind):
    torch = torch_on(backend)
    torch.compiler.reset()
    (cache, tensors), (plain, wanted), (_, copies) = (
        make_cache(torch, kind, backend.device) for _ in range(3)
    )
    key, slots = (
        torch.randn(2, 1, cache.head_dim, device=backend.device),
        torch.tensor([9, 2], device=backend.device),
    )
    kv.write_tokens(plain, key, None, slots, layer=1)

    def write(key):
        kv.torch.write_tokens(cache, (key[..., :48], key[..., 48:]), None, slots, layer=1)

    torch.compile(write, fullgraph=True, backend="aot_eager")(key)
    assert all(map(torch.equal, tensors, wanted)) and tensors[-1].any()

    # A compiler may pass other tensors, over which the description builds the cache again.
    operand = cache._layers[1]
    by_address = {tensor.data_ptr(): copy for tensor, copy in zip(tensors, copies, strict=True)}
    rebuilt = Description.from_json(operand.description).build(
        by_address[one.data_ptr()] for one in operand.tensors
    )
    kv.write_tokens(rebuilt, key, None, slots)
    assert all(map(torch.equal, copies, wanted))


def test_records_notice_that_their_pages_have_moved(backend):
    torch = torch_on(backend)
    cache, tensors = make_cache(torch, "deepseek-v4", backend.device)
    tensors[1].untyped_storage().resize_(0)
    assert isinstance(kv.read_tokens(cache, [0], layer=0)[0], torch.Tensor)
    with pytest.raises(ValueError, match="cache"):
        kv.read_tokens(cache, [0], layer=1)


def test_only_its_own_caches_are_joined(backend):
    torch = torch_on(backend)
    with pytest.raises(TypeError, match=r"must each be a kv\.torch\.KVCache"):
        kv.torch.KVCache.join([kv.KVCache(torch.zeros(2, 2), "block dim")])
