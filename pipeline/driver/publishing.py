"""Moving a result into place, so that it is whole or absent."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from burnish.pipeline.errors import ConversionError
from burnish.pipeline.file_names import REPORT_SUFFIX
from burnish.pipeline.io.write.staging import Staged
from burnish.pipeline.report import Report


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A temporary folder on the target's file system, from which a rename is atomic.

    The folders that had to be made for it go again if nothing is left in them.
    """
    if target.is_dir():
        raise ConversionError(f"the output {str(target)!r} is a folder; give the path of the file to write")
    if target.exists() and not target.is_file():
        raise ConversionError(f"the output {str(target)!r} is no regular file, so it is not replaced")
    made = [*itertools.takewhile(lambda parent: not parent.exists(), target.parents)]
    try:
        with _temporary_folder(target.parent) as folder:
            yield Path(folder)
    finally:
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def _temporary_folder(parent: Path, tries: int = 5) -> tempfile.TemporaryDirectory[str]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".burnish-", dir=parent)
    except OSError as error:
        if tries == 1 or not isinstance(error, FileNotFoundError):
            error.filename = str(parent)  # The temporary name would mean nothing to the user.
            raise
    # Another job made the same folder, failed, and has just removed it.
    return _temporary_folder(parent, tries - 1)


def publish(staged: Staged, report: Report, target: Path, source: Path | None = None) -> None:
    """Move a staged result into place: data, then model, then the report that marks it complete."""
    if source is not None and any(
        _is_same(target, source.parent / each) for each in report.source.side_files
    ):
        raise ConversionError(f"the output {str(target)!r} holds the source's weights, so it is not replaced")
    folder = staged.path.parent
    staged_report, report_path = folder / "report", target.with_name(target.name + REPORT_SUFFIX)
    staged_report.write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    moves = {folder / location: target.parent / location for location in staged.side_files}
    moves[staged.path] = target
    if source is not None and _is_same(target, source):
        # The only copy of the model is about to be replaced, so its successor must survive a power cut.
        for path in moves:
            with path.open("rb") as file:
                os.fsync(file.fileno())
    report_path.unlink(missing_ok=True)
    for path, destination in (moves | {staged_report: report_path}).items():
        path.replace(destination)


def _is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)
