"""Cache moves: 32 layers, 8 KV heads, dim 128, block size 16, bf16, 1024 blocks, unless stated."""

from functools import partial

from pykvcore.bench._harness.family import Family, Row, Survey
from pykvcore.bench._harness.targets import at_most_us, level_with, share_of_limit, speedup
from pykvcore.bench.cache import _blocks, _calls, _conversions, _demo, _link, _records, _writes
from pykvcore.bench.cache._conversions import Copy
from pykvcore.bench.cache._formats import Format, Sizes, nvfp4
from pykvcore.bench.cache._paged import BLOCK_SIZE, FP8


def _offload(name: str, work: str, blocks: int, heads: int) -> Row:
    run = partial(_link.transfer, down=True, blocks=blocks, heads=heads, max_sms=_link.OFFLOAD_SMS)
    return Row(name, f"{work}, on {_link.OFFLOAD_SMS} SMs", "wall", run, [level_with("SGLang")])


def _onload(name: str, work: str, blocks: int, heads: int) -> Row:
    run = partial(_link.transfer, down=False, blocks=blocks, heads=heads, max_sms=_link.ONLOAD_SMS)
    return Row(name, f"{work}, on {_link.ONLOAD_SMS} SMs", "wall", run, [level_with("SGLang")])


def _copy(name: str, work: str, copy: Copy, share: float) -> Row:
    return Row(name, work, "gpu", partial(_conversions.run, copy), [share_of_limit(share)], in_turn=True)


def _quantise(name: str, dtype: str, sizes: Sizes, blocks: int, share: float) -> Row:
    work = f"{blocks} blocks, {sizes.heads} heads of {sizes.dim}, to {dtype} with token scales"
    return _copy(
        name, work, Copy(Format(), Format("Dynamo", dtype, "token"), sizes, blocks * BLOCK_SIZE), share
    )


def _inline(name: str, work: str, src: Format, share: float) -> Row:
    return _copy(name, work, Copy(src, _CELLS, Sizes(), 512 * BLOCK_SIZE), share)


def _scattered(name: str, record_bytes: int, tokens: int, share: float) -> Row:
    form = Format("records", "uint8", block_size=64)
    copy = Copy(form, form, Sizes(heads=1, dim=record_bytes), tokens, "scattered tokens")
    return _copy(name, f"{tokens} scattered tokens of {record_bytes} bytes a layer", copy, share)


def _write_mla(name: str, work: str, factor: float, *, quantised: bool) -> Row:
    run = partial(_records.write, quantised=quantised)
    return Row(name, f"32768 latents and rotary parts, {work}", "gpu", run, [speedup(factor)], in_turn=True)


def _write_call(name: str, work: str, heads: int, scales: str | None) -> Row:
    return Row(name, f"64 tokens {work}", "host", partial(_calls.write_call, heads=heads, scales=scales))


_CELLS = Format("vLLM", "int8", "inline")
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
        _quantise("quantise", FP8, Sizes(), 512, 0.90),
        _quantise("quantise-int8", "int8", Sizes(), 512, 0.90),
        _quantise("quantise-narrow", FP8, Sizes(heads=2, dim=64), 4096, 0.85),
        _quantise("quantise-80", FP8, Sizes(heads=4, dim=80), 2048, 0.85),
        _copy("quantise-4", "512 blocks to NVFP4", Copy(Format(), nvfp4(), Sizes(), 512 * BLOCK_SIZE), 0.75),
        _copy(
            "dequantise-4", "512 blocks from NVFP4", Copy(nvfp4(), Format(), Sizes(), 512 * BLOCK_SIZE), 0.75
        ),
        _inline("inline-copy", "512 blocks of cells that hold 128 int8 and their scale", _CELLS, 0.90),
        _inline("inline-quantise", "512 blocks, bfloat16 to such cells", Format("vLLM"), 0.70),
        _scattered("records", 656, 32768, 0.80),
        _scattered("records-132", 132, 131072, 0.60),
        _offload("offload", "256 blocks to pinned memory", 256, 8),
        _offload("offload-shard", "512 blocks of 1 head", 512, 1),
        _onload("onload", "256 blocks from pinned memory", 256, 8),
        _onload("onload-shard", "512 blocks of 1 head", 512, 1),
        Row("onload-small", "8 blocks of 1 head", "wall", _onload_small, [speedup(1.7)]),
        Row("onload-layers", "256 blocks, submitted with layerwise=True", "wall", _calls.onload_layers),
        Row("submit-layers", "that submission alone", "host", _calls.submit_layers, [at_most_us(100)]),
        Row("offload-fp8", "256 blocks, quantised on the way", "wall", _link.offload_fp8),
        Row("offload-4", "256 blocks, to NVFP4 on the way", "wall", _link.offload_nvfp4),
        Row("overlap", "a bf16 8192^3 product beside a running offload", "wall", _link.overlap),
        Row("write", "32768 tokens, one layer", "gpu", _writes.write, [share_of_limit(0.92), speedup(1)]),
        Row(
            "write-fp8", "32768 tokens, to e4m3", "gpu", _writes.write_fp8, [share_of_limit(0.85), speedup(1)]
        ),
        _write_mla("write-mla", "as bfloat16", 4, quantised=False),
        _write_mla("write-mla-656", "as 656-byte records", 1.4, quantised=True),
        Row("read-mla", "32768 such records to bfloat16", "gpu", _records.read, [speedup(1)], in_turn=True),
        Row("write-call", "64 tokens, torch tensors, GPU slots", "host", _writes.write_call),
        _write_call("write-call-token", "to e4m3 with token scales", 8, "token"),
        _write_call("write-call-head", "to e4m3 with head scales", 8, "head"),
        _write_call("write-call-shard", "of 1 head", 1, None),
        Row("cpu-copy", "128 blocks, host to host", "wall", _blocks.cpu_copy, [share_of_limit(0.85)], "cpu"),
        Row(
            "cpu-convert", "32 blocks of split keys, to e4m3", "wall", _conversions.cpu_convert, device="cpu"
        ),
    ],
    demo=_demo.STEPS,
    sweep=[
        Row("copy", "512 blocks (8 on the CPU)", "gpu", _blocks.sweep_copy, device="any"),
        Row("offload-shard", "512 blocks of 1 head", "wall", _link.sweep_offload),
        Row("write", "32768 tokens (1024 on the CPU)", "gpu", _writes.sweep_write, device="any"),
    ],
    survey=Survey(_conversions.draw, "share", worst=0.80, mean=0.90),
)
