"""Choosing actions: the torch and ONNX actors, exploration and the export."""
