"""Size, error and time of int8 and q4 variants, beside those of onnxruntime's tuned quantizers."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import burnish
from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.processes import Child, Timing
from benchmarks.samples import Feed, session
from benchmarks.settings import EXPORTED, Settings

PACKAGES = ("onnxruntime",)
USES_CORPUS = True
PAST = 1000
PATIENCE = 1800.0
MOST_SIZE, MOST_TIME, MOST_SECONDS = 1.05, 1.2, 300
SECONDS_OF_ROUNDS, FEWEST_ROUNDS = 3, 7
ALL_VARIANTS = ("fp16", "int8", "q4", "q4f16")
LARGE_DECODER = "large_decoder"


class Case(NamedTuple):
    variant: str
    targets: tuple[str, ...] = ("onnxruntime",)
    most_error: float | None = None
    most_share: float | None = None
    """Of the peer's error."""


CASES = {
    "minilm": Case("int8", ("onnxruntime", "standard"), most_error=0.06),
    "bert_base": Case("int8", most_error=0.06),
    "resnet50": Case("int8", most_share=1),
    "distilgpt2_kv": Case("q4", most_share=0.24),
    "smollm2_kv": Case("q4", most_share=0.24),
}
QUICK_CASES = {"bert_ts": Case("int8", ("onnxruntime", "standard")), "llama_kv_dy": Case("q4")}
MADE_IN_FULL = "smollm2_kv"


@dataclass
class Measured:
    bytes: int
    error: float
    time: float
    """Relative to the float32 original."""


@dataclass
class Row:
    model: str
    variant: str
    target: str
    ours: Measured
    peer: Measured
    seconds: float
    """To optimize and verify the model and make the variant; for SmolLM2, all four variants."""


@dataclass
class Memory:
    model_bytes: int
    largest_layer_bytes: int
    timing: Timing


@dataclass
class Figures:
    rows: list[Row] = field(default_factory=list)
    memory: Memory | None = None


def feeds_in(folder: Path, pattern: str = "*.npz") -> list[Feed]:
    return [dict(np.load(path)) for path in sorted(folder.glob(pattern))]


def is_decoder(feed: Feed) -> bool:
    return any(name.startswith("past") for name in feed)


def one_step(feed: Feed) -> Feed:
    """A decoder is timed on one token after many."""
    step = {"input_ids": [[11]], "attention_mask": [[1] * (PAST + 1)], "position_ids": [[PAST]]}
    normal = np.random.default_rng(0).standard_normal
    return {
        name: np.array(step[name]) if name in step else normal((1, a.shape[1], PAST, a.shape[3]), np.float32)
        for name, a in feed.items()
    }


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def error_between(want: np.ndarray, got: np.ndarray, *, of_decoder: bool) -> float:
    if not of_decoder:
        return float(np.linalg.norm(got - want) / np.linalg.norm(want))
    p, q = log_softmax(want), log_softmax(got)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def compare(original: Path, variants: list[Path], feeds: list[Feed], *, quick: bool) -> list[Measured]:
    models = [session(path, optimized=True) for path in (original, *variants)]
    want, *outputs = (
        np.concatenate([(out := model.run(None, feed)[0]).reshape(-1, out.shape[-1]) for feed in feeds])
        for model in models
    )
    of_decoder = is_decoder(feeds[0])
    feed = one_step(feeds[0]) if of_decoder and not quick else feeds[0]

    def seconds(index: int) -> float:
        started = time.perf_counter()
        models[index].run(None, feed)
        return time.perf_counter() - started

    rounds: list[list[float]] = []
    deadline = time.perf_counter() + (0 if quick else SECONDS_OF_ROUNDS)
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([*map(seconds, range(len(models)))])
    ratios = np.median([np.divide(times[1:], times[0]) for times in rounds], axis=0)
    return [
        Measured(path.stat().st_size, error_between(want, got, of_decoder=of_decoder), float(ratio))
        for path, got, ratio in zip(variants, outputs, ratios, strict=True)
    ]


