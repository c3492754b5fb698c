import onnx
import pytest

import burnish
from burnish.pipeline.passes.catalog import available_passes
from tests.pipeline.rules.behaviour import compare
from tests.pipeline.rules.case_files import differences, read_cases

CASES = list(read_cases())
SIZES = [(2, 3, 5), (7, 4, 6), (1, 1, 1), (0, 2, 3), (3, 0, 2), (2, 1, 0)]
NONEMPTY_SIZES = [sizes for sizes in SIZES if all(sizes)]
OPT_IN = {each.name for each in available_passes() if each.opt_in}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}: {case.title}")
def test_case(case):
    result = burnish.optimize(case.before, verify=False, enable=[case.rule])
    shown = onnx.printer.to_text(result.model.graph)

    assert (case.rule in result.report.rewrites) == (case.after is not None), shown
    if case.after is not None:
        assert not [*differences(case.after, result.model)], shown
    if "random" not in case.title:
        assert compare(case.before, result.model, NONEMPTY_SIZES if case.rule in OPT_IN else SIZES)
    assert not burnish.optimize(result.model, verify=False).report.changed


@pytest.mark.parametrize("rule", [each.name for each in available_passes()])
def test_every_rule_has_a_rewrite_and_a_near_miss(rule):
    assert {case.after is None for case in CASES if case.rule == rule} == {True, False}
