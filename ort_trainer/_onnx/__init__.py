"""The frontend for ONNX files. docs/internals/onnx-frontend.md describes its stages."""
