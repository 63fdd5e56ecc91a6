"""Runs episodes of the stateful test from one seed on: `python -m conformance.stateful RUNTIME`."""

import argparse
import collections
import time

from conformance.stateful.episode import run_episode
from conformance.stateful.runtimes import RUNTIMES


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance.stateful", description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES, help="torch runs on a GPU")
    parser.add_argument("--seed", type=int, default=0, help="the first episode's; the others count up")
    parser.add_argument("--episodes", type=int, default=1, help="run at least this many")
    parser.add_argument("--seconds", type=float, default=0, help="and start more for this long")
    options = parser.parse_args()

    end, episodes, steps = time.monotonic() + options.seconds, 0, collections.Counter()
    while episodes < options.episodes or time.monotonic() < end:
        steps += run_episode(options.runtime, options.seed + episodes)
        episodes += 1
    print(f"{episodes} episodes passed:", ", ".join(f"{count} {name}" for name, count in steps.most_common()))
    if options.runtime == "torch":
        import torch

        backend = torch.cuda.get_allocator_backend()
        if backend == "native" and any(each["is_expandable"] for each in torch.cuda.memory_snapshot()):
            backend = "expandable_segments"
        print(f"allocator: {backend}")


if __name__ == "__main__":
    main()
