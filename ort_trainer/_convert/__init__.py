"""Brings ONNX models to a chosen opset, in standard operators and with standard `Dropout`. Never imports torch."""

from ort_trainer._convert.conversion import convert, make_working, working_model
from ort_trainer._convert.dropout import TRAINING_MODE, switches_of
from ort_trainer._convert.opsets import check_opset, set_opset
from ort_trainer._convert.reading import read_model
from ort_trainer._graph.tensor_types import infer_types

__all__ = [
    "TRAINING_MODE",
    "check_opset",
    "convert",
    "infer_types",
    "make_working",
    "read_model",
    "set_opset",
    "switches_of",
    "working_model",
]
