"""Judging a float16 model against the verified result that it was derived from."""

from pathlib import Path

from onnx import TensorProto

from burnish.pipeline.driver.job import Job
from burnish.pipeline.io.read.loader import Loader
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.report import Verification
from burnish.pipeline.verify.original import random_outputs, skeleton_of
from burnish.pipeline.verify.verifier import Subject, Verifier


class Float16Judge:
    """Runs the parent once, for any number of candidates."""

    def __init__(self, parent: Path, job: Job) -> None:
        stored = StoredModel.open(parent)
        subject = Subject(parent, skeleton_of(stored), random_outputs(Loader(stored, "cpu", ()).model))
        self._verifier = Verifier(subject, job.options, next(iter(job.inputs), None))

    def check(self, candidate: Path) -> Verification:
        """Raises Mismatch if the candidate is further from the parent than float16 explains."""
        return self._verifier.check(candidate, frozenset({TensorProto.FLOAT16}), lossy=True)
