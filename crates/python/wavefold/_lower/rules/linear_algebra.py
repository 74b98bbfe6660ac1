"""Solves, factors and determinants of small matrices."""

from typing import Any

import torch
from torch import Tensor

from ..._problems import Unsupported
from ..symbolic import check, graph, held_as, node, rule, wrap

aten = torch.ops.aten

MOST_ROWS = 64
# A matrix whose norm is below 2^_SQUARINGS / 4 has an accurate exponential, and any other fails the call.
_SQUARINGS = 16


def _on_matrices(
    op: str, trailing: tuple[int, ...], *matrices: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    if matrices[0].shape[-1] > MOST_ROWS:
        raise Unsupported(
            f"its matrices may have at most {MOST_ROWS} rows; work on blocks, or outside the cell"
        )
    shape, dtype = (
        (*torch.broadcast_shapes(*[it.shape[:-2] for it in matrices]), *trailing),
        dtype or matrices[0].dtype,
    )
    if matrices[0].numel() == 0:
        return torch.full(shape, int(op in ("det", "detsign")), dtype=dtype)
    return wrap(dtype, graph().add(op, [node(it) for it in matrices], shape, held_as(dtype)))


def _solved(op: str, matrix: Tensor, right: Tensor, is_left: bool = True) -> Tensor:
    """With `is_left` false, the matrix stands on the right of the unknown."""
    if is_left:
        return _on_matrices(op, tuple(right.shape[-2:]), matrix, right)
    mirrored = {"solve_lower": "solve_upper", "solve_upper": "solve_lower"}.get(op, op)
    return _solved(mirrored, matrix.mT, right.mT).mT


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype)


@rule(aten._linalg_check_errors)
def _check_errors(info: Tensor, name: str, is_matrix: bool = True) -> None:
    check(info == 0, f"{name}: a matrix is {'not positive definite' if 'cholesky' in name else 'singular'}")


def _info(op: str, matrix: Tensor, name: str, check_errors: bool) -> Tensor:
    info = _on_matrices(op, (), matrix, dtype=torch.int64)
    if check_errors:
        _check_errors(info, name)
    return info


@rule(aten._linalg_solve_ex)
def _solve(matrix: Tensor, right: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    is_vector = right.dim() == 1 or right.shape == matrix.shape[:-1]
    solution = (
        _solved("solve", matrix, right[..., None])[..., 0]
        if is_vector
        else _solved("solve", matrix, right, left)
    )
    return (
        solution,
        None,
        None,
        _info("solve_info", matrix if left else matrix.mT, "linalg.solve", check_errors),
    )


@rule(aten.linalg_inv_ex)
def _inverse(matrix: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _solved("solve", matrix, _identity(matrix)), _info(
        "solve_info", matrix, "linalg.inv", check_errors
    )


@rule(aten.linalg_solve_triangular)
def _solve_triangular(
    matrix: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    matrix = torch.where(_identity(matrix).bool(), 1, matrix) if unitriangular else matrix
    return _solved("solve_upper" if upper else "solve_lower", matrix, right, left)


@rule(aten.triangular_solve)
def _triangular_solve(
    right: Tensor, matrix: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    solution = _solve_triangular(
        matrix.mT if transpose else matrix, right, upper != transpose, True, unitriangular
    )
    return solution, matrix.expand(*solution.shape[:-2], -1, -1)


@rule(aten.linalg_cholesky_ex)
def _cholesky(matrix: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    matrix = matrix.mT if upper else matrix
    lower = _on_matrices("cholesky", tuple(matrix.shape[-2:]), matrix)
    return lower.mT if upper else lower, _info("cholesky_info", matrix, "linalg.cholesky", check_errors)


rule(aten.cholesky)(lambda matrix, upper=False: _cholesky(matrix, upper, True)[0])


@rule(aten.cholesky_solve)
def _cholesky_solve(right: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _solved("solve_upper", lower.mT, _solved("solve_lower", lower, right))


rule(aten.cholesky_inverse)(lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper))
rule(aten._linalg_det)(lambda matrix: (_on_matrices("det", (), matrix), None, None))
rule(aten._linalg_slogdet)(
    lambda matrix: (_on_matrices("detsign", (), matrix), _on_matrices("logabsdet", (), matrix), None, None)
)


@rule(aten.linalg_matrix_exp)
def _matrix_exp(matrix: Tensor) -> Tensor:
    """By scaling and squaring, in float64. Each matrix uses as many of the squarings as its norm needs."""
    exact = matrix.double()
    norm = exact.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    squarings = (norm * 4).log2().ceil().clamp(min=0)
    check(~(squarings > _SQUARINGS), f"matrix_exp: a matrix has a norm above 2^{_SQUARINGS - 2}")
    scaled, result = exact / squarings.exp2(), _identity(exact)
    for order in range(12 if matrix.dtype == torch.float64 else 8, 0, -1):
        result = _identity(exact) + scaled @ result / order
    for done in range(_SQUARINGS):
        is_needed = squarings > done
        # What is not needed must not overflow, or its gradient would be NaN.
        base = torch.where(is_needed, result, 0)
        result = torch.where(is_needed, base @ base, result)
    return result.to(matrix.dtype)


@rule(aten.linalg_qr)
def _qr(matrix: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """By Householder's reflections, with LAPACK's signs."""
    rows, columns = matrix.shape[-2:]
    if max(rows, columns) > MOST_ROWS:
        raise Unsupported(f"its matrices may have at most {MOST_ROWS} rows and columns")
    q, r, position = (
        torch.eye(rows, dtype=matrix.dtype).expand(*matrix.shape[:-2], -1, -1),
        matrix,
        torch.arange(rows),
    )
    for at in range(min(rows - 1, columns)):
        pivot, below = r[..., at, at, None], torch.where(position > at, r[..., at], 0)
        is_done = (below == 0).all(-1, keepdim=True)
        squares = torch.where(is_done, 1, pivot * pivot + (below * below).sum(-1, keepdim=True))
        normal = torch.where(position == at, pivot + squares.sqrt().copysign(pivot.detach()), below)
        scaled = torch.where(is_done, 0, normal * (2 / (normal * normal).sum(-1, keepdim=True)))
        r = r - scaled[..., None] * (normal[..., None] * r).sum(-2, keepdim=True)
        q = q - (q * normal[..., None, :]).sum(-1, keepdim=True) * scaled[..., None, :]
    kept = rows if mode == "complete" else min(rows, columns)
    return q[..., :kept], r[..., :kept, :].triu()
