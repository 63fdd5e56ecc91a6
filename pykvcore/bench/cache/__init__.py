"""Cache moves: 32 layers, 8 KV heads, dim 128, block size 16, bf16, 1024 blocks, unless stated."""

from functools import partial

from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.targets import at_most_us, share_of_limit, speedup
from pykvcore.bench.cache import _blocks, _demo, _link, _writes


def _offload(name: str, work: str, blocks: int, heads: int, share: float) -> Row:
    run = partial(_link.transfer, down=True, blocks=blocks, heads=heads, max_sms=_link.OFFLOAD_SMS)
    return Row(name, f"{work}, on {_link.OFFLOAD_SMS} SMs", "wall", run, [share_of_limit(share)])


def _onload(name: str, work: str, blocks: int, heads: int, share: float) -> Row:
    run = partial(_link.transfer, down=False, blocks=blocks, heads=heads, max_sms=_link.ONLOAD_SMS)
    return Row(name, f"{work}, on {_link.ONLOAD_SMS} SMs", "wall", run, [share_of_limit(share)])


_partial_64, _partial_1 = (partial(_blocks.partial, blocks=blocks) for blocks in (64, 1))
_onload_small = partial(_link.transfer, down=False, blocks=8, heads=1, max_sms=None)

FAMILY = Family(
    "cache",
    rows=[
        Row("copy", "512 blocks, GPU to GPU", "gpu", _blocks.copy, [share_of_limit(0.95), speedup(1)]),
        Row("fork", "4 blocks, ids as Python lists", "wall", _blocks.fork, [speedup(2)]),
        Row(
            "relayout",
            "512 blocks, token-major to head-major",
            "gpu",
            _blocks.relayout,
            [share_of_limit(0.92)],
        ),
        Row("split-keys", "512 blocks, to split keys", "gpu", _blocks.split_keys, [share_of_limit(0.80)]),
        Row("partial", "37 of 64 tokens, 64 blocks", "gpu", _partial_64, [share_of_limit(0.88)]),
        Row("partial-1", "37 of 64 tokens, 1 block", "gpu", _partial_1, [at_most_us(10)]),
        Row("reshard", "512 blocks, TP 1 to 4", "gpu", _blocks.reshard, [share_of_limit(0.92)]),
        _offload("offload", "256 blocks to pinned memory", 256, 8, 0.96),
        _offload("offload-shard", "512 blocks of 1 head", 512, 1, 0.94),
        _onload("onload", "256 blocks from pinned memory", 256, 8, 0.97),
        _onload("onload-shard", "512 blocks of 1 head", 512, 1, 0.95),
        Row("onload-small", "8 blocks of 1 head", "wall", _onload_small, [speedup(1.7)]),
        Row("offload-fp8", "256 blocks, quantised on the way", "wall", _link.offload_fp8),
        Row("overlap", "a bf16 8192^3 product beside a running offload", "wall", _link.overlap),
        Row("write", "32768 tokens, one layer", "gpu", _writes.write, [share_of_limit(0.92), speedup(1)]),
        Row(
            "write-fp8", "32768 tokens, to e4m3", "gpu", _writes.write_fp8, [share_of_limit(0.85), speedup(1)]
        ),
        Row("write-call", "64 tokens, torch tensors, GPU slots", "host", _writes.write_call),
        Row("cpu-copy", "128 blocks, host to host", "wall", _blocks.cpu_copy, [share_of_limit(0.85)], "cpu"),
    ],
    demo=_demo.STEPS,
    sweep=[
        Row("copy", "512 blocks (8 on the CPU)", "gpu", _blocks.sweep_copy, device="any"),
        Row("offload-shard", "512 blocks of 1 head", "wall", _link.sweep_offload),
        Row("write", "32768 tokens (1024 on the CPU)", "gpu", _writes.sweep_write, device="any"),
    ],
)
