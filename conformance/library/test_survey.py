"""The benchmark's survey: its draws, its checks and its judgement. Nothing here asserts a speed."""

import json
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

from conformance.oracle import numbers
from pykvcore import _cli, bench
from pykvcore.bench._harness import survey
from pykvcore.bench._harness.family import Survey
from pykvcore.bench._harness.records import Rival
from pykvcore.bench.attention._workload import Sequences, Shape, Workload
from pykvcore.bench.cache import _conversions
from pykvcore.bench.cache._formats import LAYOUTS, Format, Sizes
from pykvcore.bench.latent import _workload as latent


def run_toy(backend, run, **options):
    session = bench.Session(device=backend.device, effort=0.01)
    row = bench.Row("row", "", "wall", run, device="any", **options)
    result = session.run_row(bench.Family("toy", ()), row)
    assert result.error == ""
    return result


def test_a_seed_gives_the_same_draws():
    def works(count, seed):
        return [row.work for _, row in survey.draw(["moe"], count, seed, on_gpu=True)]

    assert works(8, 1)[:4] == works(4, 1) != works(4, 2)


def test_a_survey_is_checked_explained_saved_and_drawn(capsys, tmp_path):
    saved, first, second = (str(tmp_path / name) for name in ("run.json", "first.svg", "second.svg"))
    options = "--device", "cpu", "--effort", "0.01", "--json", saved, "--chart", first
    assert _cli.main(["bench", "--survey", "4", "--seed", "3", *options]) == 0
    out = capsys.readouterr().out
    report = json.loads((tmp_path / "run.json").read_text())
    assert [row["family"] for row in report["results"]] == ["cache"] * 4 + ["moe"] * 4 + ["attention"] * 4
    assert all(row["checks"] and "route" in row["plan"] for row in report["results"])
    shares = [row["share"] for row in report["results"][:4]]
    assert report["spreads"]["cache"]["mean"] == pytest.approx(np.prod(shares) ** (1 / 4))
    assert f"- {min(shares):.1%}: " in out and "route" in out

    assert _cli.main(["bench", "--load", saved, "--chart", second]) == 0
    assert capsys.readouterr().out == out
    assert len(list(ElementTree.parse(second).iter("{http://www.w3.org/2000/svg}circle"))) == 4
    assert (tmp_path / "first.svg").read_bytes() == (tmp_path / "second.svg").read_bytes()


def test_a_survey_is_judged_by_its_mean_and_its_worst():
    results = [bench.Result("toy", name, "", "gpu", 10.0) for name in "ab"]
    results[0].peers, results[1].peers = [Rival("peer", 20.0)], [Rival("peer", 5.0)]

    def outcomes(mean, worst):
        toy = Survey(None, "speedup", worst=worst, mean=mean)
        return [verdict.met for verdict in survey.judge(toy, results, survey.spread(toy, results))]

    assert outcomes(0.99, 0.51) == [True, False]
    assert outcomes(1.01, 0.49) == [False, True]
    results[0].peers.append(Rival("absent"))
    assert outcomes(1.01, 0.49) == [False, None]


def test_contenders_take_turns_at_their_fastest_right_setting(backend):
    log = []

    def row(trial):
        trial.time(lambda: log.append("ours"))
        trial.check("nothing", True)
        settings = {
            "wrong": lambda: log.append("wrong"),
            "right": lambda: log.append("right") or sum(range(9999)),
        }
        trial.peer("peer", lambda: settings, check=lambda: log[-1] == "right")
        log.clear()

    assert run_toy(backend, row, in_turn=True).best_peer.setting == "right"
    assert log and log == ["ours", "right"] * (len(log) // 2)


COPIES = [
    *((Format(layout), Format(layout, "int8", "token")) for layout in LAYOUTS),
    (Format("split keys", "float8_e5m2", "static"), Format("LMCache")),
    (Format("vLLM"), Format("vLLM", "int8", "inline")),
    (Format("vLLM", "int8", "inline"),) * 2,
    (Format("records", "uint8"),) * 2,
]


@pytest.mark.parametrize(("src", "dst"), COPIES, ids=str)
def test_the_copy_check_passes_only_after_the_copy(backend, src, dst):
    sizes = Sizes(heads=1 if src.layout == "records" else 3, dim=80, layers=2)

    def row(trial, *, copies):
        work = _conversions.Workload(_conversions.Copy(src, dst, sizes, 48), trial)
        trial.time(work.call if copies else lambda: None)
        work.check(trial)

    for copies in False, True:
        checks = run_toy(backend, partial(row, copies=copies)).checks
        assert checks == {"sampled tokens": copies, "other tokens": True}


@pytest.mark.parametrize("causal", [True, False])
def test_the_attention_check_sees_a_wrong_mask(backend, causal):
    def row(trial):
        work = Workload(Shape((Sequences(3, 90, skew=2), Sequences(1, 70, 40)), 6, 2, 64), trial)
        trial.time(partial(work.call(dense=False), causal=causal))
        trial.check("out", work.is_right(work.out))

    assert run_toy(backend, row).checks == {"out": causal}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8"])
def test_the_checks_round_as_the_oracle_does(dtype, rng):
    values = np.ldexp(rng.integers(-64, 65, 20000), rng.integers(-24, 14, 20000)).astype(np.float32)
    assert bench.from_float32(values, dtype).tobytes() == numbers.encode(values, dtype).tobytes()


@pytest.mark.parametrize("scale", [latent.SOFTMAX_SCALE, 0.9 * latent.SOFTMAX_SCALE])
@pytest.mark.parametrize(
    "options",
    [
        {"skew": 2},
        {"cache": latent.FP8},
        {"cache": latent.RECORDS, "picks": 40},
        {"kv_heads": 2, "picks": 40},
    ],
    ids=str,
)
def test_the_latent_check_sees_a_wrong_scale(backend, options, scale):
    def row(trial):
        work = latent.Workload(latent.Shape(3, 150, 4, **options), trial)
        trial.time(partial(work.call, softmax_scale=scale))
        trial.check("out", work.is_right())

    assert run_toy(backend, row).checks == {"out": scale == latent.SOFTMAX_SCALE}
