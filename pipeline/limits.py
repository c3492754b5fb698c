"""Limits, all well above real use. Past one, a file is refused or a node is left as it is."""

MIB = 2**20

MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's own limit; larger models keep their weights in side files."""
MAX_SUBGRAPH_DEPTH = 24
MAX_FUNCTION_DEPTH = 64
MAX_EXPANDED_NODES = 5_000_000
"""Nodes that a model gains when every function call is counted as its body."""
MAX_ROUNDS = 32

MAX_COMPUTED_BYTES = 128 * MIB
"""The largest single weight that a pass reads or computes."""
MAX_FOLD_STEPS = 2**33
"""Arithmetic steps in folding one node: a few seconds."""
MAX_FOLDING_STEPS = 2**36
"""Arithmetic steps in all of one model's folding."""
