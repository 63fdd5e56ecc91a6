"""`kv.distributed` between real Gloo processes. `__main__.py` starts them, and names the cases."""

import importlib.util

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness.process import run_python

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")


def run_ranks(scenario, device, folder):
    done = run_python("-m", "conformance.distributed", scenario, device, folder, timeout=300)
    assert (done.returncode, done.stdout) == (0, "all ranks passed\n"), done.stderr


def test_transfers_give_what_reshard_gives(backend, tmp_path):
    run_ranks("transfers", backend.device, tmp_path)


def test_mismatches_interrupts_and_lost_peers_raise(tmp_path):
    run_ranks("failures", "cpu", tmp_path)


def test_a_process_group_is_needed():
    with pytest.raises(ValueError, match=r"recv_blocks: .*init_process_group"):
        kv.distributed.recv_blocks(kv.KVCache(np.zeros(2), "block"), [0], senders=[1], receivers=[0])
