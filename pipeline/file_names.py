"""The names of the files that go with a model, in folders and stores alike."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from burnish.pipeline.options import Variant

REPORT_SUFFIX = ".json"


def variant_name(result: str, variant: Variant) -> str:
    """`b.onnx` gives `b_int8.onnx`."""
    path = PurePosixPath(result)
    return str(path.with_stem(f"{path.stem}_{variant}"))


def calibration_folder(model: str) -> str:
    return f"{PurePosixPath(model).stem}.calibration"


def sample_inputs(model: str, siblings: Iterable[str]) -> list[str]:
    """The files `NAME.N.npz` among those beside `NAME.onnx`, in the order of their numbers."""
    numbered = re.compile(re.escape(PurePosixPath(model).stem) + r"\.([0-9]+)\.npz")
    found = [(int(match[1]), name) for name in siblings if (match := numbered.fullmatch(name))]
    return [name for _, name in sorted(found)]
