"""From an ONNX file to the same kind of forward graph that `_export` makes of a module."""
