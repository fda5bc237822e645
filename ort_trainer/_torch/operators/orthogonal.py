"""QR, singular values, symmetric eigenvalues, pseudo-inverses and least squares.

Singular vectors and eigenvectors are left out. LAPACK's signs for them follow no rule that a graph could keep.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._graph import DOMAIN
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.emitting import emit
from ort_trainer._torch.operators.matrices import (
    cholesky,
    diagonal,
    holds_vectors,
    identity,
    in_one_batch,
    mirrored,
    require_small,
    solve_triangular,
    with_gradient_of,
)

aten = torch.ops.aten

_MAX_ROTATED_ROWS = 128  # Jacobi's method takes some ten times as many rounds as there are rows


def _reflected(packed: Tensor, scales: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
    """Multiplies by the product of Householder reflections, as LAPACK stores them below a diagonal."""
    count = scales.shape[-1]
    vectors = packed.narrow(-1, 0, count).tril(-1) + identity(packed.shape[-2], packed, count)
    scales = scales.unsqueeze(-1)
    coupling = vectors.mT @ vectors * scales
    return x - vectors @ solve_triangular(coupling, vectors.mT @ x * scales, upper=not transpose, unitriangular=True)


def _householder_product(packed: Tensor, scales: Tensor) -> Tensor:
    return _reflected(packed, scales, identity(packed.shape[-2], packed, packed.shape[-1]))


def _multiplied_by_q(packed: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    return _reflected(packed, scales, x, transpose) if left else _reflected(packed, scales, x.mT, not transpose).mT


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    rows, columns = a.shape[-2:]
    rank = rows if rows <= columns else columns
    require_small(rank)
    packed, scales = in_one_batch(markers.reflections, [markers.stop(a)])
    kept = rows if mode == "complete" else rank
    r = packed.narrow(-2, 0, kept).triu()
    if mode == "r":
        return a.new_zeros(0), r
    q = _reflected(packed, scales, identity(rows, a, kept))
    if not a.requires_grad or kept > rank:
        return q, r
    # These are the factors of any matrix near this one, so they have the derivatives.
    nearly_q = solve_triangular(r.narrow(-1, 0, rank), a.narrow(-1, 0, rank), upper=True, left=False)
    correction, _ = cholesky(nearly_q.mT @ nearly_q, upper=True)
    q = with_gradient_of(q, solve_triangular(correction, nearly_q, upper=True, left=False))
    return q, with_gradient_of(r, (q.mT @ a).triu())


def _right_vectors(a: Tensor) -> Tensor:
    """Returns the right singular vectors of a float64 matrix as columns, in any order and with no gradient."""
    require_small(a.shape[-1], _MAX_ROTATED_ROWS)
    a = markers.stop(a)
    size = a.abs().sum((-2, -1), keepdim=True)
    return in_one_batch(markers.rotations, [a / size.masked_fill(size == 0, 1)])[0]


def _column_norms(a: Tensor) -> Tensor:
    """Older runtimes have no ReduceL2 in float64."""
    squares = (a * a).sum(-2)
    return squares.masked_fill(squares == 0, 1).sqrt() * (squares != 0)


def _singular_values(a: Tensor) -> Tensor:
    tall = (a if a.shape[-2] >= a.shape[-1] else a.mT).double()
    values = _column_norms(tall @ _right_vectors(tall))
    # For a matrix of zeros, PyTorch's gradient is that of LAPACK's vectors, which are the identity's.
    values = torch.where((values == 0).all(-1, keepdim=True), diagonal(tall), values)
    return values.sort(-1, descending=True).values.to(a.dtype)


def _eigh(a: Tensor, triangle: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    symmetric = mirrored(a.double(), upper=triangle.upper() == "U")
    # Without negative eigenvalues, its singular vectors are its eigenvectors.
    shift = symmetric.square().sum((-2, -1), keepdim=True).sqrt()
    vectors = _right_vectors(symmetric + shift * identity(a.shape[-1], symmetric))
    values = (vectors * (symmetric @ vectors)).sum(-2).sort(-1).values.to(a.dtype)
    return values, markers.vectors_of_svd_or_eigh(a, a.shape) if compute_v else a.new_zeros(0)


def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> tuple[Tensor, ...]:
    values = _singular_values(a)
    if not compute_uv:
        return a.new_zeros(0), values, a.new_zeros(0)
    *batch, rows, columns = a.shape
    left = markers.vectors_of_svd_or_eigh(a, [*batch, rows, rows if full_matrices else values.shape[-1]])
    right = markers.vectors_of_svd_or_eigh(a, [*batch, columns if full_matrices else values.shape[-1], columns])
    return left, values, right


def _inverse_and_rank(a: Tensor, atol: Any, rtol: Any, hermitian: bool = False) -> tuple[Tensor, Tensor]:
    if a.shape[-2] < a.shape[-1]:
        inverse, rank = _inverse_and_rank(a.mT, atol, rtol)
        return inverse.mT, rank
    fixed = markers.stop(a).double()
    read = mirrored(fixed, upper=False) if hermitian else fixed
    right = _right_vectors(read)
    scaled_left = read @ right
    values = _column_norms(scaled_left)
    largest = torch.nn.functional.pad(values, (1, 0)).amax(-1)
    is_dropped = values <= (largest * rtol).clamp(min=atol).unsqueeze(-1)
    inverse = (right / (values * values).masked_fill(is_dropped, torch.inf).unsqueeze(-2)) @ scaled_left.mT
    if a.requires_grad:  # the derivative at constant rank, by Golub and Pereyra
        change = a.double() - fixed
        outward = inverse @ inverse.mT @ change.mT
        inward = change.mT @ inverse.mT @ inverse
        slope = outward - outward @ fixed @ inverse + inward - inverse @ fixed @ inward - inverse @ change @ inverse
        inverse = inverse + slope
    return inverse.to(a.dtype), (~is_dropped).sum(-1)


def _default_rtol(a: Tensor) -> Any:
    return torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])


def _pseudo_inverse(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if rtol is None:
        rtol = _default_rtol(a) if atol is None else (atol <= 0) * _default_rtol(a)
    return _inverse_and_rank(a, 0.0 if atol is None else atol, rtol, hermitian)[0]


def _least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    is_vector = holds_vectors(b, a)
    targets = b.unsqueeze(-1) if is_vector else b
    rtol = _default_rtol(a) if rcond is None else rcond if rcond >= 0 else torch.finfo(a.dtype).eps / 2
    inverse, rank = _inverse_and_rank(a, 0.0, 0.0 if driver == "gels" else rtol)
    x = inverse @ targets
    has_residuals = driver not in (None, "gelsy") and a.shape[-2] > a.shape[-1]
    return (
        x.squeeze(-1) if is_vector else x,
        (a @ x - targets).square().sum(-2) if has_residuals else a.new_zeros(0),
        rank.new_zeros(0) if driver == "gels" else rank,
        _singular_values(markers.stop(a)) if driver in ("gelsd", "gelss") else a.new_zeros(0),
    )


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linalg_householder_product.default: _householder_product,
    aten.ormqr.default: _multiplied_by_q,
    aten.linalg_qr.default: _qr,
    aten._linalg_svd.default: _svd,
    aten._linalg_eigh.default: _eigh,
    aten.linalg_pinv.atol_rtol_tensor: _pseudo_inverse,
    aten.linalg_lstsq.default: _least_squares,
}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    markers.reflections: lambda a: emit(DOMAIN, "Reflections", [a], outputs=2),
    markers.rotations: lambda a: emit(DOMAIN, "Rotations", [a]),
}
