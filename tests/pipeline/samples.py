"""Models for the pipeline's tests, and ways to look at results."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import burnish

MODELS = Path(__file__).parent.parent / "models"
EXPORTED = sorted((MODELS / "exported").glob("*.onnx"))


def parse(text, opset=17, ir_version=10, **weights):
    """A model from the text of its graph and functions, with arrays as further initializers."""
    imports = f'"": {opset}, "local": 1, "vendor": 1, "com.microsoft": 1, "ai.onnx.ml": 3'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def two_layers(width=64):
    return parse(
        f"""g (float[batch, {width}] x) => (float[batch, {width}] y) {{
            [first] a = MatMul(x, w1)
            [copy] b = Identity(a)
            [activation] hidden = Relu(b)
            [second] y = MatMul(hidden, w2)
        }}""",
        w1=normal(width, width, seed=1),
        w2=normal(width, width, seed=2),
    )


def run(model, **feed):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, settings, providers=["CPUExecutionProvider"]).run(None, feed)


def graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs(attribute.g)


def operators(model):
    return Counter(node.op_type for graph in graphs(model.graph) for node in graph.node)


def sizes(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def converted(model, **options):
    """The result of a conversion that had to be verified, and that onnx's checker accepts."""
    result = burnish.optimize(model, **{"require_verified": options.get("verify", True), **options})
    onnx.checker.check_model(result.model, full_check=True)
    assert not [warning for warning in result.report.warnings if "was left out" in warning]
    return result


def without_passes(model, **options):
    return converted(model, only=["remove_unused_weights"], **options)
