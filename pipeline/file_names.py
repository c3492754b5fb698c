"""The names of the files that go with a model, in folders and stores alike."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal

from burnish.pipeline.options import Variant

REPORT_SUFFIX = ".json"
OTHER_REPORT_SUFFIX = ".report.json"
"""For where the usual name is taken, as by the configuration of a Piper voice."""

_NAMED_BY_CONTENTS = re.compile(r"[0-9a-f]{32}\.data")
_SAMPLE_INPUTS = re.compile(r"(.*)\.([0-9]+)\.npz", re.IGNORECASE | re.DOTALL)
_READY_MADE = re.compile(
    r"(.+)_(?:fp16|int8|uint8|quantized|q4|q4f16|bnb4)(\.onnx)", re.IGNORECASE | re.DOTALL
)
CALIBRATION_SUFFIX = ".calibration"


def report_names(result: str) -> tuple[str, str]:
    return result + REPORT_SUFFIX, result + OTHER_REPORT_SUFFIX


def is_named_by_contents(side_file: str) -> bool:
    return _NAMED_BY_CONTENTS.fullmatch(side_file) is not None


def parent_of_variant(name: str) -> str | None:
    """`b_quantized.onnx` gives `b.onnx`."""
    match = _READY_MADE.fullmatch(name)
    return match[1] + match[2] if match else None


def variant_name(result: str, variant: Variant | Literal["quantized"]) -> str:
    """`b.onnx` gives `b_int8.onnx`."""
    path = PurePosixPath(result)
    return str(path.with_stem(f"{path.stem}_{variant}"))


def calibration_folder(model: str) -> str:
    return PurePosixPath(model).stem + CALIBRATION_SUFFIX


def sample_inputs(model: str, siblings: Iterable[str]) -> list[str]:
    """The files `NAME.N.npz` among those beside `NAME.onnx`, in the order of their numbers."""
    return sample_inputs_by_stem(siblings).get(PurePosixPath(model).stem, [])


def sample_inputs_by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    matches = sorted(
        filter(None, map(_SAMPLE_INPUTS.fullmatch, names)), key=lambda match: (int(match[2]), match[0])
    )
    found: dict[str, list[str]] = {}
    for match in matches:
        found.setdefault(match[1], []).append(match[0])
    return found
