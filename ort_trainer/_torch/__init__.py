"""The PyTorch frontend. No other package of the library imports torch."""
