import pytest
from onnx import helper

from tests.pipeline.samples import converted, graphs, normal, parse

TRACE = 'File "/home/ada/net.py", line 12, in forward\n    return self.fc(x)'
TEXT = """g (float[2] x, bool c) => (float[2] y) <float[2] a> {
    ["/fc/Add"] a = Add(x, w)
    b = local.Twice(a)
    y = If(c) <
        then_branch = yes () => (float[2] p) { p = Neg(b) },
        else_branch = no () => (float[2] q) { q = Abs(b) }
    >
}
<domain: "local", opset_import: ["": 17]> Twice (v) => (z) { z = Add(v, v) }"""
PLACES = {
    "model": lambda model: model,
    "graph": lambda model: model.graph,
    "node": lambda model: model.graph.node[0],
    "input": lambda model: model.graph.input[0],
    "value": lambda model: model.graph.value_info[0],
    "weight": lambda model: model.graph.initializer[0],
    "subgraph": lambda model: model.graph.node[2].attribute[0].g,
    "inner node": lambda model: model.graph.node[2].attribute[0].g.node[0],
    "function": lambda model: model.functions[0],
    "node of a function": lambda model: model.functions[0].node[0],
}


def convert(model, **options):
    return converted(model, only=["remove_unused_weights"], verify=False, **options)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("in_doc_string", [False, True])
def test_a_stack_trace_gets_a_warning_unless_it_is_stripped(place, in_doc_string):
    model = parse(TEXT, w=normal(2))
    if in_doc_string:
        PLACES[place](model).doc_string = TRACE
    else:
        PLACES[place](model).metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACE)
    kept, stripped = convert(model), convert(model, strip_metadata=True)
    assert b"/home/ada" in kept.model.SerializeToString()
    assert ["--strip-metadata" in warning for warning in kept.report.warnings] == [True]
    assert b"ada" not in stripped.model.SerializeToString()
    assert not stripped.report.warnings


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ("trained on /home/ada/sets/coco.yaml", "trained on coco.yaml"),
        ("converted from /nfs/team/saved.pb.", "converted from saved.pb."),
        (r'{"weights": "C:\\Users\\ada\\best.pt"}', '{"weights": "best.pt"}'),
        ("/opt/env/torch/nn/linear.py(114): forward", None),
        ("see https://example.com/data/home/card.json", ...),
        ("/model/layers.0/attn.q_proj", ...),
        ("{0: 'cat', 1: 'and/or'}", ...),
    ],
)
def test_only_local_paths_are_cut_from_what_a_model_says_of_itself(given, left):
    model = parse(TEXT, w=normal(2))
    helper.set_model_props(model, {"note": given, "license": "MIT"})
    model.graph.node[0].metadata_props.add(key="note", value=given)
    assert bool(convert(model).report.warnings) == (left is not ...)
    result = convert(model, strip_metadata=True).model
    wanted = {"note": given if left is ... else left} if left else {}
    assert {entry.key: entry.value for entry in result.metadata_props} == wanted | {"license": "MIT"}
    [node] = [node for graph in graphs(result.graph) for node in graph.node if node.name == "/fc/Add"]
    assert {entry.key: entry.value for entry in node.metadata_props} == wanted
