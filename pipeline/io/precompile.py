"""`python -m burnish.pipeline.io.precompile` fills Numba's cache for the kernels and the reader."""

from pathlib import Path

from onnx import helper

from burnish.kernels import precompile as kernels
from burnish.pipeline.io.read.stored import StoredModel


def precompile() -> None:
    kernels.precompile()  # From here on, even the smallest work runs compiled.
    graph = helper.make_graph([helper.make_node("RandomNormal", [], ["y"])], "sample", [], [])
    StoredModel(memoryview(helper.make_model(graph).SerializeToString()), Path()).graph.names()


if __name__ == "__main__":
    precompile()
