"""Runs compiled graphs in ONNX Runtime, on memory that is bound by address."""
