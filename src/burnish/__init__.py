"""A bulk ONNX optimizer."""
