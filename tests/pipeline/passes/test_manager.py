import pytest

import burnish
from burnish import Outcome, graph_pass, node_pass
from burnish.pipeline.rules.pass_through import remove_identity
from tests.pipeline.samples import operators, parse, two_layers


def chain(length, last="Tanh"):
    steps = "\n".join(f"v{index + 1} = Sigmoid(v{index})" for index in range(length))
    return parse(f"g (float[2] v0) => (float[2] y) {{ {steps} y = {last}(v{length}) }}")


def test_each_node_meets_all_node_passes_before_the_next_and_graph_passes_follow():
    seen = []

    @node_pass()
    def first(node, build):
        seen.append(("first", node.kind))

    @node_pass()
    def second(node, build):
        seen.append(("second", node.kind))

    @graph_pass()
    def whole(graph, build):
        seen.append(("whole", len(graph.nodes())))

    burnish.optimize(chain(1), passes=[whole, first, second], verify=False)
    assert seen == [
        ("first", "Sigmoid"),
        ("second", "Sigmoid"),
        ("first", "Tanh"),
        ("second", "Tanh"),
        ("whole", 2),
    ]


def test_unknown_shapes_count_as_no_change():
    @node_pass()
    def puzzled(node, build):
        return Outcome.SHAPES_UNKNOWN

    report = burnish.optimize(chain(3), passes=[puzzled], verify=False).report
    assert (report.changed, report.rewrites, report.warnings) == (False, {}, ())


def test_a_repeat_visits_only_the_nodes_near_a_change():
    def visits(length):
        seen = []

        @node_pass()
        def count(node, build):
            seen.append(node)

        @graph_pass()
        def swap(graph, build):
            for node in graph.nodes():
                if node.kind == "Tanh":
                    build.replace(node.output, build.op("Softsign", node.inputs[0]))

        result = burnish.optimize(chain(length), passes=[count, swap], verify=False)
        assert operators(result.model)["Softsign"] == 1
        return len(seen) - length

    assert visits(50) == visits(500) < 10


@pytest.mark.parametrize("kind", ["node", "graph"])
def test_a_pass_that_never_settles_is_stopped_with_a_warning(kind):
    def restless(subject, build):
        return build.like(subject, *subject.inputs) if kind == "node" else Outcome.CHANGED

    define = node_pass("Tanh") if kind == "node" else graph_pass()
    result = burnish.optimize(chain(2), passes=[define(restless)], only=["restless"])
    assert "still changing" in result.report.warnings[0]
    assert result.report.verification.status == "verified"


def test_a_failing_graph_pass_is_named():
    @graph_pass()
    def broken(graph, build):
        raise KeyError("oops")

    with pytest.raises(burnish.PassError, match="pass 'broken' failed: KeyError: 'oops'"):
        burnish.optimize(chain(1), passes=[broken], verify=False)


def test_a_rewrite_explains_itself_only_when_asked():
    assert burnish.optimize(two_layers(), verify=False).report.explanation == ()
    (rewrite,) = burnish.optimize(two_layers(), verify=False, explain=True).report.explanation
    assert (rewrite.pass_name, rewrite.node) == ("remove_identity", "Identity 'copy'")
    assert rewrite.what == "replaced Identity 'copy' by MatMul 'first'"
    assert rewrite.why == remove_identity.description


@pytest.mark.parametrize(
    ("options", "left"),
    [({}, 0), ({"skip": ["remove_identity"]}, 1), ({"only": ["fold_constants"]}, 1)],
)
def test_passes_are_chosen_by_name(options, left):
    assert operators(burnish.optimize(two_layers(), verify=False, **options).model)["Identity"] == left


def test_an_opt_in_pass_runs_only_when_enabled():
    @node_pass("Tanh", opt_in=True)
    def cheap_tanh(node, build):
        return build.op("Softsign", node.inputs[0])

    def rewrites(**options):
        return burnish.optimize(chain(1), passes=[cheap_tanh], verify=False, **options).report.rewrites

    assert (rewrites(), rewrites(enable=["cheap_tanh"])) == ({}, {"cheap_tanh": 1})


@pytest.mark.parametrize("option", ["skip", "only", "enable"])
def test_a_mistyped_pass_gets_the_nearest_name(option):
    with pytest.raises(burnish.OptionError, match="'fold_constants'"):
        burnish.optimize(chain(1), **{option: ["fold_constant"]})
