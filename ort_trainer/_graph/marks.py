"""Facts about a node that one stage leaves for a later one. They are metadata, so they survive a copy or a file."""

import enum

import onnx_ir as ir


class Mark(enum.Enum):
    IN_LOSS_FN = "ort_trainer.in_loss_fn"  # the node is part of the loss function, not of the model
    IN_BFLOAT16 = "ort_trainer.in_bfloat16"  # PyTorch runs this product in bfloat16
    MAY_ROUND = "ort_trainer.may_round"  # mixed precision may run this product in 16 bits


def add_mark(node: ir.Node, mark: Mark) -> None:
    node.metadata_props[mark.value] = "1"


def has_mark(node: ir.Node, mark: Mark) -> bool:
    return mark.value in node.metadata_props
