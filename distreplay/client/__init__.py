"""The outside actor. It needs NumPy, onnxruntime and safetensors, and neither Ray nor torch."""
