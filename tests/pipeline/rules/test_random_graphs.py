import os

import pytest

import burnish
from tests.pipeline.rules.behaviour import compare
from tests.pipeline.rules.random_graphs import RandomGraph

GRAPHS = int(os.environ.get("BURNISH_RANDOM_GRAPHS", 400))
BATCHES = 4
SIZES = [(2, 3), (5, 2), (1, 1), (1, 4), (3, 1), (0, 2), (2, 0), (0, 0)]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_outputs_stay_the_same_at_every_size(batch):
    runs = rewrites = 0
    for seed in range(batch, GRAPHS, BATCHES):
        model = RandomGraph(seed).model()
        result = burnish.optimize(model, verify=False)
        try:
            runs += compare(model, result.model, SIZES)
            assert not result.report.warnings
            assert not burnish.optimize(result.model, verify=False).report.rewrites
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        rewrites += sum(result.report.rewrites.values())
    assert min(runs, rewrites) > 4 * GRAPHS // BATCHES
