"""Brings ONNX models to a chosen opset, in standard operators and with standard `Dropout`."""

from ort_trainer._convert.conversion import convert, make_working
from ort_trainer._convert.dropout import drive_dropouts, remove_dropouts, switches_of
from ort_trainer._convert.external import all_graphs
from ort_trainer._convert.opsets import check_opset, set_opset
from ort_trainer._convert.reading import read_model, read_proto
from ort_trainer._convert.runtime import newest_opset

__all__ = [
    "all_graphs",
    "check_opset",
    "convert",
    "drive_dropouts",
    "make_working",
    "newest_opset",
    "read_model",
    "read_proto",
    "remove_dropouts",
    "set_opset",
    "switches_of",
]
