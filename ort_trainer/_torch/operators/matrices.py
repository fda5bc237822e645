"""Triangular systems, LU and Cholesky factors, inverses, determinants and the matrix exponential.

Where PyTorch raises, on a matrix that is singular or not positive definite, the result is not finite.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._graph import DOMAIN
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.emitting import emit

aten = torch.ops.aten

# The graph loops over rows, which for larger matrices takes seconds where LAPACK takes milliseconds.
_MAX_ROWS = 512
# The exponential is a Taylor series of a matrix that is halved so often, and is then squared as often.
_HALVINGS = 20
_PLAIN_SQUARINGS = 6
_TAYLOR_TERMS = 10


def require_small(size: Any, limit: int = _MAX_ROWS) -> None:
    if size > limit:
        raise NotImplementedError(f"this linear algebra is built for matrices of up to {limit} rows")


def in_one_batch(marker: Any, tensors: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    """Calls a marker that takes one batch axis on matrices that have any number of the same ones."""
    batch = tensors[0].shape[:-2]
    results = marker(*(x.reshape(math.prod(batch), *x.shape[-2:]) for x in tensors), *settings)
    return [y.view((*batch, *y.shape[1:])) for y in ([results] if isinstance(results, Tensor) else results)]


def identity(size: Any, like: Tensor, columns: Any = None) -> Tensor:
    return (torch.arange(size).unsqueeze(1) == torch.arange(size if columns is None else columns)).to(like.dtype)


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def holds_vectors(b: Tensor, a: Tensor) -> bool:
    """Tells how PyTorch reads the right side of a system with the matrices `a`."""
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


def with_gradient_of(value: Tensor, formula: Tensor) -> Tensor:
    return markers.stop(value) + (formula - markers.stop(formula))


def mirrored(x: Tensor, *, upper: bool) -> Tensor:
    """Returns the symmetric matrix of one triangle. As in PyTorch, both triangles share its gradient."""
    lower = (x.mT if upper else x).tril()
    return with_gradient_of(lower + lower.tril(-1).mT, (x + x.mT) / 2) if x.requires_grad else lower + lower.tril(-1).mT


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    size = a.shape[-1]
    require_small(size)
    if unitriangular:
        a = (a.triu(1) if upper else a.tril(-1)) + identity(size, a)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    operands = [a.expand(*batch, size, size), b.expand(*batch, size, b.shape[-1])]
    return in_one_batch(markers.triangular_solve, operands, upper)[0]


def _old_solve_triangular(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1)


def _first_failure(fails: Tensor) -> Tensor:
    """Returns LAPACK's `info`: 0, or the first position that fails, from 1."""
    passed = (fails.cumsum(-1) == 0).sum(-1)
    return ((passed + 1) * (passed < fails.shape[-1])).int()


def _permutation(order: Tensor, like: Tensor) -> Tensor:
    return (torch.arange(order.shape[-1]).unsqueeze(1) == order.unsqueeze(-2)).to(like.dtype)


