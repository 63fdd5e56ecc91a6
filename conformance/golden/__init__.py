"""Golden vectors: small files of arguments, inputs and expected outputs, under `vectors/<family>/`.

Every public module of this package, tests aside, is a family, and defines

- `cases()`: yields a `Case` for each file, without outputs;
- `expected(case)`: the outputs by name, from the oracles;
- `run(case, backend)`: the outputs by name, from pykvcore (imported inside the function);
- where equal bits are not the rule, `compare(case, name, got, want)` and `tolerances(case)`, by name.
"""

import dataclasses
import importlib
import io
import json
import pkgutil
import zipfile
from pathlib import Path

import numpy as np

VECTORS = Path(__file__).parent / "vectors"
FORMAT = 1
FOLDERS = ("inputs", "outputs", "tolerances")  # of a file, and fields of a `Case`


@dataclasses.dataclass
class Case:
    """`arguments` is JSON. `dtypes` names the type of each array that is held as unsigned integers."""

    name: str
    operation: str
    arguments: dict
    inputs: dict
    dtypes: dict = dataclasses.field(default_factory=dict)
    outputs: dict = dataclasses.field(default_factory=dict)
    tolerances: dict = dataclasses.field(default_factory=dict)

    def place(self, name, backend):
        """The input `name` on the back end's device, or None if the case has none."""
        return backend.place(self.inputs[name], self.dtypes.get(name)) if name in self.inputs else None


def families():
    """Each family's module, by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    public = [name for name in names if not name.startswith(("_", "test_"))]
    return {name: importlib.import_module(f"{__name__}.{name}") for name in public}


def save(case, path):
    """Writes an .npz file whose bytes depend on the case alone."""
    header = dict(format=FORMAT, operation=case.operation, arguments=case.arguments, dtypes=case.dtypes)
    members = {"case.json": json.dumps(header, indent=1, sort_keys=True).encode()}
    for folder in FOLDERS:
        for name, array in getattr(case, folder).items():
            buffer = io.BytesIO()
            np.save(buffer, np.array(array, order="C"), allow_pickle=False)
            members[f"{folder}/{name}.npy"] = buffer.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def load(path):
    with np.load(path, allow_pickle=False) as archive:
        header = json.loads(archive["case.json"])
        assert header["format"] == FORMAT, f"{path} has format {header['format']}"
        arrays = {folder: {} for folder in FOLDERS}
        for member in archive.files:
            folder, _, name = member.partition("/")
            if folder in arrays:
                arrays[folder][name] = archive[member]
    return Case(Path(path).stem, header["operation"], header["arguments"], dtypes=header["dtypes"], **arrays)


def regenerate(family, root=VECTORS):
    """Replaces a family's files, and returns their paths."""
    module, folder = families()[family], root / family
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.npz"):
        stale.unlink()
    for case in module.cases():
        path = folder / f"{case.name}.npz"
        assert not path.exists(), f"{family} has two cases named {case.name}"
        tolerances = module.tolerances(case) if hasattr(module, "tolerances") else {}
        save(dataclasses.replace(case, outputs=module.expected(case), tolerances=tolerances), path)
    return sorted(folder.glob("*.npz"))
