"""The usual kinds of target. Any function from a Result to a Verdict is one too."""

from pykvcore.bench._harness.records import Result, Target, Verdict


def share_of_limit(fraction: float) -> Target:
    """Reach ``fraction`` of the limit that the row gave to ``trial.time``."""

    def judge(result: Result) -> Verdict:
        goal = f"{fraction:.0%} of {result.limit}"
        if result.share is None:
            return Verdict(goal, "no limit", None)
        return Verdict(goal, f"{result.share:.1%}", result.share >= fraction)

    return judge


def speedup(factor: float) -> Target:
    """Be ``factor`` times as fast as the best peer. It stays open while any peer is absent."""

    def judge(result: Result) -> Verdict:
        goal = f"{factor:g}x the peer"
        if result.speedup is None:
            return Verdict(goal, "no peer ran", None)
        absent = result.absent_peers
        if absent and result.speedup >= factor:
            return Verdict(goal, f"{result.speedup:.3f}x, without {', '.join(absent)}", None)
        return Verdict(goal, f"{result.speedup:.3f}x", result.speedup >= factor)

    return judge


def level_with(name: str, tolerance: float = 0.02) -> Target:
    """Be no more than ``tolerance`` slower than one peer."""

    def judge(result: Result) -> Verdict:
        goal = f"level with {name}, within {tolerance:.0%}"
        peer = next((peer for peer in result.peers if peer.name == name and peer.correct is not False), None)
        if not (peer and peer.time_us and result.time_us):
            return Verdict(goal, f"{name} did not run", None)
        ratio = peer.time_us / result.time_us
        return Verdict(goal, f"{ratio:.3f}x", ratio >= 1 - tolerance)

    return judge


def at_most_us(time_us: float) -> Target:
    """Take no longer than ``time_us``."""

    def judge(result: Result) -> Verdict:
        goal = f"{time_us:g} us"
        if result.time_us is None:
            return Verdict(goal, "no time", None)
        return Verdict(goal, f"{result.time_us:.2f} us", result.time_us <= time_us)

    return judge
