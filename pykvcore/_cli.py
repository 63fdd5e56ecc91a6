"""The ``pykvcore`` command."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import pykvcore as kv
from pykvcore.bench._hardware import system
from pykvcore.bench._harness import registry, survey
from pykvcore.bench._harness.session import Session
from pykvcore.bench._output import chart, tables
from pykvcore.bench._output.report import Report

SWEEP_SCALES = (1, 2, 5, 10)
DEMO_EFFORT = 0.5
MAX_DRAWS = 100_000
SAVE_EVERY_S = 1.0


class UsageError(Exception):
    """Something wrong with the arguments, found before any work is done."""


def _effort(text: str) -> float:
    value = float(text)
    if not (math.isfinite(value) and 0 < value <= 100):
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 100, got {text}")
    return value


def _draws(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_DRAWS):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {MAX_DRAWS}, got {text}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 0, got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pykvcore", description="Try, measure and inspect pykvcore.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run and check the main operations on a Llama-sized cache")
    bench = commands.add_parser("bench", help="measure rows beside their limits, peers and targets")
    commands.add_parser("info", help="show the version, the GPUs and the array libraries")

    add = bench.add_argument
    add("names", nargs="*", metavar="NAME", help="rows, families or patterns such as 'onload*'")
    add("--list", action="store_true", help="list the rows and run nothing")
    add("--peers", type=Path, metavar="DIR", help="the folder of the peers' libraries")
    add("--compile-peers", action="store_true", help="also run the torch.compile peers, which compile slowly")
    add_kind = bench.add_mutually_exclusive_group().add_argument
    add_kind("--sweep", action="store_true", help="time and extra memory at 1 to 10 times the usual sizes")
    add_kind("--survey", type=_draws, metavar="N", help="measure N random workloads of each family")
    add("--seed", type=_seed, metavar="S", help="the survey's seed (default: 0)")
    add("--effort", type=_effort, default=1.0, metavar="X", help="take X times as many samples")
    add("--json", type=Path, metavar="FILE", help="save everything measured")
    add("--chart", type=Path, metavar="FILE", help="draw an SVG chart")
    add("--load", type=Path, metavar="FILE", help="show or draw a saved JSON file, and run nothing")
    add("--strict", action="store_true", help="exit with 1 if a target is missed")
    for command in demo, bench:
        command.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one")
        command.add_argument("--verbose", action="store_true", help="print the traceback of each failure")
    return parser


def _device(asked: str | None) -> str | None:
    if asked == "cuda" and not kv.cuda_available():
        raise UsageError("--device cuda: no CUDA GPU was found")
    return asked


def _demo(options: argparse.Namespace) -> int:
    device = _device(options.device)
    session = Session(device=device, rivals=False, effort=DEMO_EFFORT, verbose=options.verbose)
    print(system.headline(system.describe(session.gpu)), end="\n\n", flush=True)
    results = []
    for family, row in registry.select(kind="demo"):
        if row.device != "cuda" or session.gpu:
            results.append(session.run_row(family, row))
            print(tables.demo_line(results[-1]), flush=True)
    failed = sum(result.failed for result in results)
    passed = sum(not (result.failed or result.skipped) for result in results)
    print(f"\n{passed} of {len(results)} steps ran and gave the right result.")
    return int(failed > 0)


def _select(options: argparse.Namespace) -> list[registry.Entry]:
    try:
        if options.survey:
            on_gpu = options.device == "cuda" or (options.device is None and kv.cuda_available())
            return survey.draw(options.names, options.survey, options.seed or 0, on_gpu=on_gpu)
        names = options.names or (["*"] if options.list else [])
        return registry.select(names, "sweep" if options.sweep else "rows")
    except ValueError as error:
        raise UsageError(str(error)) from None


def _measure(options: argparse.Namespace) -> Report:
    entries = _select(options)
    if options.peers and not options.peers.is_dir():
        raise UsageError(f"--peers: expected a folder, got {options.peers}")
    session = Session(
        device=_device(options.device),
        peers=options.peers,
        compile_peers=options.compile_peers,
        effort=options.effort,
        verbose=options.verbose,
    )
    kind = "survey" if options.survey else "sweep" if options.sweep else "rows"
    seed = (options.seed or 0) if options.survey else None
    report = Report(kind, system.describe(session.gpu), session.limits, seed=seed)
    saved_at = -math.inf
    runs = [(entry, scale) for entry in entries for scale in (SWEEP_SCALES if options.sweep else (None,))]
    for number, (entry, scale) in enumerate(runs, 1):
        result = session.run_row(*entry, scale=scale)
        report.results.append(result)
        print(f"[{number}/{len(runs)}] {tables.progress_line(result)}", file=sys.stderr, flush=True)
        if options.json and time.monotonic() - saved_at > SAVE_EVERY_S:
            report.save(options.json)  # a run that is cut short keeps its finished rows
            saved_at = time.monotonic()
    report.summarise(registry.families())
    return report


def _load(path: Path) -> Report:
    try:
        return Report.load(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"--load: expected a file saved by --json, got {path} ({error})") from None


def _bench(options: argparse.Namespace) -> int:
    if options.seed is not None and not options.survey:
        raise UsageError("--seed needs --survey")
    if options.list:
        rows = [(family.name, row.name, row.timing, row.work) for family, row in _select(options)]
        print(tables.grid(("Family", "Row", "Timing", "Work"), rows))
        return 0
    for flag, path in ("--json", options.json), ("--chart", options.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"{flag}: expected a file in an existing folder, got {path}")
    if options.load and options.names:
        raise UsageError("--load shows the whole file, and takes no row names")
    report = _load(options.load) if options.load else _measure(options)
    print(tables.render(report))
    if options.json:
        report.save(options.json)
    if options.chart:
        options.chart.write_text(chart.draw(report), encoding="utf-8")
    missed = any(verdict.met is False for verdict in report.verdicts())
    return int(any(result.failed for result in report.results) or (options.strict and missed))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 1 if a result was wrong or a row failed, and 2 for bad arguments."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        if options.command == "info":
            print(system.info())
            return 0
        return _demo(options) if options.command == "demo" else _bench(options)
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
