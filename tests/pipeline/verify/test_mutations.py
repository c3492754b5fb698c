"""A quick form of the benchmark `verification`."""

import onnx
import onnxsim
import pytest

import burnish
from benchmarks.mutations import FAULTS, planted_faults
from benchmarks.samples import samples
from benchmarks.settings import EXPORTED, Settings


def test_planted_faults_are_mismatches(tmp_path):
    models = samples(Settings(tmp_path, models=("bert_ts", "resnet_dy", "sklearn_pipeline")))
    outcomes = [each for model in models for each in planted_faults(model, tmp_path, 2 * len(FAULTS))]
    missed = [outcome for outcome in outcomes if not outcome.caught]
    assert len({outcome.fault for outcome in outcomes}) >= len(FAULTS) - 1
    assert len(missed) <= 0.05 * len(outcomes), missed


@pytest.mark.parametrize("name", ["distilbert_fp16_ts", "llama_kv_dy", "resnet_dy", "resnet_qdq_ts"])
def test_the_results_of_onnxsim_raise_no_alarm(name):
    simplified, _ = onnxsim.simplify(onnx.load(EXPORTED / f"{name}.onnx"))
    comparison = burnish.compare(EXPORTED / f"{name}.onnx", simplified)
    assert comparison.status == "verified", comparison.reason
