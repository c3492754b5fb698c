"""The exported models and the traps, with verification off, held to their `cases.json`."""

import json
from collections import Counter
from statistics import geometric_mean

import numpy as np
import onnx
import pytest

import burnish
from benchmarks.samples import Sample, count_nodes, fault_in, outputs
from tests.tools import ROOT

CASES = {
    ROOT / f"tests/models/{folder}/{name}.onnx": case
    for folder in ("exported", "traps")
    for name, case in json.loads((ROOT / f"tests/models/{folder}/cases.json").read_text()).items()
}


def sample_of(source):
    feeds = [dict(np.load(path)) for path in sorted(source.parent.glob(f"{source.stem}.[0-9].npz"))]
    tolerances = {key: CASES[source][key] for key in ("rtol", "atol") if key in CASES[source]}
    return Sample(source.stem, source, feeds, **tolerances)


def promises(path):
    model = onnx.load(path, load_external_data=False)
    listed_weights = {tensor.name for tensor in model.graph.initializer if model.ir_version < 4}
    return (
        [port for port in model.graph.input if port.name not in listed_weights],
        [*model.graph.output],
        [*model.opset_import],
        [*model.metadata_props],
        model.doc_string,
    )


@pytest.mark.parametrize("source", CASES, ids=lambda source: source.stem)
def test_the_result_is_right_small_and_final(source, tmp_path):
    case, sample, result = CASES[source], sample_of(source), tmp_path / source.name
    report = burnish.optimize_file(source, result, verify=False)

    if sample.feeds and not case.get("random"):
        assert fault_in(result, sample, outputs(source, sample)) is None
    assert promises(result) == promises(source)
    kinds = Counter({kind.rpartition("::")[2]: count for kind, count in report.result.operators.items()})
    assert kinds >= Counter(case.get("keeps_ops"))
    assert count_nodes(result) == report.result.nodes <= case.get("max_nodes", report.source.nodes)
    assert report.result.bytes <= case.get("max_bytes", report.source.bytes * 1.1 + 65536)
    assert burnish.optimize(source, verify=False).report.result.digest == report.result.digest
    assert not burnish.optimize(result, verify=False).report.changed


def test_the_exported_models_end_well_below_the_best_peer():
    ratios = [
        burnish.optimize(source, verify=False).report.result.nodes / case["max_nodes"]
        for source, case in CASES.items()
        if "best_peer" in case
    ]
    assert geometric_mean(ratios) <= 0.85
