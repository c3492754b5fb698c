"""Each optimizer as one call from file to file, with its defaults and without verification.

Each imports its own package, so that a process holds only the optimizer that it measures.
"""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def with_burnish(source: Path, target: Path, verify: bool = False, **options: Any) -> None:
    from burnish.pipeline.driver.local_files import convert_file
    from burnish.pipeline.options import Options

    convert_file(source, target, Options(verify=verify, **options), device="cpu")


def with_onnxsim(source: Path, target: Path) -> None:
    import onnxsim  # type: ignore[import-untyped]

    onnxsim.simplify(str(source), output_path=str(target), certify=False)


def with_onnxslim(source: Path, target: Path) -> None:
    import onnx
    import onnxslim  # type: ignore[import-untyped]

    onnx.save(onnxslim.slim(onnx.load(source)), target)


def with_onnxscript(source: Path, target: Path) -> None:
    from onnxscript import ir, optimizer

    ir.save(optimizer.optimize(ir.load(source)), target)


def with_onnxruntime(source: Path, target: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


OPTIMIZERS: dict[str, Callable[..., None]] = {
    "burnish": with_burnish,
    "onnxsim": with_onnxsim,
    "onnxslim": with_onnxslim,
    "onnxscript": with_onnxscript,
    "onnxruntime": with_onnxruntime,
}
PEERS = tuple(name for name in OPTIMIZERS if name != "burnish")


def seconds_to_optimize(name: str, source: Path, target: Path, options: dict[str, Any]) -> float:
    target.unlink(missing_ok=True)
    gc.collect()
    started = time.perf_counter()
    OPTIMIZERS[name](source, target, **options)
    return time.perf_counter() - started
