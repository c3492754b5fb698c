"""Telling the user what a file is, when it is not the ONNX model that its name promises."""

import re

_OTHER_FORMATS = (
    (
        rb"version https://git-lfs",
        "this is a Git LFS pointer, not the model itself; run `git lfs pull` to fetch it",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)",
        "this is an HTML web page, not an ONNX model; the download probably failed",
    ),
    (rb"(\xef\xbb\xbf)?\s*<\?xml", "this is XML, not an ONNX model; it may be a server's error message"),
    (
        rb"PK\x03\x04.*?/(data\.pkl|version|\.format_version|archive_format|data/)",
        "this is a PyTorch file, not an ONNX model; export it with torch.onnx.export",
    ),
    (rb"PK\x03\x04", "this is a zip archive (as PyTorch, Keras and NumPy write), not an ONNX model"),
    # It begins with a length, which can look like the start of any of the formats below.
    (
        rb".{4}\x00{4}\{",
        "this is a safetensors file, which holds weights but no graph; it is not an ONNX model",
    ),
    (
        rb"\x80[\x02-\x05]",
        "this is a Python pickle (as PyTorch writes), not an ONNX model; export the model to ONNX",
    ),
    (rb".{4}TFL3", "this is a TFLite (TensorFlow Lite) model, not an ONNX model; convert it with tf2onnx"),
    (rb".{4}ORTM", "this is an onnxruntime .ort file, not an ONNX model"),
    (rb"GGUF", "this is a GGUF file, not an ONNX model"),
    (rb"\x89HDF", "this is an HDF5 file (as Keras writes), not an ONNX model"),
    (rb"\x1f\x8b", "this is a gzip archive, not an ONNX model; unpack it first"),
    (
        rb"\s*(<\s*)?ir_version\s*:",
        "this is an ONNX model in text form; save it in the binary form with onnx.save",
    ),
    (rb'\s*\{\s*"', "this is JSON, not an ONNX model"),
)


def other_format(data: memoryview) -> str | None:
    """What else a file that does not parse appears to be."""
    start = bytes(data[:512])
    return next((cause for pattern, cause in _OTHER_FORMATS if re.match(pattern, start, re.DOTALL)), None)
