"""Loading torch and the peers' released kernels."""

from __future__ import annotations

import ast
import importlib
from pathlib import Path
from typing import Any

import pykvcore as kv
from pykvcore.bench._hardware.data import storage_dtype
from pykvcore.bench._hardware.driver import Gpu


class Unavailable(Exception):
    """A row or a peer can't run here. The message says why, and is shown in the report."""


class Peers:
    """Gives out torch and the peer libraries in ``folder``, or raises ``Unavailable``."""

    def __init__(self, gpu: Gpu | None, folder: Path | None, *, compiled: bool) -> None:
        self._gpu = gpu
        self.folder = folder
        self.compiled = compiled
        self.loaded_torch: Any = None
        self._libraries: dict[str, str] = {}  # file name -> why it did not load, or ""

    def torch(self, *, on_gpu: bool = True) -> Any:
        """The torch module; on the GPU, with the benchmark's stream as its current one."""
        if self.loaded_torch is None:
            try:
                self.loaded_torch = importlib.import_module("torch")
            except ImportError:
                raise Unavailable("needs torch") from None
        torch = self.loaded_torch
        if on_gpu:
            if self._gpu is None or not torch.cuda.is_available():
                raise Unavailable("needs torch with CUDA")
            torch.cuda.set_stream(torch.cuda.ExternalStream(self._gpu.stream))
        return torch

    def ops(self, file_name: str) -> Any:
        """``torch.ops``, with the operations of one peer library registered."""
        if self.folder is None:
            raise Unavailable("needs --peers")
        torch = self.torch()
        if file_name not in self._libraries:
            try:
                torch.ops.load_library(str(self.folder / file_name))
                self._libraries[file_name] = ""
            except OSError as error:
                self._libraries[file_name] = f"{file_name} did not load: {error.__cause__ or error}"
        if self._libraries[file_name]:
            raise Unavailable(self._libraries[file_name])
        return torch.ops

    def triton_kernel(self, file_name: str, name: str) -> Any:
        """One function of a peer's Triton file, whose own imports would need the whole engine."""
        if self.folder is None:
            raise Unavailable("needs --peers")
        try:
            scope = {
                "triton": importlib.import_module("triton"),
                "tl": importlib.import_module("triton.language"),
            }
        except ImportError:
            raise Unavailable("needs Triton") from None
        path = self.folder / file_name
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name]
        names = {"__name__": path.stem, **scope}
        exec(compile(tree, path, "exec"), names)
        return names[name]

    def compile(self, function: Any) -> Any:
        """``function`` through torch.compile, specialised on its shapes."""
        if not self.compiled:
            raise Unavailable("needs --compile-peers")
        return self.torch().compile(function, fullgraph=True, dynamic=False)

    def tensor(self, array: Any) -> Any:
        """A torch tensor over the memory of a ``kv.Array`` on the GPU or the CPU."""
        torch = self.torch(on_gpu=str(array.device).startswith("cuda"))
        # Going through integers works whichever types this version of torch takes over DLPack.
        integers = kv.asarray(array, dtype=f"int{8 * storage_dtype(array.dtype).itemsize}")
        return torch.from_dlpack(integers).view(getattr(torch, array.dtype))

    def release_memory(self) -> None:
        if self.loaded_torch is not None and self.loaded_torch.cuda.is_initialized():
            self.loaded_torch.cuda.empty_cache()
