"""Runs a model and its result in onnxruntime, and compares what they give."""
