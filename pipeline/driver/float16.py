"""The float16 stage, which `--fp16` and the variants fp16 and q4f16 share."""

from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline.conversions import fp16
from burnish.pipeline.driver.job import Job
from burnish.pipeline.driver.judging import Float16Judge
from burnish.pipeline.errors import VerificationError
from burnish.pipeline.io.read.loader import Loader
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.write.staging import Layout, Written, write_model
from burnish.pipeline.passes import inlining
from burnish.pipeline.passes.manager import PassManager
from burnish.pipeline.report import Verification


@dataclass(frozen=True)
class Float16Result:
    written: Written
    verdict: Verification | None
    """At float16's tolerance, against the parent; None without verification."""
    warnings: list[str]


def derive_float16(parent: Path, job: Job, layout: Layout, folder: Path) -> Float16Result:
    stored = StoredModel.open(parent)
    model = Loader(stored, "cpu", ()).model
    try:
        inlining.inline_functions(model)
        PassManager(model, ()).run(len(model.nodes))
        warnings = fp16.convert_to_fp16(model)
        written = write_model(model, stored, folder, layout)
    finally:
        model.close()
    try:
        verdict = Float16Judge(parent, job).check(written.staged.path) if job.options.verify else None
    except VerificationError as mismatch:
        raise VerificationError(f"the conversion to float16 changes the results: {mismatch}") from None
    return Float16Result(written, verdict, warnings)
