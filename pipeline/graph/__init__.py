"""The working form of a model: values, nodes, operators, types and weights."""
