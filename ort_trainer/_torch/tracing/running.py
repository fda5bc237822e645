"""Sets PyTorch up for a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ort_trainer._torch import compat
from ort_trainer._torch.operators.packing import unchecked_packed_states
from ort_trainer._torch.tracing.numbers_of_data import numbers_of_data
from ort_trainer._torch.tracing.python_calls import PythonCalls, symbolic_builtins
from ort_trainer._torch.tracing.tracer import Tracer


@contextlib.contextmanager
def tracing(tracer: Tracer, *, announces: bool = True) -> Iterator[None]:
    """Hands every operator to the tracer. If it `announces` that, `torch.compiler.is_compiling` says yes."""
    validate = compat.distributions_validate()
    try:
        torch.distributions.Distribution.set_default_validate_args(False)  # validation branches on data
        with (
            compat.announced_export() if announces else contextlib.nullcontext(),
            compat.fractions_in_order(),
            compat.pooling_of_any_size(),
            # Choosing among these kernels compares sizes, which would become guards such as "batch >= 16".
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
            mock.patch(compat.CAUSAL_MASK_DETECTOR, _is_declared_causal),
            unchecked_packed_states(),
            symbolic_builtins(),
            numbers_of_data(),
            compat.whole_operators(),
            tracer,
            PythonCalls(tracer),
        ):
            yield
        tracer.recorder.symbols.raise_if_caught()
    finally:
        torch.distributions.Distribution.set_default_validate_args(validate)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Replaces PyTorch's look at the values of a transformer's mask, which only chooses a faster kernel."""
    return is_causal is True
