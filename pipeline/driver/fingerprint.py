"""Digests of all that affects a result, by which a stored one is known to be up to date."""

import inspect
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from blake3 import blake3

from burnish import kernels, pipeline
from burnish.pipeline.driver.job import Job
from burnish.pipeline.io.read.stored import digest_of
from burnish.pipeline.options import FLOAT16_VARIANTS, QUANTIZED_VARIANTS, Variant
from burnish.pipeline.passes.catalog import select_passes
from burnish.pipeline.passes.definition import GraphPass, NodePass, Pass

_NOT_OF_THE_MAIN_RESULT = {"verify_inputs", "variants", "calibration", "max_error", "fp16_io"}
_OF_EVERY_VARIANT = {"target", "order", "external_data", "max_error", "latency"}


def fingerprint(job: Job, source_digest: str) -> str:
    """That of the main result."""
    options = job.options
    return _digest(
        source=source_digest,
        options=options.model_dump(mode="json", exclude=_NOT_OF_THE_MAIN_RESULT),
        fp16_io=options.fp16 and options.fp16_io,
        inputs=sorted(_file_digests(job.inputs)),
        passes=[(each.name, _code_of(each)) for each in select_passes(options, job.own_passes)],
        side_file=job.side_file_names.get(None),
    )


def variant_fingerprint(job: Job, variant: Variant, parent_digest: str) -> str:
    return _digest(
        variant=variant,
        parent=parent_digest,
        options=job.options.model_dump(mode="json", include=_OF_EVERY_VARIANT),
        fp16_io=variant in FLOAT16_VARIANTS and job.options.fp16_io,
        calibration=_file_digests(job.calibration) if variant in QUANTIZED_VARIANTS else [],
        inputs=sorted(_file_digests(job.inputs)),
        side_file=job.side_file_names.get(variant),
    )


def _digest(**causes: object) -> str:
    return blake3(json.dumps([_own_code(), causes], sort_keys=True).encode()).hexdigest()


def _file_digests(files: Iterable[Path]) -> list[str]:
    return [digest_of([], [file]) for file in files]


@cache
def _own_code() -> str:
    """Two builds with one version number may give different results."""
    folders = [Path(package.__path__[0]) for package in (kernels, pipeline)]
    return digest_of(file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py")))


def _code_of(each: Pass) -> str:
    """A digest of the module that defines a user's pass."""
    module = inspect.getmodule(each.rule) if isinstance(each, NodePass | GraphPass) else None
    path = getattr(module, "__file__", None)
    return "" if module is None or path is None or module.__name__.startswith("burnish.") else _module(path)


@cache
def _module(path: str) -> str:
    return digest_of([], [Path(path)]) if Path(path).is_file() else ""
