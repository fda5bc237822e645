"""Translates PyTorch's operators to ONNX, wherever the stock exporter would give another value or gradient."""
