"""Training bundles: the trainer's step as standard graphs and plain tensors, which any ONNX Runtime binding runs."""
