"""One model in onnxruntime: unoptimized, quiet, and fed and read as NumPy arrays of any element type."""

import ctypes
import re
import threading
import traceback
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime as ort

from burnish.pipeline.verify.nodes import all_nodes
from burnish.pipeline.verify.rounding import force_rounding
from burnish.pipeline.verify.seeding import plant_seeds

Values = dict[str, Any]
"""By name: an array, a list for a sequence, a dict for a map, or None for an absent optional."""

RUN_SECONDS = 300.0
_THREADS = 2
_FATAL_ONLY = 4
_LONGEST_MESSAGE = 240
_FOREIGN_TO_NUMPY = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:|Fatal error:)?")
_SOURCE_LINE = re.compile(r"\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^\]]*\])?|\w+) ")
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:('.*?') Status Message"
)
_UNKNOWN_OPERATOR = re.compile(r"(\S*):(\S+)\(-?\d+\) is not a registered function/op")
_UNKNOWN_OPSET = re.compile(r"Opset (\d+) is under development")
_UNKNOWN_IR = re.compile(r"Unsupported model IR version: (\d+)")


class RuntimeFailureError(Exception):
    """onnxruntime could not load or run a model. The message is short enough for a report."""


class UnknownOpsetError(RuntimeFailureError):
    """The model's opset is newer than onnxruntime."""


class Session:
    """Holds a model's memory until its `with` block ends."""

    def __init__(self, path: Path, *, seeded: bool, rounded: bool = False) -> None:
        try:
            self._session = _load(path, seeded=seeded, rounded=rounded)
        except Exception as error:  # onnxruntime's errors have no common base.
            raise _failure(error) from None
        self.runs = 0
        inputs = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._inputs = {port.name for port in inputs}
        self._outputs = {port.name: port.type for port in self._session.get_outputs()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        del self._session

    def run(self, feed: Values) -> Values:
        """The outputs for those values of `feed` that this model has an input for."""
        self.runs += 1
        control = ort.RunOptions()
        control.log_severity_level = _FATAL_ONLY
        watchdog = threading.Timer(RUN_SECONDS, setattr, (control, "terminate", True))
        watchdog.start()
        try:
            taken = {name: feed[name] for name in self._inputs if feed.get(name) is not None}
            return dict(zip(self._outputs, self._run(taken, control), strict=True))
        except Exception as error:
            # The traceback would keep the model in memory for as long as anyone keeps the error.
            traceback.clear_frames(error.__traceback__)
            if control.terminate:
                raise RuntimeFailureError(f"a run took more than {RUN_SECONDS:g} s") from None
            raise _failure(error) from None
        finally:
            watchdog.cancel()

    def _run(self, feed: Values, control: ort.RunOptions) -> list[Any]:
        if any(map(_FOREIGN_TO_NUMPY.fullmatch, self._outputs.values())):
            wrapped = {name: _wrap(array) for name, array in feed.items()}
            return [_unwrap(value) for value in self._session.run_with_ort_values(None, wrapped, control)]
        feed = {name: _wrap(value) if _is_foreign(value) else value for name, value in feed.items()}
        return list(self._session.run(None, feed, control))


def _load(path: Path, *, seeded: bool, rounded: bool) -> ort.InferenceSession:
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = _THREADS
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry("session.load_model_format", "ONNX")
    # These cost time and memory that a few runs do not earn back.
    settings.add_session_config_entry("session.disable_prepacking", "1")
    settings.enable_cpu_mem_arena = False
    settings.enable_mem_pattern = False
    model: str | bytes = str(path)
    if seeded or rounded:
        model, folder = _altered(path, seeded=seeded, rounded=rounded)
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"], enable_fallback=False)


def _altered(path: Path, *, seeded: bool, rounded: bool) -> tuple[bytes, Path]:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if seeded:
        plant_seeds(model)
    if rounded:
        force_rounding(model.graph.node)
    folder = _follow_links(model, path)
    return model.SerializeToString(), folder


def _follow_links(model: onnx.ModelProto, path: Path) -> Path:
    """Point a model at its real side files, and return their folder.

    Given bytes, onnxruntime no longer knows that the model was a link into that folder.
    """
    tensors = list(model.graph.initializer)
    for node in all_nodes(model):
        for attribute in node.attribute:
            tensors += (attribute.t, *attribute.g.initializer)
    locations = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    targets = [(path.parent / entry.value).resolve() for entry in locations]
    folder = path.resolve().parent
    if not all(target.is_relative_to(folder) for target in targets):
        return path.parent.resolve()
    for entry, target in zip(locations, targets, strict=True):
        entry.value = str(target.relative_to(folder))
    return folder


def _is_foreign(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def _wrap(array: Any) -> ort.OrtValue:
    if _is_foreign(array):
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _unwrap(value: ort.OrtValue) -> Any:
    if not _FOREIGN_TO_NUMPY.fullmatch(value.data_type()):
        return value.numpy()
    size = value.tensor_size_in_bytes()
    payload = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=payload)
    return onnx.numpy_helper.to_array(tensor)


def _failure(error: Exception) -> RuntimeFailureError:
    text = " ".join(str(error).split())
    if found := _UNKNOWN_OPSET.search(text):
        return UnknownOpsetError(f"onnxruntime {ort.__version__} does not know opset {found[1]}")
    if found := _UNKNOWN_IR.search(text):
        return RuntimeFailureError(f"onnxruntime {ort.__version__} does not know IR version {found[1]}")
    if found := _UNKNOWN_OPERATOR.search(text):
        return RuntimeFailureError(
            f"onnxruntime does not know the operator {found[2]} of domain {found[1]!r}"
        )
    text = _FAILED_NODE.sub(r"\1 node \2", _SOURCE_LINE.sub("", _STATUS.sub("", text))).strip()
    return RuntimeFailureError(text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "...")
