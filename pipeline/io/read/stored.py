"""An ONNX file as it is stored: mapped, scanned and checked, but not yet turned into objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from blake3 import blake3
from onnx import FunctionProto, ModelProto, TensorProto

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.io.read.columns import Columns
from burnish.pipeline.io.read.diagnosis import other_format
from burnish.pipeline.io.read.external import Reference, SideFiles, map_file
from burnish.pipeline.io.read.functions import Function, FunctionKey, Functions
from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.fields import DamagedError, Span, parse, split_off, text, walk
from burnish.pipeline.io.wire.nesting import INNER_KINDS, Kind, tensor_spans
from burnish.pipeline.limits import MAX_FILE_BYTES, MIB
from burnish.pipeline.report import Contents
from burnish.pipeline.timing import collector_paused

WORTH_A_THREAD_BYTES = 4 * MIB


class StoredModel:
    """A model file. Its side files are looked for only when they are needed."""

    def __init__(self, data: memoryview, path: Path) -> None:
        self.data = data
        self.path = path
        self.side_files = SideFiles(path)
        if not data:
            raise BadInputError("the file is empty (0 bytes)")
        try:
            self._scan()
        except BadInputError as error:
            if cause := other_format(data):
                raise BadInputError(cause) from error
            raise

    @classmethod
    @collector_paused()
    def open(cls, path: Path) -> StoredModel:
        require_file(path)
        return cls(map_file(path), path)

    def _scan(self) -> None:
        if len(self.data) > MAX_FILE_BYTES:
            raise BadInputError(
                "the file is past the limit of 2 GiB; larger ONNX models keep weights in side files"
            )
        head, parts = split_off(self.data, (0, len(self.data)), tags.MODEL_GRAPH, tags.MODEL_FUNCTION)
        self.header = parse(ModelProto, head)
        """The model without its graph and functions."""
        graphs = [span for tag, span in parts if tag == tags.MODEL_GRAPH]
        if len(graphs) != 1:
            raise DamagedError(f"it holds {len(graphs)} graphs, and an ONNX model holds one")
        if self.header.ir_version < 1 or (self.header.ir_version >= 3 and not self.header.opset_import):
            raise DamagedError("it names no IR version or no operator set")
        for entry in self.header.opset_import:
            text(entry.domain)
        self.graph = Columns.of(self.data, graphs[0])
        bodies = [
            Columns.of(self.data, span, is_function=True) for tag, span in parts if tag == tags.MODEL_FUNCTION
        ]
        for columns in (self.graph, *bodies):
            _refuse_undefined_values(columns)
        self.functions = Functions(Function(parse(FunctionProto, body.header()), body) for body in bodies)

    def graphs(self) -> Iterator[Columns]:
        """The main graph, the function bodies and their subgraphs."""
        for columns in (self.graph, *(function.body for function in self.functions)):
            yield from columns.walk()

    @cached_property
    def external_tensors(self) -> dict[Span, TensorProto]:
        """The tensors whose bytes are in side files."""
        found = {}
        candidates = [*map(_tensors_with_a_location, self.graphs())]
        if self.header.training_info:
            candidates.append(_with_a_location(self.data, (0, len(self.data)), "model"))
        for spans in candidates:
            for span in spans:
                header = parse(TensorProto, split_off(self.data, span, tags.TENSOR_RAW_DATA)[0])
                if header.data_location == TensorProto.EXTERNAL:
                    found[span] = header
        return found

    @cached_property
    def locations(self) -> tuple[str, ...]:
        """The side files, relative to the model's folder."""
        return tuple(sorted({Reference.of(tensor).location for tensor in self.external_tensors.values()}))

    @cached_property
    def total_bytes(self) -> int:
        return len(self.data) + sum(self.side_files.find(location)[1] for location in self.locations)

    def digest(self) -> str:
        return digest_of([self.data], [self.side_files.find(location)[0] for location in self.locations])

    def operator_counts(self) -> Counter[FunctionKey]:
        return self.functions.expand(self.functions.direct_counts(self.graph))

    @contextmanager
    def describing(self) -> Iterator[Callable[[], Contents]]:
        """Yields a function that says what the model holds; a thread digests a large one meanwhile."""
        size, counts = self.total_bytes, self.operator_counts()
        with ThreadPoolExecutor(1) as pool:
            digest = pool.submit(self.digest).result if size >= WORTH_A_THREAD_BYTES else self.digest
            yield lambda: describe_contents(digest(), size, counts, self.locations)


def describe_contents(
    digest: str, size: int, counts: Counter[FunctionKey], side_files: tuple[str, ...]
) -> Contents:
    operators: Counter[str] = Counter()
    for (domain, op_type, _), count in counts.items():
        operators[op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"] += count
    del operators["Constant"]
    return Contents(
        digest=digest,
        bytes=size,
        nodes=operators.total(),
        operators=dict(sorted(operators.items(), key=lambda entry: (-entry[1], entry[0]))),
        side_files=side_files,
    )


def require_file(path: Path) -> None:
    if not path.is_file():
        raise BadInputError("this is a folder, not a file" if path.is_dir() else "there is no such file")


def digest_of(chunks: Iterable[bytes | memoryview], files: Iterable[Path] = ()) -> str:
    # SHA-256 would take longer than all the rest of a conversion on a CPU without instructions for it.
    digest = blake3()
    for chunk in chunks:
        digest.update(chunk)
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(8 * MIB):
                digest.update(chunk)
    return digest.hexdigest()


def _tensors_with_a_location(columns: Columns) -> Iterator[Span]:
    for tag, kind in INNER_KINDS["function" if columns.is_function else "graph"].items():
        if kind == "tensor":
            yield from columns.weights_with(tags.TENSOR_LOCATION)
        elif kind != "node":
            for start, end in zip(*columns.payloads(tag), strict=True):
                yield from _with_a_location(columns.data, (int(start), int(end)), kind)
    for operator in columns.operators:
        for attribute in operator.embedded.values():
            if attribute.holds_tensors:
                yield from _with_a_location(columns.data, attribute.span, "attribute")


def _with_a_location(data: memoryview, within: Span, kind: Kind) -> Iterator[Span]:
    for span in tensor_spans(data, within, kind):
        if any(tag == tags.TENSOR_LOCATION for tag, _, _ in walk(data, span)):
            yield span


def _refuse_undefined_values(columns: Columns) -> None:
    if len(columns.free_ids):
        value_id = int(columns.free_ids[0])
        values, rows = columns.uses()
        readers = rows[values == value_id]
        reader = (
            f"{columns.describe_node(int(readers[0]))} reads" if len(readers) else "the graph's outputs name"
        )
        raise BadInputError(f"{reader} the value {columns.name(value_id)!r}, which nothing defines")