def _eliminated(a: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Returns L and U in one matrix, LAPACK's pivots, and the permutation P for which the matrix is P L U."""
    rows, columns = a.shape[-2:]
    require_small(rows)
    if rows > columns:  # only square matrices have a gradient rule
        _, pivots, order = in_one_batch(markers.elimination, [markers.stop(a)], pivot)
        top, rest = (_permutation(order, a).mT @ a).split_with_sizes([columns, rows - columns], -2)
        square = in_one_batch(markers.elimination, [top], False)[0]
        factors = torch.cat([square, solve_triangular(square, rest, upper=True, left=False)], -2)
        return factors, (pivots + 1).int(), _permutation(order, a)
    factors, pivots, order = in_one_batch(markers.elimination, [a.narrow(-1, 0, rows)], pivot)
    permutation = _permutation(order, a)
    if rows < columns:
        rest = permutation.mT @ a.narrow(-1, rows, columns - rows)
        factors = torch.cat([factors, solve_triangular(factors, rest, upper=False, unitriangular=True)], -1)
    return factors, (pivots + 1).int(), permutation


def _triangles(factors: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = factors.shape[-2:]
    rank = min(rows, columns)
    return factors.narrow(-1, 0, rank).tril(-1) + identity(rows, factors, rank), factors.narrow(-2, 0, rank).triu()


def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, _ = _eliminated(a, pivot)
    return factors, pivots, _first_failure(diagonal(factors) == 0)


def _lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    factors, _, permutation = _eliminated(a, pivot)
    return permutation if pivot else a.new_zeros(0), *_triangles(factors)


def _permutation_of_pivots(factors: Tensor, pivots: Tensor) -> Tensor:
    rows = factors.shape[-2]
    start = torch.arange(rows).expand(*pivots.shape[:-1], 1, rows)
    (order,) = in_one_batch(markers.exchanges, [start, pivots.unsqueeze(-2).long() - 1])
    return _permutation(order.squeeze(-2), factors)


def _lu_unpack(factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    nothing = factors.new_zeros(0)
    permutation = _permutation_of_pivots(factors, pivots) if unpack_pivots else nothing
    return permutation, *(_triangles(factors) if unpack_data else (nothing, nothing))


def _solved(factors: Tensor, permutation: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _solved(factors, permutation, b.mT, adjoint=not adjoint).mT
    if adjoint:
        half = solve_triangular(factors.mT, b, upper=False)
        return permutation @ solve_triangular(factors.mT, half, upper=True, unitriangular=True)
    half = solve_triangular(factors, permutation.mT @ b, upper=False, unitriangular=True)
    return solve_triangular(factors, half, upper=True)


def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, **options: bool) -> Tensor:
    return _solved(factors, _permutation_of_pivots(factors, pivots), b, **options)


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    is_vector = holds_vectors(b, a)
    factors, pivots, permutation = _eliminated(a)
    x = _solved(factors, permutation, b.unsqueeze(-1) if is_vector else b, left)
    return x.squeeze(-1) if is_vector else x, factors, pivots, _first_failure(diagonal(factors) == 0)


def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    inverse, _, _, info = _solve(a, identity(a.shape[-1], a).expand(a.shape))
    return inverse, info


def _sign_of(pivots: Tensor, like: Tensor) -> Tensor:
    exchanges = (pivots - 1 != torch.arange(pivots.shape[-1])).sum(-1)
    return (1 - exchanges % 2 * 2).to(like.dtype)


def _determinant(a: Tensor) -> Tensor:
    size = a.shape[-1]
    # These formulas are quicker, and have a gradient at a singular matrix too.
    if isinstance(size, int) and size == 2:
        first, second, third, fourth = a.flatten(-2).unbind(-1)
        return first * fourth - second * third
    if isinstance(size, int) and size == 3:
        first, second, third = a.unbind(-2)
        return (first * torch.linalg.cross(second, third)).sum(-1)
    factors, pivots, _ = _eliminated(a)
    return diagonal(factors).prod(-1) * _sign_of(pivots, a)


def _signed_log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    factors, pivots, _ = _eliminated(a)
    sign = markers.stop(diagonal(factors)).sign().float().prod(-1) * _sign_of(pivots, a)
    return sign, diagonal(factors).abs().log().sum(-1), factors, pivots


def _log_determinant(a: Tensor) -> Tensor:
    sign, size, _, _ = _signed_log_determinant(a)
    return size.masked_fill(sign < 0, math.nan)


def cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factors, _, _ = _eliminated(mirrored(a, upper=upper), pivot=False)
    squares = diagonal(factors)
    roots = squares.masked_fill(squares == 0, math.nan).sqrt()
    lower = (_triangles(factors)[0] * roots.unsqueeze(-2)).tril()
    return lower.mT if upper else lower, _first_failure(~(squares > 0))


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    triangle = markers.stop(lower).tril()
    x = solve_triangular(triangle.mT, solve_triangular(triangle, b, upper=False), upper=True)
    if not factor.requires_grad:
        return x
    # PyTorch differentiates the product of the whole matrices, although it reads one triangle.
    change = lower @ lower.mT - markers.stop(lower @ lower.mT)
    for _ in range(2):  # each round makes one more derivative right
        x = solve_triangular(triangle.mT, solve_triangular(triangle, b - change @ x, upper=False), upper=True)
    return x


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(identity(factor.shape[-1], factor), factor, upper)


def _exponential(a: Tensor) -> Tensor:
    small = a.double() / 2**_HALVINGS
    unit = identity(a.shape[-1], small)
    excess = small / _TAYLOR_TERMS  # of the result over the identity, which would round it away
    for term in range(_TAYLOR_TERMS - 1, 0, -1):
        excess = (small + small @ excess) / term
    for _ in range(_HALVINGS - _PLAIN_SQUARINGS):
        excess = 2 * excess + excess @ excess
    result = functools.reduce(lambda x, _: x @ x, range(_PLAIN_SQUARINGS), unit + excess)
    is_too_large = (small.abs().sum(-1, keepdim=True) > 0.25).any(-2, keepdim=True)
    return result.masked_fill(is_too_large, math.nan).to(a.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linalg_solve_triangular.default: solve_triangular,
    aten.triangular_solve.default: _old_solve_triangular,
    aten.linalg_lu_factor_ex.default: _lu_factor,
    aten.linalg_lu.default: _lu,
    aten.lu_unpack.default: _lu_unpack,
    aten.linalg_lu_solve.default: _lu_solve,
    aten._linalg_solve_ex.default: _solve,
    aten.linalg_inv_ex.default: _inverse,
    **dict.fromkeys((aten.linalg_det.default, aten.det.default), _determinant),
    aten._linalg_slogdet.default: _signed_log_determinant,
    aten.logdet.default: _log_determinant,
    aten.linalg_cholesky_ex.default: cholesky,
    aten.cholesky_solve.default: _cholesky_solve,
    aten.cholesky_inverse.default: _cholesky_inverse,
    aten.linalg_matrix_exp.default: _exponential,
}
if hasattr(aten, "cholesky"):  # PyTorch 2.16 has removed it
    DECOMPOSITIONS[aten.cholesky.default] = lambda a, upper=False: cholesky(a, upper)[0]

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    markers.triangular_solve: lambda a, b, upper: emit(DOMAIN, "TriangularSolve", [a, b], {"upper": int(upper)}),
    markers.elimination: lambda a, pivot: emit(DOMAIN, "Elimination", [a], {"pivot": int(pivot)}, outputs=3),
    markers.exchanges: lambda order, pivots: emit(DOMAIN, "Exchanges", [order, pivots]),
}
