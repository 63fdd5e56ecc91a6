"""The records of MLA models, and where their fields lie in a page."""

from typing import NamedTuple

E4M3 = "float8_e4m3fn"


class Field(NamedTuple):
    """Bytes of each token. In a page of N, token t's start at ``N * plane + t * step + start``."""

    dtype: str
    nbytes: int
    plane: int
    step: int
    start: int


class Record(NamedTuple):
    """Scaled numbers, and then any that are not. Every scale is a power of two."""

    token_bytes: int
    numbers: Field
    scales: Field
    tail: Field | None
    min_scale: float
    spare_bytes: int = 0  # after a token's scales
    padded: bool = False  # whether a page may be longer than its tokens


RECORDS = {
    "deepseek-v3.2": Record(
        656,
        numbers=Field(E4M3, 512, plane=0, step=656, start=0),
        scales=Field("float32", 16, plane=0, step=656, start=512),
        tail=Field("bfloat16", 128, plane=0, step=656, start=528),
        min_scale=1e-4,
    ),
    "deepseek-v4": Record(
        584,
        numbers=Field(E4M3, 448, plane=0, step=576, start=0),
        scales=Field("float8_e8m0fnu", 7, plane=576, step=8, start=0),
        tail=Field("bfloat16", 128, plane=0, step=576, start=448),
        min_scale=1e-4 / 448,
        spare_bytes=1,
        padded=True,
    ),
    "deepseek-indexer": Record(
        132,
        numbers=Field(E4M3, 128, plane=0, step=128, start=0),
        scales=Field("float32", 4, plane=128, step=4, start=0),
        tail=None,
        min_scale=1e-4 / 448,
    ),
}


def record_named(name: object, op: str) -> Record:
    if not isinstance(name, str) or name not in RECORDS:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"{op}: record must be one of {', '.join(map(repr, RECORDS))}; got {name!r}")
    return RECORDS[name]
