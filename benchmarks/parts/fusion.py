"""Fused attention blocks and inference time, beside onnxruntime's transformer optimizer and onnxscript's."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from benchmarks import findings as show
from benchmarks.findings import Findings
from benchmarks.optimizers import with_burnish
from benchmarks.parts.latency import trial
from benchmarks.processes import Child
from benchmarks.samples import Feed, session
from benchmarks.settings import EXPORTED, PATIENCE, Settings

PACKAGES = ("onnxruntime", "onnxscript")
USES_CORPUS = True

# The `model_type` that onnxruntime's optimizer must be told for each model.
FULL_SIZE = {
    "minilm": "bert",
    "bert_base": "bert",
    "distilbert_dynamo": "bert",
    "dinov2_dynamo": "vit",
    "distilgpt2_kv": "gpt2",
    "smollm2_kv": "gpt2",
    "whisper_encoder": "bart",
    "whisper_merged": "bart",
    "minilm_fp16": "bert",
    "minilm_int8": "bert",
    "minilm_q4": "bert",
}
SMALL = {
    "bert_ts": "bert",
    "bert_dy": "bert",
    "gpt2_ts": "gpt2",
    "llama_kv_dy": "gpt2",
    "swin_ts": "swin",
    "t5enc_ts": "t5",
    "vit_static_dy": "vit",
}
CACHED_TOKENS = 1000
TRIALS = 5
MOST_ERROR = 1e-2
"""Of the first output, relative to its largest magnitude. It leaves room for float16."""
OURS = ("burnish", "burnish --target onnxruntime")


@dataclass
class Outcome:
    fused: int = 0
    """The attention operators in the result."""
    time: float | None = None
    """As a share of the original's."""
    failure: str | None = None


@dataclass
class Comparison:
    blocks: int
    seconds: float
    outcomes: dict[str, Outcome]


Figures = dict[str, Comparison]


def with_transformer_optimizer(source: Path, target: Path, model_type: str) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    optimize_model(str(source), model_type, opt_level=0).save_model_to_file(str(target))


def with_optimize_for_ort(source: Path, target: Path) -> None:
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    logging.disable(logging.WARNING)
    ir.save(optimize_for_ort(ir.load(source))[0], target)


def tools(model_type: str) -> dict[str, Callable[[Path, Path], None]]:
    return {
        OURS[0]: with_burnish,
        OURS[1]: with_burnish_for_onnxruntime,
        "onnxruntime.transformers": partial(with_transformer_optimizer, model_type=model_type),
        "optimize_for_ort": with_optimize_for_ort,
    }


def with_burnish_for_onnxruntime(source: Path, result: Path) -> None:
    from burnish import optimize

    optimize(source, verify=False, target="onnxruntime").save(result)


def count_operators(path: Path, ending: str) -> int:
    def count(graph: onnx.GraphProto) -> int:
        inner = (count(each.g) for node in graph.node for each in node.attribute if each.HasField("g"))
        return sum(node.op_type.endswith(ending) for node in graph.node) + sum(inner)

    return count(onnx.load(path, load_external_data=False).graph)


def timed_feed(source: Path) -> Feed:
    """A full-size decoder takes one token after a long cache; other models take their smaller real input."""
    feed = dict(np.load(source.with_suffix(".1.npz")))
    if not source.stem.endswith("_kv"):
        return feed
    rng = np.random.default_rng(0)
    step = {
        "input_ids": [[11]],
        "attention_mask": [[1] * (CACHED_TOKENS + 1)],
        "position_ids": [[CACHED_TOKENS]],
    }
    return {
        name: np.array(step[name])
        if name in step
        else rng.standard_normal((1, given.shape[1], CACHED_TOKENS, given.shape[3]), np.float32)
        for name, given in feed.items()
    }


def first_output(path: Path, feed: Feed) -> np.ndarray:
    """As it is timed. An int8 original itself moves by 1% when onnxruntime's optimizations are turned off."""
    return np.asarray(session(path, optimized=True).run(None, feed)[0], np.float64)


def judged(tool: Callable[[Path, Path], None], source: Path, result: Path, wanted: np.ndarray) -> Outcome:
    tool(source, result)
    outcome = Outcome(count_operators(result, "Attention"))
    try:
        got = first_output(result, timed_feed(source))
    except Exception:  # onnxruntime's errors share no base class.
        outcome.failure = "does not run"
    else:
        if got.shape != wanted.shape or not np.abs(got - wanted).max() <= MOST_ERROR * np.abs(wanted).max():
            outcome.failure = "wrong outputs"
    return outcome


def compare(source: Path, model_type: str, settings: Settings, child: Child) -> Comparison:
    feed, outcomes, results = timed_feed(source), {}, {"before": source}
    wanted = first_output(source, feed)
    for index, (name, tool) in enumerate(tools(model_type).items()):
        result = settings.scratch / f"{index}.onnx"
        limit = PATIENCE if name in OURS else settings.time_limit
        outcome, timing = child.attempt(limit, judged, tool, source, result, wanted)
        outcomes[name] = outcome or Outcome(failure=timing.failure if timing.cut_at else "failed")
        if name in OURS and outcomes[name].failure:
            raise RuntimeError(f"{name} on {source.name}: {timing.failure or outcome.failure}")
        if not outcomes[name].failure:
            results[name] = result
    rng = random.Random(0)
    trials = [trial(results, feed, rng) for _ in range(settings.size(TRIALS, quick=1))]
    for name in results.keys() & outcomes.keys():
        outcomes[name].time = median(seconds[name] / seconds["before"] for seconds in trials)
    before = median(seconds["before"] for seconds in trials)
    return Comparison(count_operators(source, "Softmax"), before, outcomes)


def measure(settings: Settings) -> Figures:
    """The full-size models if there is a corpus, and else the small exports."""
    known = FULL_SIZE if settings.corpus and not settings.quick else SMALL
    names = [name for name in settings.models if name in FULL_SIZE | SMALL] or list(known)[
        : settings.size(99, quick=1)
    ]
    figures = {}
    with Child() as child:
        for name in names:
            if name in FULL_SIZE and settings.corpus is None:
                raise ValueError(f"{name} needs --corpus")
            folder = settings.corpus / name if settings.corpus and name in FULL_SIZE else EXPORTED
            figures[name] = compare(folder / f"{name}.onnx", (FULL_SIZE | SMALL)[name], settings, child)
    return figures


def cell(outcome: Outcome, best: float) -> str:
    if outcome.time is None:
        return outcome.failure or ""
    return f"{outcome.fused}, {show.times(outcome.time, loss=outcome.time > 1.03 * best)}"


def row(name: str, comparison: Comparison) -> dict[str, str]:
    outcomes = comparison.outcomes
    best = min([1, *(outcome.time or 1 for tool, outcome in outcomes.items() if tool not in OURS)])
    cells = {tool: cell(outcome, best if tool in OURS else np.inf) for tool, outcome in outcomes.items()}
    return {
        "Model": name,
        "Blocks": show.count(comparison.blocks),
        "Original": show.duration(comparison.seconds),
        **cells,
    }


def present(figures: Figures) -> Findings:
    legend = (
        "A cell has the fused attention blocks, and the inference time as a share of the original's. "
        "A time of burnish is in bold where the original or a peer's result is more than 3% faster."
    )
    return Findings([legend, show.table([row(name, comparison) for name, comparison in figures.items()])])
