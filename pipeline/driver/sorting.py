"""Sort jobs: a model or an edge list in, its order out, and no Python object per node."""

import copy
from pathlib import Path

import numpy as np

from burnish import kernels
from burnish.pipeline.driver.publishing import publish, staging_folder
from burnish.pipeline.errors import BadInputError, ConversionError, about
from burnish.pipeline.io.read.edge_lists import is_edge_list, read_edge_list
from burnish.pipeline.io.read.external import Reference
from burnish.pipeline.io.read.ordering import cycle_error, describe_sorting, shown_part
from burnish.pipeline.io.read.stored import StoredModel, digest_of
from burnish.pipeline.io.read.tensors import read_tensor
from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.fields import Span, walk
from burnish.pipeline.io.wire.pieces import Piece, nested
from burnish.pipeline.io.write.reorder import Reorderer
from burnish.pipeline.io.write.staging import (
    STAGED_NAME,
    Staged,
    copy_side_file,
    stage_pieces,
)
from burnish.pipeline.options import Device, Options
from burnish.pipeline.report import Contents, Report, Sorting, Verification
from burnish.pipeline.timing import Stopwatch

_Outcome = tuple[Staged, Contents, Sorting, bool]
"""The result, what the source holds, how it was sorted, and whether any node moved."""


def sort_file(source: Path, target: Path, options: Options, *, device: Device = "auto") -> Report:
    """Write the sorted model, or an edge list's order and levels, to `target`, and the report last."""
    stopwatch = Stopwatch()
    with about(source.name), staging_folder(target) as folder:
        if is_edge_list(source):
            staged, contents, sorting, changed = _sort_edge_list(source, folder, options, device, stopwatch)
        else:
            staged, contents, sorting, changed = _sort_model(source, folder, options, device, stopwatch)
        written = {"digest": staged.digest, "bytes": staged.total_bytes, "side_files": staged.side_files}
        report = Report(
            kind="sort",
            options=options,
            source=contents,
            result=contents.model_copy(update=written),
            changed=changed,
            verification=Verification(status="unverified", reason="a sort changes nothing but the order"),
            sort=sorting,
            seconds=stopwatch.seconds(),
        )
        publish(staged, report, target, source)
    return report


def _sort_model(
    source: Path, folder: Path, options: Options, device: Device, stopwatch: Stopwatch
) -> _Outcome:
    with stopwatch.stage("load"):
        stored = StoredModel.open(source)
    with stored.describing() as describe_source:
        with stopwatch.stage("write"):
            copies = {
                place: copy_side_file(stored.side_files.find(place)[0], folder) for place in stored.locations
            }

        def relocate(span: Span) -> list[Piece] | None:
            if span not in stored.external_tensors:
                return None
            read_tensor(stored.data, span, stored.side_files)  # Refuses one that its file cannot hold.
            tensor = copy.deepcopy(stored.external_tensors[span])
            location = copies[Reference.of(tensor).location]
            for entry in tensor.external_data:
                entry.value = location if entry.key == "location" else entry.value
            return [tensor.SerializeToString()]

        with stopwatch.stage("sort"):
            reorderer = Reorderer(options.order, device, relocate if copies else None)
            pieces = _encode(stored, reorderer)
        with stopwatch.stage("write"):
            staged, sort = stage_pieces(folder, pieces, set(copies.values())), reorderer.sorts[stored.graph]
            return staged, describe_source(), describe_sorting(sort, sort.levels), reorderer.changed


def _encode(stored: StoredModel, reorderer: Reorderer) -> list[Piece]:
    pieces: list[Piece] = []
    functions = iter(stored.functions)
    for tag, record, _ in walk(stored.data, (0, len(stored.data))):
        if tag == tags.MODEL_GRAPH:
            pieces += nested(tag, reorderer.encode(stored.graph))
        elif tag == tags.MODEL_FUNCTION:
            pieces += nested(tag, reorderer.encode(next(functions).body))
        else:
            pieces.append(stored.data[slice(*record)])
    return pieces


def _sort_edge_list(
    source: Path, folder: Path, options: Options, device: Device, stopwatch: Stopwatch
) -> _Outcome:
    with stopwatch.stage("load"):
        src, dst, num_nodes = read_edge_list(source)
        contents = Contents(digest=digest_of([], [source]), bytes=source.stat().st_size, nodes=num_nodes)
    with stopwatch.stage("sort"):
        try:
            sort = kernels.toposort(src, dst, num_nodes, device=device)
        except kernels.CycleError as error:
            raise cycle_error([*map(str, shown_part(error.cycle))], error) from error
        except kernels.DeviceError as error:
            raise ConversionError(str(error)) from error
        except ValueError as error:
            raise BadInputError(str(error)) from error
        order = kernels.depth_first_order(src, dst, num_nodes) if options.order == "dfs" else sort.order
    with stopwatch.stage("write"):
        path = folder / STAGED_NAME
        with path.open("wb") as file:
            np.savez(file, order=order, levels=sort.levels)
        staged = Staged(path, digest_of([], [path]), path.stat().st_size, ())
    return staged, contents, describe_sorting(sort, sort.levels), bool((order[1:] < order[:-1]).any())
