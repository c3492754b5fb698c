"""Running a model as its users will: in onnxruntime, with its optimizations on."""

from pathlib import Path

from burnish.pipeline.graph.kinds import RANDOM
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.verify.runtime import Session


def is_random(stored: StoredModel) -> bool:
    return any(op_type in RANDOM for _, op_type, _ in stored.operator_counts())


def session_of(path: Path) -> Session:
    return Session(path, seeded=is_random(StoredModel.open(path)), optimized=True)
