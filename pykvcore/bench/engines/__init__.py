"""Rows in whole engines. Each starts a model of 8 billion weights, so they run only when they are named."""

from pykvcore.bench._harness.family import Family
from pykvcore.bench.engines import _transformers, _vllm

FAMILY = Family("engines", [*_vllm.ROWS, *_transformers.ROWS], only_when_named=True)
