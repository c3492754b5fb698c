from pathlib import Path

from burnish.pipeline.io.read.stored import StoredModel


def with_converted_functions(stored: StoredModel, target: int, folder: Path) -> StoredModel:
    return stored
