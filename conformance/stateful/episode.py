"""One run of the engine from a seed. The seed fixes each thread's steps, but not how threads interleave."""

import collections
import threading

import numpy as np

from conformance.harness import memory
from conformance.stateful.engine import Engine
from conformance.stateful.runtimes import RUNTIMES
from conformance.stateful.worker import Worker

STEPS = 60  # for each thread
HANG_S = 120


class Log(list):
    """A thread's steps, each noted before it is taken."""

    __call__ = list.append


def _work(engine, thread, seed, runtime_type, log, failures):
    runtime = None
    try:
        with engine.turns[thread]:
            runtime = runtime_type()
            worker = Worker(engine, thread, np.random.default_rng([seed, 1 + thread]), runtime, log)
        for _ in range(STEPS):
            with engine.turns[thread]:
                if failures:
                    break
                worker.step()
        with engine.turns[thread]:
            worker.finish()
            del worker
            runtime.close()
    except Exception as failure:
        failure.add_note(f"in thread {thread}, at its step {len(log)}")
        failures.append(failure)


def _story(runtime, seed, engine, logs):
    lines = [f"To run it again: python -m conformance.stateful {runtime} --seed {seed}", str(engine.setup)]
    for thread, log in enumerate(logs):
        lines += [f"Thread {thread}:", *(f"{number:4} {step}" for number, step in enumerate(log, 1))]
    return "\n".join(lines)


def run_episode(runtime, seed):
    """Returns how often each kind of step was taken. A failure's notes give the seed and the steps."""
    engine = Engine(np.random.default_rng([seed, 0]), RUNTIMES[runtime])
    logs, failures = [Log() for _ in engine.turns], []
    threads = [
        threading.Thread(target=_work, args=(engine, at, seed, RUNTIMES[runtime], log, failures), daemon=True)
        for at, log in enumerate(logs)
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(HANG_S)
            assert not thread.is_alive(), f"a thread still runs after {HANG_S} s"
        if failures:
            raise failures[0]
        engine.close()
        # A thread that finished early has not seen what the others did to its blocks afterwards.
        engine.hot.check()
        engine.cold.check()
    except Exception as failure:
        failure.add_note(_story(runtime, seed, engine, logs))
        raise
    memory.recycle()
    return collections.Counter(step.split()[0] for log in logs for step in log)
