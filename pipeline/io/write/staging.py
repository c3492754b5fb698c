"""Putting a result on disk so that it is whole or absent."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline.errors import ConversionError
from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.io.read.stored import WORTH_A_THREAD_BYTES, digest_of
from burnish.pipeline.io.wire.pieces import Piece, size_of, stream
from burnish.pipeline.io.write.writer import Placements, Writer
from burnish.pipeline.limits import MAX_FILE_BYTES, MIB
from burnish.pipeline.report import REPORT_SUFFIX, Report

STAGED_NAME = "result"
_WORTH_MOVING_OUT_BYTES = 1024
_PAGE_ALIGNED_FROM_BYTES = MIB


@dataclass(frozen=True)
class Staged:
    """A result in a temporary folder, with its side files beside it."""

    path: Path
    digest: str
    total_bytes: int
    side_files: tuple[str, ...]


def _side_file_name(digest: str) -> str:
    """Named by content, a side file can never replace one that another model still needs."""
    return f"{digest[:32]}.data"


def _write_pieces(path: Path, pieces: list[Piece], digest_also: Iterable[Path] = ()) -> str:
    """Write a file, and return the digest of its bytes followed by those of `digest_also`."""
    with path.open("wb", buffering=MIB) as file:
        if size_of(pieces) < WORTH_A_THREAD_BYTES:
            joined = b"".join(stream(pieces))
            file.write(joined)
            return digest_of([joined], digest_also)
        with ThreadPoolExecutor(1) as pool:
            digest = pool.submit(digest_of, stream(pieces), digest_also)
            file.writelines(stream(pieces))
            return digest.result()


def stage_pieces(folder: Path, pieces: list[Piece], side_files: Iterable[str] = ()) -> Staged:
    """Write a model whose side files are in the folder already."""
    if size_of(pieces) > MAX_FILE_BYTES:
        raise ConversionError("the result is past the limit of 2 GiB even with its weights in a side file")
    locations = tuple(sorted(side_files))
    path, beside = folder / STAGED_NAME, [folder / location for location in locations]
    digest = _write_pieces(path, pieces, beside)
    return Staged(path, digest, sum(file.stat().st_size for file in (path, *beside)), locations)


def stage_model(folder: Path, writer: Writer, *, external_data: bool) -> Staged:
    if not external_data and size_of(pieces := writer.encode({})) <= MAX_FILE_BYTES:
        return stage_pieces(folder, pieces)
    placements = _write_side_file(folder, writer.tensors())
    return stage_pieces(folder, writer.encode(placements), {entries[0][1] for entries in placements.values()})


def _write_side_file(folder: Path, tensors: Iterable[Tensor]) -> Placements:
    pieces: list[Piece] = []
    offsets: dict[Tensor, int] = {}
    end = 0
    for tensor in tensors:
        if tensor.nbytes >= _WORTH_MOVING_OUT_BYTES and tensor.make_raw():
            # Runtimes map large weights straight from the file if they start on a page.
            padding = -end % (4096 if tensor.nbytes >= _PAGE_ALIGNED_FROM_BYTES else 16)
            pieces += (bytes(padding), tensor)
            offsets[tensor] = end + padding
            end += padding + tensor.nbytes
    if not offsets:
        return {}
    unnamed = folder / "weights"
    location = unnamed.replace(folder / _side_file_name(_write_pieces(unnamed, pieces))).name
    return {
        tensor: [("location", location), ("offset", str(offset)), ("length", str(tensor.nbytes))]
        for tensor, offset in offsets.items()
    }


def copy_side_file(source: Path, folder: Path) -> str:
    name = _side_file_name(digest_of([], [source]))
    shutil.copyfile(source, folder / name)
    return name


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
