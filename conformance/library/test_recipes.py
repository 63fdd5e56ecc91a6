"""Runs the scripts in docs/recipes. Each checks its own results, and uses the GPU if there is one."""

import importlib.util
import os
import re
import runpy
import shutil
import sysconfig
from pathlib import Path

import pytest

import pykvcore as kv
from conformance.harness.process import ROOT, run_python

RECIPES = ROOT / "docs" / "recipes"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")


def run_apart(*arguments):
    """Runs Python in a new process, which finds the same pykvcore as this one."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = run_python(
        *arguments, timeout=900, cwd=None, PYTHONPATH=os.pathsep.join(paths), OMP_NUM_THREADS="1"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_here(name, capsys):
    """Saves starting torch again."""
    need("torch")
    runpy.run_path(str(RECIPES / name), run_name="__main__")
    return capsys.readouterr().out


def need_the_real_model():
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(MODEL, "model.safetensors"), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "model.safetensors"), timeout=3)
    except Exception as error:  # each HTTP client has errors of its own
        pytest.skip(f"needs {MODEL}, which is neither cached nor reachable: {type(error).__name__}")


@pytest.mark.parametrize("model", ["random", MODEL], ids=["random", "real"])
def test_generate(model):
    need("torch", "transformers")
    if model == MODEL:
        need_the_real_model()
    output = run_apart(RECIPES / "generate.py", "--model", model, "--tokens", 8)
    assert "the tokens equal transformers' own" in output
    assert int(re.search(r"a prefix of (\d+) tokens", output)[1]) % 16, "the fork must be in mid-block"
    shifts = [float(shift) for shift in re.findall(r"logits move by (\S+) on average", output)]
    assert len(shifts) == 3
    assert all(0 < shift < 1 for shift in shifts)
    assert shifts[0] == min(shifts), "bfloat16 is finer than any 8-bit type"


def test_prefill_decode():
    need("torch", "transformers")
    assert "the tokens equal" in run_apart(RECIPES / "prefill_decode.py", "--model", "random")


def test_sparse_decode(capsys):
    output = run_here("sparse_decode.py", capsys)
    assert int(re.search(r"read (\d+)%", output)[1]) < 25
    assert float(re.search(r"dense attention: (\S+)", output)[1]) < 0.1


def test_deepseek():
    need("torch", "transformers")
    assert "the tokens equal transformers' own" in run_apart(RECIPES / "deepseek.py")


def test_picked_tokens(capsys):
    assert "equals the same in plain torch" in run_here("picked_tokens.py", capsys)


def test_moe_layer(capsys):
    assert "equals the dense computation" in run_here("moe_layer.py", capsys)


def test_engine_caches(capsys):
    output = run_here("engine_caches.py", capsys)
    assert re.findall(r"a block is (\d+) x", output) == ["4", "8", "1", "1"]
    assert "2 descriptors moved both blocks" in output


def run_without_torch(name):
    block_torch = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv[1])"
    return run_apart("-c", block_torch, RECIPES / name)


def test_without_torch():
    libraries = ["numpy", *["cupy"] * kv.cuda_available(), "jax"]
    installed = [name for name in libraries if importlib.util.find_spec(name)]
    assert re.findall(r"^(\w+).* equals", run_without_torch("without_torch.py"), re.MULTILINE) == installed


def test_cuda_graph():
    assert ("20 replays" if kv.cuda_available() else "20 uncaptured") in run_without_torch("cuda_graph.py")


def test_cython_function():
    need("Cython")
    if not shutil.which("cc") or not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("needs a C compiler and Python's headers")
    assert "equal NumPy's" in run_without_torch("cython_function.py")


def test_the_index_shows_every_script():
    shown = re.findall(r"literalinclude} (\S+)", (RECIPES / "index.md").read_text())
    assert sorted(shown) == sorted(path.name for path in RECIPES.iterdir() if path.suffix in (".py", ".pyx"))
