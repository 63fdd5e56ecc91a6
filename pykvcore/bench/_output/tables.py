"""A report as text. The tables are Markdown, so that they can be pasted into a page."""

from __future__ import annotations

from collections.abc import Sequence

from pykvcore.bench._hardware import system
from pykvcore.bench._hardware.limits import UNITS
from pykvcore.bench._harness.records import Result, Rival, Verdict
from pykvcore.bench._output.report import Report


def figure(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _trouble(result: Result) -> str:
    """Why a row has no figure to trust, or nothing."""
    if result.error:
        return f"FAILED: {result.error}"
    if result.failed:
        return "WRONG: " + ", ".join(what for what, passed in result.checks.items() if not passed)
    return f"skipped: {result.skipped}" if result.skipped else ""


def _verdict(verdict: Verdict) -> str:
    word = "open" if verdict.met is None else "met" if verdict.met else "MISSED"
    return f"{word}: {verdict.goal} ({verdict.measured})"


def _rival(rival: Rival) -> str:
    if rival.time_us is None:
        return f"{rival.name} did not run ({rival.absent})"
    remarks = [
        remark for remark in (rival.setting, "WRONG result" if rival.correct is False else "") if remark
    ]
    return f"{rival.name} {figure(rival.time_us)} us" + (f" ({'; '.join(remarks)})" if remarks else "")


def progress_line(result: Result) -> str:
    name = result.name + (f" x{result.scale}" if result.scale > 1 else "")
    return f"{name}: {_trouble(result) or figure(result.time_us) + ' us'} [{result.elapsed_s:.1f} s]"


def demo_line(result: Result) -> str:
    rate = f"{figure(result.gbps)} GB/s" if result.gbps else ""
    outcome = _trouble(result) or f"{figure(result.time_us):>7} us {rate:>11}  ok"
    return f"{result.name:<20} {result.work:<48} {outcome}"


def _row(result: Result) -> list[str]:
    if not result.measured:
        return [result.name, result.timing, *"-----", _trouble(result).partition(":")[0]]
    peer = result.best_peer
    return [
        result.name,
        result.timing,
        figure(result.time_us),
        figure(result.gbps),
        f"{result.share:.1%} of {result.limit}" if result.share else "-",
        f"{peer.name} {figure(peer.time_us)}" if peer else "-",
        f"{result.speedup:.2f}x" if result.speedup else "-",
        "; ".join(map(_verdict, result.targets)) or "-",
    ]


def _details(results: Sequence[Result]) -> list[str]:
    lines = []
    absent: dict[str, list[str]] = {}
    for result in results:
        if result.skipped:
            absent.setdefault(f"Skipped ({result.skipped})", []).append(result.name)
        facts = [_trouble(result)] if result.failed else []
        for peer in result.peers:
            if peer.time_us is None:
                absent.setdefault(_rival(peer), []).append(result.name)
            else:
                facts.append(_rival(peer))
        facts += [f"ours with {_rival(variant)}" for variant in result.variants]
        facts += [f"{name}: {value}" for name, value in result.notes.items()]
        if facts:
            lines.append(f"- {result.name}: {'; '.join(facts)}")
    return lines + [f"- {reason}: {', '.join(names)}" for reason, names in absent.items()]


def _rows(report: Report) -> list[str]:
    header = "Row", "Timing", "us", "GB/s", "Of the limit", "Best peer, us", "Speedup", "Targets"
    limits = [f"{name} {figure(value)} {UNITS[name]}" for name, value in report.limits.items()]
    parts = [f"Limits: {', '.join(limits)}"] if limits else []
    for family, results in report.by_family().items():
        shown = [_row(result) for result in results if not result.skipped]
        summary = [f"- {_verdict(verdict)}" for verdict in report.summaries.get(family, ())]
        parts += [
            f"## {family}",
            grid(header, shown) if shown else "",
            "\n".join(summary + _details(results)),
        ]
    outcomes = [verdict.met for verdict in report.verdicts()]
    counts = f"{outcomes.count(True)} met, {outcomes.count(False)} missed, {outcomes.count(None)} open"
    return [*parts, f"Targets: {counts}. Rows failed: {sum(result.failed for result in report.results)}."]


def _sweep(report: Report) -> list[str]:
    rows = []
    for result in report.results:
        growth, extra = report.growth(result), result.extra_bytes
        figures = [
            figure(result.time_us),
            f"{growth:.2f}x" if growth else "-",
            "not measured" if extra is None else figure(extra / 2**20),
        ]
        outcome = figures if result.measured else [_trouble(result), "-", "-"]
        rows.append([result.family, result.name, f"{result.scale}x", *outcome])
    return [grid(("Family", "Row", "Work", "us", "Time", "Extra memory, MiB"), rows)]


def render(report: Report) -> str:
    parts = _sweep(report) if report.kind == "sweep" else _rows(report)
    return "\n\n".join(filter(None, [system.headline(report.machine), *parts]))
