"""Branches that are always taken, and calls of local functions."""

from collections import Counter

from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Graph, Node, Value
from burnish.pipeline.graph.operator import signature, standard_domain
from burnish.pipeline.io.read.functions import Function, Functions
from burnish.pipeline.passes import inlining
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import graph_pass, node_pass
from burnish.pipeline.rules.patterns import scalar

_BYTES_PER_NODE = 40


@node_pass("If")
def inline_constant_if(node: Node, build: Builder) -> list[Value] | None:
    """An If with a constant condition becomes the branch that it takes."""
    if (condition := scalar(node.inputs[0])) is None:
        return None
    branch = node.subgraph("then_branch" if condition else "else_branch")
    if branch.sparse_weights or branch.inputs or len(branch.outputs) != len(node.outputs):
        return None
    for value in branch.outputs:
        if value.producer is not None and value.producer.graph is branch:
            value.name = None
    build.revisit(build.model.hoist(branch, node.graph))
    return branch.outputs


@graph_pass(early=True)
def inline_functions(graph: Graph, build: Builder) -> None:
    """Calls of local functions become their bodies, so that the other passes see through them.

    They stay if the copies would make the file noticeably larger, or if an operator in a function means
    something else at the model's own opset.
    """
    model = build.model
    # Inlining numbers the nodes afresh, which is right only before any node pass has run.
    if not any(model.functions) or inline_functions in graph.known:
        return
    graph.known[inline_functions] = True
    calls = Counter(node.op.function_key for node in model.nodes if node.alive and not node.subgraphs)
    called = [function for function in model.functions if calls[function.key]]
    if not called or not all(_means_the_same(function, model) for function in model.functions):
        return
    stored = calls.total() + sum(function.body.node_count for function in model.functions)
    added_bytes = _BYTES_PER_NODE * (model.functions.expand(calls).total() - stored)
    if build.budget.allows(added_bytes):
        build.budget.spend(added_bytes)
        inlining.inline_functions(model)
        for function in called:
            build.record(f"inlined the function {function.header.name!r}")


def _means_the_same(function: Function, model: Model) -> bool:
    versions = {standard_domain(entry.domain): entry.version for entry in function.header.opset_import}
    for spelled_domain, op_type, _ in Functions.direct_counts(function.body):
        domain = standard_domain(spelled_domain)
        own = versions.get(domain, 0)
        if (outer := model.opsets.get(domain, own)) != own:
            here, there = signature(domain, op_type, own), signature(domain, op_type, outer)
            if here is None or there is None or here.schema.since_version != there.schema.since_version:
                return False
    return True
