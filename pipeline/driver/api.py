"""`burnish.optimize`, its result, and `burnish.optimize_file`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast, get_args

import onnx

from burnish.pipeline.driver.convert import convert, derive_variants
from burnish.pipeline.driver.given_inputs import with_inputs_as_files
from burnish.pipeline.driver.job import Job, Made
from burnish.pipeline.driver.local_files import convert_file
from burnish.pipeline.driver.publishing import publish, staging_folder
from burnish.pipeline.errors import ConversionError, OptionError, about
from burnish.pipeline.file_names import variant_name
from burnish.pipeline.io.write.in_memory import write_source
from burnish.pipeline.options import Device, Options, checked_options
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.report import Report


class _TemporaryFolder:
    """It is removed with the last result that waits in it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="burnish-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class Result:
    """An optimized model, or one of its variants. It waits in a temporary folder for as long as it lives."""

    def __init__(self, made: Made, folder: _TemporaryFolder, source: Path | None) -> None:
        self.report = made.report
        self.variants: dict[str, Result] = {}
        self._staged = made.staged
        self._folder = folder
        self._source = source

    @cached_property
    def model(self) -> onnx.ModelProto:
        """A copy in memory, with all its weights. Changing it does not change what `save` writes."""
        return onnx.load(self._staged.path, format="protobuf")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path`, with its side file, its report and its variants beside it."""
        target, staged = Path(path).expanduser(), self._staged
        with staging_folder(target) as folder:
            for name in (staged.path.name, *staged.side_files):
                shutil.copyfile(staged.path.with_name(name), folder / name)
            publish(replace(staged, path=folder / staged.path.name), self.report, target, self._source)
        for variant in self.report.options.variants:
            if variant in self.variants:
                self.variants[variant].save(variant_name(str(target), variant))


class VariantError(ConversionError):
    """A variant could not be made. `result` holds the main result and the variants that could."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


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
    source = None if isinstance(model, onnx.ModelProto) else Path(model).expanduser()
    folder, name = _TemporaryFolder(), source.name if source else "the model"
    try:
        chosen = _checked(options, device, folder.path)
        with about(name):
            path = source or write_source(cast(onnx.ModelProto, model), folder.path / "source")
            job = Job.local(path, chosen, device, passes)
            made = convert(job, folder.path)
            variants = dict(derive_variants(job, made, chosen.variants, folder.path))
    except BaseException:
        folder.remove()
        raise
    result = Result(made, folder, source)
    result.variants = {
        key: Result(each, folder, source) for key, each in variants.items() if isinstance(each, Made)
    }
    if failures := [str(each) for each in variants.values() if not isinstance(each, Made)]:
        raise VariantError(f"{name}: {'; '.join(failures)}", result)
    return result


def optimize_file(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    passes: Iterable[Pass] = (),
    device: Device = "auto",
    **options: Any,
) -> Report:
    """Like `optimize(source).save(target)`, with no copy of the result in the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
        chosen = _checked(options, device, Path(folder))
        paths = Path(source).expanduser(), Path(target).expanduser()
        return convert_file(*paths, chosen, device=device, own_passes=passes)


def _checked(options: dict[str, Any], device: Device, folder: Path) -> Options:
    if device not in get_args(Device):
        raise OptionError(f"device must be one of {get_args(Device)}, not {device!r}")
    return checked_options(with_inputs_as_files(options, folder))
