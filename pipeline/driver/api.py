"""`burnish.optimize`, its result, and `burnish.optimize_file`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import onnx

from burnish.pipeline.driver.convert import convert
from burnish.pipeline.driver.job import Job
from burnish.pipeline.driver.local_files import convert_file
from burnish.pipeline.driver.publishing import publish, staging_folder
from burnish.pipeline.errors import OptionError, about
from burnish.pipeline.io.write.in_memory import write_source
from burnish.pipeline.io.write.staging import Staged
from burnish.pipeline.options import Device, Options, checked_options
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.report import Report


class Result:
    """An optimized model. It waits in a temporary folder, which goes when this object does."""

    def __init__(self, folder: Path, staged: Staged, report: Report, source: Path | None) -> None:
        self.report = report
        self._staged = staged
        self._source = source
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """A copy in memory, with all its weights. Changing it does not change what `save` writes."""
        return onnx.load(self._staged.path, format="protobuf")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the side file, if there is one, then the model, then the report to `path` + `.json`."""
        target, staged = Path(path), self._staged
        with staging_folder(target) as folder:
            for name in (staged.path.name, *staged.side_files):
                shutil.copyfile(staged.path.with_name(name), folder / name)
            publish(replace(staged, path=folder / staged.path.name), self.report, target, self._source)


def optimize(
    model: str | os.PathLike[str] | onnx.ModelProto,
    *,
    passes: Iterable[Pass] = (),
    device: Device = "auto",
    **options: Any,
) -> Result:
    """Optimize one model in this process.

    Args:
        model: A path, or a model in memory, which is left unchanged.
        passes: Your own passes, which run after the built-in ones.
        device: Where to sort the graph: "auto", "cpu" or "cuda".
        options: The conversion options, such as `verify=False` or `dims={"batch": 1}`.
    """
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise TypeError(f"the model must be a path or an onnx.ModelProto, not {type(model).__name__}")
    chosen = _checked(options, device)
    source = None if isinstance(model, onnx.ModelProto) else Path(model)
    folder = Path(tempfile.mkdtemp(prefix="burnish-"))
    try:
        with about(source.name if source else "the model"):
            path = (
                write_source(model, folder / "source") if isinstance(model, onnx.ModelProto) else Path(model)
            )
            made = convert(Job.local(path, chosen, device, passes), folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return Result(folder, made.staged, made.report, source)


def optimize_file(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    passes: Iterable[Pass] = (),
    device: Device = "auto",
    **options: Any,
) -> Report:
    """Like `optimize(source).save(target)`, with no copy of the result in the temporary folder."""
    chosen = _checked(options, device)
    return convert_file(Path(source), Path(target), chosen, device=device, own_passes=passes)


def _checked(options: dict[str, Any], device: Device) -> Options:
    if device not in get_args(Device):
        raise OptionError(f"device must be one of {get_args(Device)}, not {device!r}")
    return checked_options(options)
