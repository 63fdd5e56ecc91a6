"""The rows that cross the link between the GPU and pinned memory."""

from __future__ import annotations

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import pykvcore as kv
from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.records import Verdict
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.cache import _block_peers, _conversions, _paged
from pykvcore.bench.cache._paged import BlockMove, usual

OFFLOAD_BLOCKS, OFFLOAD_SMS, ONLOAD_SMS = 256, 4, 8
FP8_GAIN, NVFP4_GAIN = 1.85, 3.2
METHODS = ("auto", "kernel", "dma")
PRODUCT_SIZE, PRODUCTS, OVERLAP_ROUNDS, OVERLAP_POINTS = 8192, 96, 5, 3
IDLE_STREAM = 0


def _copy(trial: Trial, move: BlockMove, *, host_ids: bool = False, **options: Any) -> Call:
    ids = [side if host_ids else trial.upload(side) for side in (move.src_ids, move.dst_ids)]
    return functools.partial(
        kv.copy_blocks, move.src.cache, move.dst.cache, *ids, stream=trial.stream, **options
    )


def transfer(trial: Trial, *, down: bool, blocks: int, heads: int, max_sms: int | None) -> None:
    host = usual(trial, "host", heads)
    src, dst = (usual(trial, "source", heads), host) if down else (host, usual(trial, "destination", heads))
    move = BlockMove(trial, src, [dst], blocks)
    trial.time(
        _copy(trial, move, max_sms=max_sms), nbytes=move.read_bytes, limit="link-down" if down else "link-up"
    )
    trial.check("sampled blocks", move.arrived())
    variants = {
        "default options": _copy(trial, move),
        "default options and host ids": _copy(trial, move, host_ids=True),
        'method="dma"': _copy(trial, move, host_ids=True, method="dma"),
    }
    for name, call in variants.items():
        trial.variant(name, call, check=move.arrived, reset=move.reset)
    _block_peers.sglang(trial, move, _block_peers.LINK_GRIDS)
    _block_peers.vllm_batched_dma(trial, move)


def offload_fp8(trial: Trial) -> None:
    src = usual(trial, "source")
    host = trial.session.shared("fp8 host", lambda: _paged.pinned_like(trial, src, _paged.FP8))
    move = BlockMove(trial, src, [host], OFFLOAD_BLOCKS)
    time_us = trial.time(_copy(trial, move), nbytes=move.read_bytes // 2, limit="link-down")
    trial.check("sampled blocks", move.arrived())
    trial.variant(f"max_sms={OFFLOAD_SMS}", _copy(trial, move, max_sms=OFFLOAD_SMS))
    _compare_with_offload(trial, time_us, FP8_GAIN)


def offload_nvfp4(trial: Trial) -> None:
    _compare_with_offload(trial, _conversions.offload_nvfp4(trial, OFFLOAD_BLOCKS), NVFP4_GAIN)


def _compare_with_offload(trial: Trial, time_us: float, wanted: float) -> None:
    plain = BlockMove(trial, usual(trial, "source"), [usual(trial, "host")], OFFLOAD_BLOCKS)
    gain = trial.measure(_copy(trial, plain, max_sms=OFFLOAD_SMS)) / time_us
    trial.result.targets.append(Verdict(f"{wanted}x offload", f"{gain:.3f}x", gain >= wanted))


def _beside_offloads(copies: Any, move: BlockMove, method: str, products: Call) -> tuple[float, float | None]:
    """The seconds that ``products`` takes while offloads run without a pause, and their GB/s meanwhile."""
    arguments = kv.copy_blocks, move.src.cache, move.dst.cache, move.src_ids, move.dst_ids
    submit = functools.partial(copies.submit, *arguments, method=method, stream=IDLE_STREAM)
    running, stop = threading.Event(), threading.Event()
    finished_at = []

    def feed() -> None:
        try:
            current = submit()
            while not stop.is_set():
                following = submit()
                running.set()
                current.wait()
                finished_at.append(time.perf_counter())
                current = following
            current.wait()
        finally:
            running.set()

    with ThreadPoolExecutor(1) as pool:
        feeder = pool.submit(feed)
        try:
            running.wait()
            products()  # a GPU that has just been idle runs above its sustained clock
            start = time.perf_counter()
            products()
            end = time.perf_counter()
        finally:
            stop.set()
        feeder.result()
    inside = [moment for moment in finished_at if start <= moment <= end]
    if len(inside) < 2:
        return end - start, None
    return end - start, (len(inside) - 1) * move.read_bytes / (inside[-1] - inside[0]) / 1e9


def overlap(trial: Trial) -> None:
    torch, gpu = trial.peers.torch(), trial.session.need_gpu()
    a, b, c = (trial.peers.tensor(trial.random((PRODUCT_SIZE,) * 2, _paged.DTYPE)) for _ in range(3))
    move = BlockMove(trial, usual(trial, "source"), [usual(trial, "host")], OFFLOAD_BLOCKS)

    def products() -> float:
        start = time.perf_counter()
        for _ in range(PRODUCTS):
            torch.mm(a, b, out=c)
        gpu.synchronize()
        return time.perf_counter() - start

    products()
    alone = []
    beside: dict[str, list[tuple[float, float | None]]] = {method: [] for method in METHODS}
    with kv.CopyStream() as copies:
        # The methods take turns, in rotating order, because the clock drifts as the GPU heats.
        for turn in range(max(1, round(OVERLAP_ROUNDS * trial.session.timers.effort))):
            products()
            alone.append(products())
            for place in range(len(METHODS)):
                method = METHODS[(turn + place) % len(METHODS)]
                move.reset()
                beside[method].append(_beside_offloads(copies, move, method, products))
                trial.check(f"sampled blocks, {method}", move.arrived())

    seconds = {method: median(taken for taken, _ in samples) for method, samples in beside.items()}
    slowdown = {method: 100 * (taken / median(alone) - 1) for method, taken in seconds.items()}
    trial.result.time_us, trial.result.flops = 1e6 * seconds["auto"] / PRODUCTS, 2 * PRODUCT_SIZE**3
    trial.note("a product alone, us", round(1e6 * median(alone) / PRODUCTS, 1))
    for method, samples in beside.items():
        rates = [rate for _, rate in samples if rate]
        offload_gbps = round(median(rates), 1) if rates else None
        trial.note(method, {"slowdown_percent": round(slowdown[method], 1), "offload_gbps": offload_gbps})
    behind = slowdown["auto"] - min(slowdown.values())
    goal = f"auto within {OVERLAP_POINTS} points of the best"
    trial.result.targets.append(Verdict(goal, f"{behind:.1f} points", behind <= OVERLAP_POINTS))


def sweep_offload(trial: Trial) -> None:
    blocks = 512 * trial.scale
    src = _paged.layered(trial, blocks, heads=1, fill=True)
    move = BlockMove(trial, src, [_paged.pinned_like(trial, src)], blocks)
    trial.time(_copy(trial, move, max_sms=OFFLOAD_SMS), nbytes=move.read_bytes)
    trial.check("sampled blocks", move.arrived())
