"""The outside actor. It needs NumPy, onnxruntime and safetensors, and neither Ray nor torch."""

import os

# Or onnxruntime reports to its maker. It must be set before onnxruntime starts, which the export also does from here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
