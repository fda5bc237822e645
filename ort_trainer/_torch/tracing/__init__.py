"""Runs a forward pass on tensors without values, and records it as calls that have ONNX translations."""
