"""Trains shrunken architectures of `transformers` and `timm` beside PyTorch. Run it as `python -m tools.sweep`."""
