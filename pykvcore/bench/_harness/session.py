"""Running rows, and recording what becomes of each."""

from __future__ import annotations

import time

import pykvcore as kv
from pykvcore.bench._harness import registry
from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.records import Result
from pykvcore.bench._harness.testbed import Testbed
from pykvcore.bench._harness.trial import Trial, describe_error


class Session(Testbed):
    """A testbed that runs rows."""

    _sharing_family = ""  # whose data is being shared

    def run(self, name: str) -> Result:
        """Run the one row called ``name``."""
        entries = [entry for entry in registry.select([name]) if entry[0].name != name]
        if len(entries) != 1:
            raise ValueError(f"run: expected the name of one row, got {name!r}")
        return self.run_row(*entries[0])

    def run_row(self, family: Family, row: Row, *, scale: int | None = None) -> Result:
        """Run a row, at ``scale`` times its size in a sweep. What goes wrong is recorded, not raised."""
        if family.name != self._sharing_family:
            self.release()
            self._sharing_family = family.name
        result = Result(family.name, row.name, row.work, row.timing, scale=scale or 1)
        started = time.perf_counter()
        try:
            trial = Trial(self, result, row.device, sweeping=scale is not None, in_turn=row.in_turn)
            row.run(trial)
            trial.take_turns()
            if trial.on_gpu:
                trial.synchronize()
                kv.check_indices()
            if result.time_us is None or not result.checks:
                raise RuntimeError("the row did not both time and check its call")
            judged = [target(result) for target in row.targets]
            result.targets = [] if result.failed else judged + result.targets
        except Unavailable as reason:
            result.skipped = str(reason)
        except Exception as error:
            result.error = describe_error(error)
            self.show_traceback()
        result.elapsed_s = time.perf_counter() - started
        return result
