"""The report that is stored beside each result."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from burnish.pipeline.options import Options
from burnish.pipeline.version import VERSION

REPORT_SUFFIX = ".json"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Contents(_Record):
    """What a source or a result holds."""

    digest: str
    """BLAKE3, in hex, of the file followed by its side files in the order of their locations."""
    bytes: int
    """The size of the file and its side files."""
    nodes: int
    """Counted through subgraphs and called functions, Constant excepted."""
    operators: dict[str, int] = {}
    side_files: tuple[str, ...] = ()
    """Sorted locations, relative to the file's folder."""


class Verification(_Record):
    """Whether the result was seen to compute what the original does."""

    status: Literal["verified", "unverified"]
    reason: str | None = None
    """Why it is unverified."""
    max_difference: float | None = None
    rtol: float | None = None
    atol: float | None = None
    runs: int = 0
    """How many sets of inputs were compared."""


class Sorting(_Record):
    """Where the main graph was sorted, and the levels of the result."""

    device: str
    reason: str
    levels: int
    widest_level: int
    widths: tuple[int, ...]
    """Nodes per level; in a deep graph, the widest of each of at most 64 equal runs of levels."""


class Rewrite(_Record):
    """One rewrite, as `--explain` tells it."""

    pass_name: str
    node: str
    what: str
    why: str


class Report(_Record):
    """What was done to one model or edge list."""

    format: Literal[1] = 1
    version: str = VERSION
    kind: Literal["convert", "sort"]
    options: Options
    source: Contents
    result: Contents
    changed: bool
    rewrites: dict[str, int] = {}
    """How often each pass changed something."""
    verification: Verification
    sort: Sorting
    seconds: dict[str, float]
    """Time per stage."""
    warnings: tuple[str, ...] = ()
    explanation: tuple[Rewrite, ...] = ()
