"""What a queue must know of a source before it is converted."""

from pathlib import Path

from burnish.pipeline.errors import about
from burnish.pipeline.io.read.edge_lists import is_edge_list
from burnish.pipeline.io.read.stored import StoredModel, digest_of


def side_files(model: Path) -> tuple[str, ...]:
    """The locations of a model's side files, relative to its folder. They need not exist."""
    with about(model.name):
        return StoredModel.open(model).locations


def source_digest(source: Path) -> str:
    """The digest that a report gives for this source."""
    with about(source.name):
        return digest_of([], [source]) if is_edge_list(source) else StoredModel.open(source).digest()