def without_gemms(original: Path, scratch: Path) -> Path:
    """The peer's 4-bit quantizer skips Gemm, which is all of GPT-2, so it gets MatMuls and two tables."""
    if all(node.op_type != "Gemm" for node in onnx.load(original).graph.node):
        return original
    model = burnish.optimize(original, verify=False).model
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [
        node for node in model.graph.node if node.op_type == "Transpose" and node.input[0] in stored
    ]:
        copy = numpy_helper.to_array(stored[node.input[0]]).T
        model.graph.initializer.append(numpy_helper.from_array(copy, node.output[0]))
        model.graph.node.remove(node)
    onnx.save(model, scratch / "peer_source.onnx")
    return scratch / "peer_source.onnx"


def write_peer(variant: str, original: Path, result: Path) -> None:
    """With the best settings that were found for each kind of model."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = iter(feeds_in(original.with_suffix(".calibration")))

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    model = onnx.load(without_gemms(original, result.parent) if variant == "q4" else original)
    if variant == "q4":
        # It stamps opset 21 on a model with a quantized Gather, which breaks older ones.
        kinds = ("MatMul", "Gather") if model.opset_import[0].version >= 18 else ("MatMul",)
        quantizer = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4, op_types_to_quantize=kinds)
        quantizer.process()
        onnx.save(quantizer.model.model, result)
    elif any(node.op_type == "Conv" for node in model.graph.node):
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(original, result, Reader(), per_channel=True, activation_type=unsigned)
    else:
        quantization.quantize_dynamic(original, result, per_channel=True, reduce_range=True)


def rows_of(name: str, case: Case, original: Path, feeds: list[Feed], settings: Settings) -> list[Row]:
    paths, seconds = [settings.scratch / "peer.onnx"], []
    write_peer(case.variant, original, paths[0])
    for target in case.targets:
        started = time.perf_counter()
        variants = ALL_VARIANTS if name == MADE_IN_FULL else (case.variant,)
        result = burnish.optimize(original, target=target, variants=variants)
        seconds.append(time.perf_counter() - started)
        paths.append(settings.scratch / f"{target}.onnx")
        onnx.save(result.variants[case.variant].model, paths[-1])
    peer, *ours = compare(original, paths, feeds, quick=settings.quick)
    return [
        Row(name, case.variant, target, measured, peer, taken)
        for target, measured, taken in zip(case.targets, ours, seconds, strict=True)
    ]


def write_large_decoder(path: Path, blocks: int, width: int) -> int:
    """Residual blocks between an embedding and an output layer. Returns the bytes of the largest weight."""
    random, vocabulary = np.random.default_rng(0), 2 * width
    nodes, weights = [], []

    def weight(rows: int, columns: int) -> str:
        values = (random.random((rows, columns), np.float32) - 0.5) * np.float32(3 / rows**0.5)
        tensor = numpy_helper.from_array(values, f"w{len(weights)}")
        onnx.external_data_helper.set_external_data(tensor, "weights.data")
        onnx.external_data_helper.save_external_data(tensor, str(path.parent))
        tensor.ClearField("raw_data")
        weights.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
        return tensor.name

    def op(kind: str, *inputs: str) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}"]))
        return nodes[-1].output[0]

    state = op("Gather", weight(vocabulary, width), "input_ids")
    for _ in range(blocks):
        hidden = op("Gelu", op("MatMul", op("LayerNormalization", state, "gain"), weight(width, 2 * width)))
        state = op("Add", state, op("MatMul", hidden, weight(2 * width, width)))
    op("MatMul", state, weight(width, vocabulary))
    nodes[-1].output[0] = "logits"
    graph = helper.make_graph(
        nodes,
        "decoder",
        [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["batch", "length"])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", "length", vocabulary])],
        [*weights, numpy_helper.from_array(np.ones(width, np.float32), "gain")],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), path)
    path.with_suffix(".calibration").mkdir()
    for index in range(3):
        tokens = random.integers(0, vocabulary, (1, 16))
        np.savez(path.with_suffix(".calibration") / f"{index}.npz", input_ids=tokens)
    return 4 * width * vocabulary


def make_q4(path: Path) -> None:
    burnish.optimize(path, target="onnxruntime", variants=["q4"], verify=False)


def memory_of(settings: Settings) -> Memory:
    path = settings.scratch / "large.onnx"
    largest = write_large_decoder(path, settings.size(32, quick=2), settings.size(2048, quick=64))
    with Child() as child:
        timing = child.attempt(PATIENCE, make_q4, path)[1]
    return Memory(path.with_name("weights.data").stat().st_size, largest, timing)


def chosen_cases(settings: Settings) -> Iterator[tuple[str, Case, Path, list[Feed]]]:
    for name, case in (QUICK_CASES if settings.quick else CASES).items():
        if settings.quick:
            yield name, case, EXPORTED / f"{name}.onnx", feeds_in(EXPORTED, f"{name}.[0-9].npz")
        elif settings.corpus and (name in settings.models or not settings.models):
            folder = settings.corpus / name
            yield name, case, folder / f"{name}.onnx", feeds_in(folder / "evaluation")


def measure(settings: Settings) -> Figures:
    figures = Figures()
    for name, case, original, feeds in chosen_cases(settings):
        with Child() as child:
            rows, outcome = child.attempt(PATIENCE, rows_of, name, case, original, feeds, settings)
        if outcome.failure:
            raise RuntimeError(f"{name}: {outcome.failure}")
        figures.rows += rows
    if LARGE_DECODER in settings.models or not settings.models:
        figures.memory = memory_of(settings)
    return figures


def cells(row: Row) -> dict[str, str]:
    return {
        "Model": row.model,
        "Variant": row.variant,
        "Target": row.target,
        "Size": show.mebibytes(row.ours.bytes),
        "Error": show.rounded(row.ours.error),
        "Time / float32": show.times(row.ours.time),
        "Peer's error": show.rounded(row.peer.error),
        "Size / peer's": show.times(row.ours.bytes / row.peer.bytes),
        "Time / peer's": show.times(row.ours.time / row.peer.time),
        "Made in": show.duration(row.seconds),
    }


def targets_of(row: Row) -> Iterator[Target]:
    if (case := CASES.get(row.model)) is None:
        return
    name = f"{row.model}, {row.variant}, {row.target}"
    if case.most_error:
        yield Target(f"{name}: an error of at most {case.most_error}", row.ours.error <= case.most_error)
    if case.most_share:
        is_met = row.ours.error <= case.most_share * row.peer.error
        yield Target(f"{name}: at most {case.most_share} times the peer's error", is_met)
    yield Target(
        f"{name}: at most {MOST_SIZE} times the peer's size", row.ours.bytes <= MOST_SIZE * row.peer.bytes
    )
    if row.target == "onnxruntime":
        is_met = row.ours.time <= MOST_TIME * row.peer.time
        yield Target(f"{name}: at most {MOST_TIME} times the peer's time", is_met)
    if row.model == MADE_IN_FULL:
        yield Target(
            f"{row.model}: all four variants in at most {MOST_SECONDS} s", row.seconds <= MOST_SECONDS
        )


def present(figures: Figures) -> Findings:
    blocks = [show.table([*map(cells, figures.rows)], text_columns=3)] if figures.rows else []
    if memory := figures.memory:
        blocks += show.failures([(LARGE_DECODER, memory.timing)]) or [
            f"The q4 variant of a decoder of {show.mebibytes(memory.model_bytes)}, whose largest layer has "
            f"{show.mebibytes(memory.largest_layer_bytes)}, needed "
            f"{show.mebibytes(memory.timing.anonymous_bytes)} beside mapped files. That includes running the "
            "variant to measure its error."
        ]
    return Findings(blocks, [target for row in figures.rows for target in targets_of(row)])
