"""One model in, one model out."""

import os

# onnxruntime's official builds send telemetry unless this is set before their first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
