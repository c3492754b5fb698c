"""Deriving variants from a verified result."""

from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline.driver.float16 import derive_float16
from burnish.pipeline.driver.job import Job
from burnish.pipeline.errors import ConversionError
from burnish.pipeline.io.write.staging import Written
from burnish.pipeline.options import Variant
from burnish.pipeline.report import Fidelity
from burnish.pipeline.timing import Stopwatch


@dataclass(frozen=True)
class Derived:
    written: Written
    fidelity: Fidelity
    warnings: list[str]


class VariantMaker:
    """Makes the variants of one parent, which share its calibration and its outputs."""

    def __init__(self, parent: Path, job: Job, folder: Path) -> None:
        self._parent = parent
        self._job = job
        self._folder = folder

    def make(self, variant: Variant, stopwatch: Stopwatch) -> Derived:
        """Raises a BurnishError if this variant cannot be made; its sisters may still be."""
        if variant != "fp16":
            raise ConversionError(f"there is no method for {variant} yet")
        with stopwatch.stage("derive"):
            result = derive_float16(self._parent, self._job, self._job.layout(variant), self._folder)
        return Derived(result.written, Fidelity(), result.warnings)
