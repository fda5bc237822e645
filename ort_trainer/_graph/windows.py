"""The geometry that convolution and pooling nodes share."""

from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from ort_trainer._graph import UnsupportedNodeError, attribute


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or a pooling node."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]  # all the beginnings, then all the ends

    @classmethod
    def of(cls, node: ir.Node, weight: ir.Value | None = None) -> Self:
        if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            raise UnsupportedNodeError("the gradient for automatic padding is not built")
        kernel = attribute(node, "kernel_shape")
        if kernel is None:
            if weight is None or weight.shape is None or not all(isinstance(dim, int) for dim in weight.shape[1:]):
                raise UnsupportedNodeError("the size of its kernel changes with the batch")
            kernel = weight.shape[2:]
        rank = len(kernel)
        return cls(
            list(kernel),
            list(attribute(node, "strides", [1] * rank)),
            list(attribute(node, "dilations", [1] * rank)),
            list(attribute(node, "pads", [0] * 2 * rank)),
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def axes(self) -> list[int]:
        """The spatial axes of the tensor, after batch and channels."""
        return list(range(2, 2 + self.rank))

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side from the first element on."""
        return self.kernel == self.strides == self.extents and not any(self.pads)

    def along(self, index: int) -> Self:
        """Returns the window of one spatial axis."""
        pads = self.pads[index :: self.rank]
        return type(self)([self.kernel[index]], [self.strides[index]], [self.dilations[index]], pads)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations, "pads": self.pads}
