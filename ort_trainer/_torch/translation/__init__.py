"""From a trace to an ONNX graph. Each kind of call is translated and simplified once, and then copied."""
