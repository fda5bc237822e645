"""PyTorch operators of our own, which carry training semantics from the trace into the graph.

They are traced and translated, never trained with. Their bodies only have to give the right shapes.
"""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "ort_trainer"

_library = torch.library.Library(NAMESPACE, "DEF")


def _define(schema: str, body: Callable[..., Any], *, random: bool = False) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.nondeterministic_seeded,) if random else ())
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", body, lib=_library)
    return getattr(torch.ops.ort_trainer, name).default


def _copy(first: torch.Tensor, *_: Any) -> torch.Tensor:
    return first.clone()


def _with_statistics(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    return x.clone(), x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])


stop = _define("stop(Tensor x) -> Tensor", _copy)
dropout = _define("dropout(Tensor x, float ratio) -> Tensor", _copy, random=True)
# The draws of a dropout whose ratio is at this position among the numbers that vary.
dropout_bits = _define("dropout_bits(Tensor x, int position) -> Tensor", _copy, random=True)
uniform_like = _define("uniform_like(Tensor x) -> Tensor", _copy, random=True)
normal_like = _define("normal_like(Tensor x) -> Tensor", _copy, random=True)

# A complex tensor from its real and imaginary parts, which have one shape, and back.
join = _define(
    "join(Tensor real, Tensor imaginary, *, ScalarType dtype) -> Tensor", lambda real, _, dtype: real.to(dtype)
)
parts = _define("parts(Tensor z) -> (Tensor, Tensor)", lambda z: (z.real.clone(), z.imag.clone()))

scatter = _define("scatter(Tensor x, int dim, Tensor index, Tensor source, str reduction) -> Tensor", _copy)

# The rows up to each of the `ends` are one group. The first multiplies each by its own matrix, and the second gives
# left.T @ right for each.
grouped_gemm = _define(
    "grouped_gemm(Tensor x, Tensor weights, Tensor ends) -> Tensor",
    lambda x, weights, _: x.new_zeros(x.shape[0], weights.shape[2]),
)
grouped_outer = _define(
    "grouped_outer(Tensor left, Tensor right, Tensor ends) -> Tensor",
    lambda left, right, ends: left.new_zeros(ends.shape[0], left.shape[1], right.shape[1]),
)

# The result, and the batch's mean and biased variance.
batch_norm = _define(
    "batch_norm(Tensor x, Tensor scale, Tensor bias, float epsilon) -> (Tensor, Tensor, Tensor)", _with_statistics
)

frozen_batch_norm = _define(
    "frozen_batch_norm(Tensor x, Tensor scale, Tensor bias, Tensor mean, Tensor variance, float epsilon) -> Tensor",
    _copy,
)

# Of a matrix of logits, with PyTorch's number for the reduction.
cross_entropy = _define(
    "cross_entropy(Tensor logits, Tensor labels, int reduction, int ignore_index) -> Tensor",
    lambda logits, labels, reduction, _: logits.new_zeros(() if reduction else labels.shape),
)

huber = _define("huber(Tensor error, float delta) -> Tensor", _copy)

# One layer in one direction, with ONNX's order of gates. Gives the output sequence, then the final state.
recurrent = _define(
    "recurrent(Tensor x, Tensor from_input, Tensor from_hidden, Tensor bias, Tensor[] state, str kind, bool reverse)"
    " -> Tensor[]",
    lambda x, _, from_hidden, __, state, *___: [
        x.new_zeros(*x.shape[:2], from_hidden.shape[1]),
        *(x.new_zeros(part.shape) for part in state),
    ],
)

# The two sides of a branch, as in `_graph/branches.py`. The flag is a Boolean scalar.
gate = _define("gate(Tensor x, Tensor flag, bool side) -> Tensor", _copy)
choose = _define(
    "choose(Tensor flag, Tensor if_true, Tensor if_false, bool is_drawn) -> Tensor", lambda _, x, *__: x.clone()
)
grid_sample = _define(
    "grid_sample(Tensor image, Tensor grid, str mode, str padding, bool align_corners) -> Tensor",
    lambda image, grid, *_: image.new_zeros(*image.shape[:2], *grid.shape[1:-1]),
)

# For each frame and state of a CTC alignment, the log-probability of the paths that lead there from `first`.
ctc_arrivals = _define("ctc_arrivals(Tensor emissions, Tensor first, Tensor skips, bool reverse) -> Tensor", _copy)

# A tensor that has been made to require a gradient. The site sets it apart from others with the same values.
leaf = _define("leaf(Tensor x, int site) -> Tensor", _copy)

# What `autograd.grad` returns.
gradients = _define(
    "gradients(Tensor[] results, Tensor[] seeds, Tensor[] sources, bool create_graph) -> Tensor[]",
    lambda _, __, sources, ___: [source.clone() for source in sources],
)

# Stands for the gradient of `result` until autodiff supplies it.
cotangent = _define("cotangent(Tensor result, int site) -> Tensor", _copy)

# The results, whose gradients for the arguments are `gradients`, computed from `cotangents`.
attach = _define(
    "attach(Tensor[] results, Tensor[] cotangents, Tensor[] arguments, Tensor[] gradients) -> Tensor[]",
    lambda results, *_: [result.clone() for result in results],
)

# Matrices with one batch axis. `_compile/lowering/matrices.py` says what these compute.
triangular_solve = _define("triangular_solve(Tensor a, Tensor b, bool upper) -> Tensor", lambda a, b, _: b.clone())
elimination = _define(
    "elimination(Tensor a, bool pivot) -> (Tensor, Tensor, Tensor)",
    lambda a, _: (a.clone(), *(a.new_zeros(a.shape[0], a.shape[axis], dtype=torch.int64) for axis in (2, 1))),
)
exchanges = _define("exchanges(Tensor order, Tensor pivots) -> Tensor", _copy)
reflections = _define(
    "reflections(Tensor a) -> (Tensor, Tensor)",
    lambda a: (a.clone(), a.new_zeros(a.shape[0], a.shape[1] if a.shape[1] <= a.shape[2] else a.shape[2])),
)
rotations = _define("rotations(Tensor a) -> Tensor", lambda a: a.new_zeros(a.shape[0], a.shape[2], a.shape[2]))
# It has no translation, so a model is refused only if it needs them.
vectors_of_svd_or_eigh = _define(
    "vectors_of_svd_or_eigh(Tensor a, SymInt[] shape) -> Tensor", lambda a, shape: a.new_zeros(shape)
)
