"""Rank 1 speaks the wire format of version 0.1.0 by hand, to the library on rank 0."""

import json
import struct

import numpy as np
import torch
import torch.distributed as dist

import pykvcore as kv
from conformance.distributed.ranks import FP8, case
from conformance.harness import caches
from conformance.oracle import copies

TAG, FRAME_BYTES, HEAD = 0x6B76, 2048, struct.Struct("<8sQ")
IDS = [3, -1, 0]
FORMS = {
    "plain": {},
    "one scale": {"dtype": FP8, "scales": 0.5},
    "static scales": {"dtype": "int8", "scales": "static"},
    "token scales": {"dtype": FP8, "scales": "token"},
    "token scales and padding": {"dtype": "int8", "scales": "token", "layout": "pair", "value_dim": 5},
    "token scales without values": {"dtype": FP8, "scales": "token", "layout": "mla"},
}


def send(data):
    dist.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), 0, tag=TAG)


def receive(size_bytes):
    message = torch.zeros(size_bytes, dtype=torch.uint8)
    dist.recv(message, 0, tag=TAG)
    return message.numpy().tobytes()


def agree_on(result):
    """The lowest rank gathers a note from each, and sends all back."""
    text = json.dumps({"result": result}).encode()
    send((HEAD.pack(b"pykv0001", len(text)) + text).ljust(FRAME_BYTES))
    frame = receive(FRAME_BYTES)
    protocol, length = HEAD.unpack_from(frame)
    assert protocol == b"pykv0001"
    return json.loads(frame[HEAD.size : HEAD.size + length])["0"]["result"]


def shard_of(model, scales):
    return {
        "num_layers": len(model.parts[0]),
        "block_size": model.block_size,
        "num_heads": model.num_heads,
        "widths": [part.shape[-1] for part in model.parts],
        "dtype": model.dtype,
        "scales": model.scales.tolist() if scales == "static" else scales,
        "on_gpu": False,
        "num_ids": len(IDS),
        "skipped": [1],
    }


def records(model):
    """For each token its keys, values and scales, each `[layer, head, ...]` and padded to 16 bytes."""
    sections = model.parts + ([np.concatenate(model.token_scales, -1)] if model.token_scales else [])
    pieces = (
        section[:, block, token].tobytes()
        for block in IDS
        if block != -1
        for token in range(model.block_size)
        for section in sections
    )
    return b"".join(piece + bytes(-len(piece) % 16) for piece in pieces)


def transfer(device, form, sender):
    rank, rng = dist.get_rank(), np.random.default_rng(0)
    sides = {"senders": [sender], "receivers": [1 - sender]}
    own = caches.cache_pair(rng, device if rank == 0 else "cpu", **form)
    other = caches.cache_pair(rng, "cpu", **form).model
    other.scales = own.model.scales
    if rank == 0:
        if sender == 1:
            copies.copy_blocks(other, own.model, IDS, IDS)
        (kv.distributed.send_blocks if sender == 0 else kv.distributed.recv_blocks)(own.cache, IDS, **sides)
        own.check()
        return
    shard = shard_of(other, form.get("scales"))
    note = sides | {"num_heads": None, "shard": shard}
    got = agree_on(note)
    if isinstance(shard["scales"], float):
        # One scale may come as a number, or spread over [layer, kv, head].
        assert np.all(np.equal(got["shard"]["scales"], shard["scales"]))
        got["shard"]["scales"] = shard["scales"]
    assert got == note | {"shard": shard | {"on_gpu": device == "cuda"}}
    assert agree_on(None) is None
    if sender == 1:
        send(records(other))
    else:
        assert receive(len(records(own.model))) == records(own.model)


def transfers(device):
    if dist.get_rank() < 2:
        for name, form in FORMS.items():
            for sender in 0, 1:
                with case(f"the released format, {name}, from rank {sender}"):
                    transfer(device, form, sender)
