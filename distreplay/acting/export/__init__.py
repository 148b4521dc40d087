"""A policy as an ONNX model, which runs without Python, torch or distreplay."""
