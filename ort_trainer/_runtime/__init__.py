"""Runs lowered graphs in ONNX Runtime, on memory that others own."""
