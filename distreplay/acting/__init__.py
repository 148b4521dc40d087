"""Choosing actions: the torch and ONNX actors, exploration and the export."""

import os

# Or onnxruntime reports to its maker. It must be set before onnxruntime starts, which only this package imports.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
