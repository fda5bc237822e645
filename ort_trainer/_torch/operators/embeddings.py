"""The options of embeddings that go by all ids of a batch: `scale_grad_by_freq` and `max_norm`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.probing import probe

aten = torch.ops.aten


def _counts(table: Tensor, ids: Tensor) -> Tensor:
    """Returns how often each row of the table is looked up."""
    ids = ids.flatten().long()
    return ids.new_zeros(table.shape[0]).scatter_add(0, ids, torch.ones_like(ids))


def _with_divided_gradient(rows: Tensor, divisors: Tensor) -> Tensor:
    fixed: Tensor = markers.stop(rows)
    return fixed + (rows - fixed) / divisors.unsqueeze(-1)


def _embedding(
    table: Tensor, ids: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    if not scale_grad_by_freq:
        return NotImplemented
    return _with_divided_gradient(torch.embedding(table, ids, padding_idx), _counts(table, ids)[ids.long()])


@probe
def _bags_take_other_counts() -> bool:
    """Tells whether `embedding_bag` divides the k-th distinct id's gradient by the count of the k-th sorted id."""
    table = torch.zeros(2, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    ids = torch.tensor([[0, 0, 1]], device="cpu")
    bag = torch.nn.functional.embedding_bag(ids, table, scale_grad_by_freq=True, mode="sum")
    return bool(torch.autograd.grad(bag.sum(), table)[0][1] != 1)


def rows_for_bags(table: Tensor, ids: Tensor, scale_grad_by_freq: bool) -> Tensor:
    """Looks up a vector of ids, with the gradient that PyTorch's `embedding_bag` gives them on the CPU."""
    if not scale_grad_by_freq or not _bags_take_other_counts():
        return torch.embedding(table, ids, -1, scale_grad_by_freq)
    ids = ids.long()
    counts = _counts(table, ids)
    ranks = (counts > 0).cumsum(0) - 1
    return _with_divided_gradient(torch.embedding(table, ids), counts[ids.sort().values[ranks[ids]]])


def _renormalized(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, norm_type, 1)
    is_cut = (_counts(table, ids) > 0) & (norms > max_norm)
    return table * torch.where(is_cut, max_norm / (norms + 1e-7), 1.0).unsqueeze(1)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.embedding.default: _embedding,
    aten.embedding_renorm.default: _renormalized,
}
