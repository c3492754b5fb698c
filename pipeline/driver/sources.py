"""What a queue must know of a source before it is converted."""

import re
from pathlib import Path

from burnish.pipeline.errors import about
from burnish.pipeline.io.read.edge_lists import is_edge_list
from burnish.pipeline.io.read.external import map_file
from burnish.pipeline.io.read.stored import StoredModel, digest_of, require_file


def side_files(model: Path) -> tuple[str, ...]:
    """The locations of a model's side files, relative to its folder. They need not exist."""
    with about(model.name):
        return StoredModel.open(model).locations


def source_digest(source: Path) -> str:
    """The digest that a report gives for this source."""
    with about(source.name):
        require_file(source)
        # Without this key a model names no side file, and its nodes need not be read to find that out.
        if is_edge_list(source) or not re.search(b"location", map_file(source)):
            return digest_of([], [source])
        return StoredModel.open(source).digest()
