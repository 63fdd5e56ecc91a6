"""The `pykvcore` command, and the benchmark's own judgement. Nothing here asserts a speed."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import pykvcore as kv
from pykvcore import _cli, bench
from pykvcore.bench import _probes
from pykvcore.bench._harness import registry
from pykvcore.bench._harness.records import Rival
from pykvcore.bench.cache import _paged

SVG = "{http://www.w3.org/2000/svg}"


def run(capsys, *arguments):
    status = _cli.main([str(argument) for argument in arguments])
    return status, capsys.readouterr().out


def sound(trial):
    trial.time(lambda: sum(range(100)), nbytes=1000)
    trial.check("sum", sum(range(100)) == 4950)


def wrong(trial):
    sound(trial)
    trial.check("sum", False)


def raising(trial):
    raise RuntimeError("out of luck")


def unchecked(trial):
    trial.time(lambda: None)


def with_peers(trial):
    sound(trial)
    trial.peer("broken", lambda: raising(trial))
    trial.peer("library", lambda: trial.peers.ops("sglang.so"))
    trial.peer("mistaken", lambda: lambda: None, check=lambda: False)
    trial.peer("<tuned>", lambda: {"bad": lambda: raising(trial), "good": lambda: sum(range(200))})


@pytest.fixture
def toy_rows(monkeypatch):
    rows = [
        bench.Row(run.__name__, "a sum", "wall", run, device="cpu") for run in (raising, wrong, unchecked)
    ]
    rows += [
        bench.Row("with-peers", "a sum", "wall", with_peers, device="cpu"),
        bench.Row("missed", "a sum", "wall", sound, [bench.at_most_us(0)], device="cpu"),
        bench.Row("gpu-only", "a sum", "gpu", sound),
    ]
    monkeypatch.setattr(registry, "families", lambda: (bench.Family("toy", rows),))


def test_info_runs_as_a_module():
    # From the tests' own path: started in a checkout, Python would find the package's unbuilt sources.
    code = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module('pykvcore', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, "info"], capture_output=True, text=True, check=True)
    assert np.__version__ in done.stdout
    assert ("cuda:0" in done.stdout) == kv.cuda_available()


def test_demo_checks_every_step(backend, capsys):
    status, out = run(capsys, "demo", "--device", backend.device)
    assert status == 0, out
    for operation in "copy_blocks", "reshard", "write_tokens", "read_tokens", "CopyStream":
        assert any(line.startswith(operation) and line.endswith("ok") for line in out.splitlines()), out


def test_rows_have_names_of_their_own(capsys):
    names = [row.name for _, row in registry.select(["*"])]
    assert "hit" in names and "hit" not in [row.name for _, row in registry.select()]
    assert len(set(names)) == len(names)
    assert not set(names) & {family.name for family in registry.families()}
    status, out = run(capsys, "bench", "--list", "onload*", "cache/fork")
    listed = [line.split("|")[2].strip() for line in out.splitlines()[2:]]
    assert (status, listed) == (0, ["fork", "onload", "onload-shard", "onload-small", "onload-layers"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpoy"], "no row or family matches 'cpoy'"),
        (["--peers", "absent"], "--peers: expected a folder"),
        (["--json", "absent/run.json"], "--json: expected a file in an existing folder"),
        (["--load", "absent.json"], "--load: expected a file saved by --json"),
        (["--load", "list.json"], "--load: expected a file saved by --json"),
        (["--effort", "nan"], "expected a number above 0"),
        (["--survey", "0"], "--survey: expected a whole number from 1 to"),
        (["--survey", "1", "--seed", "-1"], "--seed: expected a whole number"),
        (["--survey", "1", "sparse"], "no survey for 'sparse'"),
        (["--survey", "1", "--sweep"], "not allowed with"),
        (["--seed", "1"], "--seed needs --survey"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.json").write_text("[]")
    with pytest.raises(SystemExit) as stopped:
        _cli.main(["bench", *arguments])
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


def test_failures_are_reported_and_stop_nothing(toy_rows, capsys, tmp_path):
    status, out = run(capsys, "bench", "--device", "cpu", "--json", tmp_path / "run.json")
    rows = {row["name"]: row for row in json.loads((tmp_path / "run.json").read_text())["results"]}
    assert status == 1
    assert rows["raising"]["error"] == "RuntimeError: out of luck"
    assert rows["wrong"]["checks"] == {"sum": False}
    assert "did not both time and check" in rows["unchecked"]["error"]
    assert rows["gpu-only"]["skipped"] == "needs a GPU"
    peers = {peer["name"]: peer for peer in rows["with-peers"]["peers"]}
    assert peers["<tuned>"]["setting"] == "good"
    assert rows["with-peers"]["speedup"] == peers["<tuned>"]["time_us"] / rows["with-peers"]["time_us"]
    for text in "broken did not run", "library did not run (needs --peers)", "WRONG result", "Rows failed: 3":
        assert text in out


def test_only_strict_fails_on_a_missed_target(toy_rows, capsys):
    status, out = run(capsys, "bench", "missed", "--device", "cpu")
    assert status == 0 and "MISSED" in out
    assert run(capsys, "bench", "missed", "--device", "cpu", "--strict")[0] == 1


def test_a_saved_run_gives_the_same_table_and_chart(toy_rows, capsys, tmp_path):
    saved, first, second = (tmp_path / name for name in ("run.json", "first.svg", "second.svg"))
    measured = run(capsys, "bench", "--device", "cpu", "--json", saved, "--chart", first)
    assert run(capsys, "bench", "--load", saved, "--chart", second) == measured
    assert first.read_bytes() == second.read_bytes()
    labels = [text.text for text in ElementTree.parse(first).iter(f"{SVG}text")]
    assert "with-peers" in labels and "wrong" not in labels
    assert any(label.startswith("<tuned>") for label in labels)


def test_targets_are_judged_on_both_sides():
    result = bench.Result("toy", "row", "", "gpu", 10.0, nbytes=900_000, limit="copy", limit_gbps=100.0)
    assert [bench.share_of_limit(share)(result).met for share in (0.89, 0.91)] == [True, False]
    assert [bench.at_most_us(time_us)(result).met for time_us in (10, 9.9)] == [True, False]
    assert bench.speedup(1)(result).met is None
    result.peers = [Rival("slow", 50.0), Rival("fast", 20.0), Rival("wrong", 1.0, correct=False)]
    assert [bench.speedup(factor)(result).met for factor in (2, 2.1)] == [True, False]
    result.peers.append(Rival("absent"))
    assert [bench.speedup(factor)(result).met for factor in (2, 2.1)] == [None, False]


def test_sweep_reports_each_size(backend, capsys, tmp_path):
    files = "--json", tmp_path / "sweep.json", "--chart", tmp_path / "sweep.svg"
    status, out = run(capsys, "bench", "--sweep", "cache/write", "--device", backend.device, *files)
    assert status == 0, out
    results = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert [row["nbytes"] / results[0]["nbytes"] for row in results] == [1, 2, 5, 10]
    assert "10x the work" in (tmp_path / "sweep.svg").read_text(encoding="utf-8")


@pytest.mark.gpu
def test_gpu_rows_are_measured_beside_their_limits(capsys, tmp_path):
    rows = "onload-small", "write-fp8"
    status, out = run(capsys, "bench", *rows, "--effort", 0.1, "--json", tmp_path / "run.json")
    assert status == 0, out
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [row["limit"] for row in results] == ["link-up", "copy"]
    assert all(row["checks"] and all(row["checks"].values()) for row in results)


@pytest.mark.parametrize("fault", ["none", "no copy", "wrong ids", "too many tokens"])
def test_the_block_check_can_fail(backend, fault):
    def row(trial):
        src, dst = _paged.layered(trial, 8, layers=2, fill=True), _paged.layered(trial, 8, layers=2)
        move = _paged.BlockMove(trial, src, [dst], 4, num_tokens=5)
        ids = move.src_ids[::-1] if fault == "wrong ids" else move.src_ids
        tokens = {"no copy": 0, "too many tokens": 6}.get(fault, 5)
        options = {"num_tokens": tokens, "stream": trial.stream}
        trial.time(lambda: kv.copy_blocks(src.cache, dst.cache, ids, move.dst_ids, **options))
        trial.check("blocks", move.arrived())

    session = bench.Session(device=backend.device, effort=0.01)
    result = session.run_row(bench.Family("toy", ()), bench.Row("row", "", "wall", row, device="any"))
    assert (result.error, result.checks) == ("", {"blocks": fault == "none"})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_random_data_is_near_normal(backend, dtype):
    session = bench.Session(device=backend.device)
    arrays = [session.random((100_003,), dtype, backend.device) for _ in range(2)]
    first, second = (bench.to_float32(bench.download(array), dtype) for array in arrays)
    assert abs(first.mean()) < 0.02 and abs(first.std() - 1) < 0.02
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_the_checks_round_as_the_formats_do():
    codes = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)
    assert np.array_equal(bench.from_float32(bench.to_float32(codes, _paged.FP8), _paged.FP8), codes)
    rounded = bench.to_float32(bench.from_float32([17, 19, 465, -1000, 2.0**-10], _paged.FP8), _paged.FP8)
    assert rounded.tolist() == [16, 20, 448, -448, 0]
    assert bench.to_float32(bench.from_float32([257, 259], "bfloat16"), "bfloat16").tolist() == [256, 260]


@pytest.mark.parametrize("nbytes", [1, 63, 100_001])
def test_the_memcpy_limit_copies_every_byte(nbytes, rng):
    src, dst = rng.integers(1, 256, nbytes, np.uint8), np.zeros(nbytes + 64, np.uint8)
    _probes.host_memcpy(dst.ctypes.data, src.ctypes.data, nbytes)
    assert np.array_equal(dst[:nbytes], src) and not dst[nbytes:].any()
