"""The processes behind `test_distributed.py`: `python -m conformance.distributed SCENARIO DEVICE FOLDER`.

Starting torch is slow, so one process imports it and forks the ranks, and they run many cases in one Gloo
group on loopback.
"""

import multiprocessing
import os
import sys
import time

import torch.distributed as dist

import pykvcore as kv
from conformance.distributed import interruptions, ranks, released


def transfers(device):
    ranks.transfers(device)
    released.transfers(device)
    dist.barrier()


def failures(device):
    interruptions.run()
    ranks.failures(device)


def run_rank(rank, scenario, device, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", ranks.TIMEOUT, ranks.WORLD, rank)
    kv.set_num_threads(1)
    {"transfers": transfers, "failures": failures}[scenario](device)


def main(*arguments):
    """Fails as soon as one rank does."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    world = [fork.Process(target=run_rank, args=(at, *arguments), daemon=True) for at in range(ranks.WORLD)]
    for rank in world:
        rank.start()
    while None in (codes := [rank.exitcode for rank in world]) and not any(codes):
        time.sleep(0.02)
    if any(codes):
        sys.exit(f"the ranks' exit codes: {codes}")
    print("all ranks passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
