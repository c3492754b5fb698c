"""What `--target` changes, and what it takes to run a result."""

from burnish.pipeline.graph.model import Model
from burnish.pipeline.io.write.staging import Written
from burnish.pipeline.options import Options
from burnish.pipeline.report import Runtime


def prepare_for_target(model: Model, options: Options) -> None:
    """Runs after the requested conversions and before the passes."""
    model.target = options.target


def describe_runtime(result: Written, options: Options) -> Runtime:
    return Runtime(target=options.target, oldest_onnxruntime=None)
