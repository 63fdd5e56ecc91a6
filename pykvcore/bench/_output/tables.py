"""A report as text. The tables are Markdown, so that they can be pasted into a page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pykvcore.bench._hardware import system
from pykvcore.bench._hardware.limits import UNITS
from pykvcore.bench._harness.records import Result, Rival, Verdict
from pykvcore.bench._output.report import Report

WORST_DRAWS = 5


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


def _outcome(verdicts: Sequence[Verdict]) -> str:
    """One word for a row's targets."""
    outcomes = {verdict.met for verdict in verdicts}
    return "MISSED" if False in outcomes else "open" if None in outcomes else "met" if outcomes else "-"


def _row(result: Result) -> list[str]:
    if not result.measured:
        return [result.name, *"----", _trouble(result).partition(":")[0]]
    peer = result.best_peer
    return [
        result.name,
        figure(result.time_us),
        f"{result.share:.0%} {result.limit}" if result.share else "-",
        f"{peer.name.split()[0]} {figure(peer.time_us)}" if peer else "-",
        f"{result.speedup:.2f}x" if result.speedup else "-",
        _outcome(result.targets),
    ]


def _details(results: Sequence[Result]) -> list[str]:
    lines = []
    absent: dict[str, list[str]] = {}
    for result in results:
        if result.skipped:
            absent.setdefault(f"Skipped ({result.skipped})", []).append(result.name)
        facts = [_trouble(result)] if result.failed else list(map(_verdict, result.targets))
        if result.measured and result.gbps:
            facts.append(f"{figure(result.gbps)} GB/s")
        for peer in result.peers:
            if peer.time_us is None:
                absent.setdefault(_rival(peer), []).append(result.name)
            else:
                facts.append(_rival(peer))
        facts += [f"ours with {_rival(variant)}" for variant in result.variants]
        facts += [f"{name}: {value}" for name, value in result.notes.items()]
        if facts:
            lines.append(f"- {result.name} ({result.timing}): {'; '.join(facts)}")
    return lines + [f"- {reason}: {', '.join(names)}" for reason, names in absent.items()]


def _limits(report: Report) -> str:
    limits = [f"{name} {figure(value)} {UNITS[name]}" for name, value in report.limits.items()]
    return f"Limits: {', '.join(limits)}" if limits else ""


def _totals(report: Report) -> str:
    outcomes = [verdict.met for verdict in report.verdicts()]
    counts = f"{outcomes.count(True)} met, {outcomes.count(False)} missed, {outcomes.count(None)} open"
    return f"Targets: {counts}. Rows failed: {sum(result.failed for result in report.results)}."


def _rows(report: Report) -> list[str]:
    header = "Row", "us", "Of the limit", "Best peer, us", "Speedup", "Targets"
    parts = [_limits(report)]
    for family, results in report.by_family().items():
        shown = [_row(result) for result in results if not result.skipped]
        summary = [f"- {_verdict(verdict)}" for verdict in report.summaries.get(family, ())]
        parts += [
            f"## {family}",
            grid(header, shown) if shown else "",
            "\n".join(summary + _details(results)),
        ]
    return [*parts, _totals(report)]


def _draw(result: Result, outcome: str) -> str:
    """A survey's draw, with its plan."""
    facts = [f"{figure(result.time_us)} us"] if result.measured else []
    facts += [_rival(peer)] if (peer := result.best_peer) else []
    plan = [f"    {line}" for line in result.plan.splitlines()[1:]]
    return "\n".join([f"- {outcome}: {'; '.join([result.work, *facts])} [{result.name}]", *plan])


def _survey(report: Report) -> list[str]:
    rows, parts = [], []
    for family, results in report.by_family().items():
        spread, verdicts = report.spreads.get(family), report.summaries.get(family, [])
        lines = [f"- {_verdict(verdict)}" for verdict in verdicts]
        lines += [_draw(result, _trouble(result)) for result in results if not result.measured]
        figures = ["0", "-", "-", "-"]
        if spread:
            values = spread.mean, spread.worst, max(spread.scores.values())
            figures = [str(len(spread.scores)), *map(spread.show, values)]
            by_name = {result.name: result for result in results}
            worst = list(spread.scores.items())[:WORST_DRAWS]
            lines += [_draw(by_name[name], spread.show(score)) for name, score in worst]
        unused = Counter(
            _rival(peer) if peer.time_us is None else f"{peer.name} gave a WRONG result"
            for result in results
            for peer in result.peers
            if peer.time_us is None or peer.correct is False
        )
        lines += [f"- {reason} in {count} of the draws" for reason, count in unused.items()]
        rows.append([family, *figures, _outcome(verdicts)])
        parts += [f"## {family}", "\n".join(lines)]
    table = grid(("Survey", "Draws", "Mean", "Worst", "Best", "Targets"), rows)
    return [_limits(report), f"Seed: {report.seed}", table, *parts, _totals(report)]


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
    parts = {"rows": _rows, "sweep": _sweep, "survey": _survey}[report.kind](report)
    return "\n\n".join(filter(None, [system.headline(report.machine), *parts]))
