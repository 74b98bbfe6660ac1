"""Solves, factors and determinants of small matrices."""

from typing import Any

import torch
from torch import Tensor

from ..._layout import broadcast_shape
from ..._problems import Unsupported
from ..symbolic import any_rule, check, graph, held_as, node, rule, wrap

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
        (*broadcast_shape([it.shape[:-2] for it in matrices]), *trailing),
        dtype or matrices[0].dtype,
    )
    if matrices[0].numel() == 0:
        return torch.full(shape, int(op in ("det", "detsign")), dtype=dtype)
    return wrap(dtype, graph().add(op, [node(it) for it in matrices], shape, held_as(dtype)))


def _solved(op: str, matrix: Tensor, right: Tensor, is_left: bool = True) -> Tensor:
    """With `is_left` false, the matrix stands on the right of the unknown."""
    if is_left and matrix.is_complex():
        return _solved_as_real(op, matrix, right)
    if is_left:
        return _on_matrices(op, tuple(right.shape[-2:]), matrix, right)
    mirrored = {"solve_lower": "solve_upper", "solve_upper": "solve_lower"}.get(op, op)
    return _solved(mirrored, matrix.mT, right.mT).mT


def _as_real(matrix: Tensor) -> Tensor:
    """Each complex number as a block of 2 by 2, which multiplies as it does."""
    blocks = [
        torch.stack(it, -1).flatten(-2) for it in ([matrix.real, -matrix.imag], [matrix.imag, matrix.real])
    ]
    return torch.stack(blocks, -2).flatten(-3, -2)


def _solved_as_real(op: str, matrix: Tensor, right: Tensor) -> Tensor:
    # The blocks on the diagonal are not triangular.
    matrix = {"solve_lower": torch.tril, "solve_upper": torch.triu}.get(op, torch.clone)(matrix)
    solution = _solved("solve", _as_real(matrix), torch.stack([right.real, right.imag], -2).flatten(-3, -2))
    return torch.complex(*torch.unflatten(solution, -2, (right.shape[-2], 2)).unbind(-2))


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype)


@rule(aten._linalg_check_errors)
def _check_errors(info: Tensor, name: str, is_matrix: bool = True) -> None:
    check(info == 0, f"{name}: a matrix is {'not positive definite' if 'cholesky' in name else 'singular'}")


def _info(op: str, matrix: Tensor, name: str, check_errors: bool) -> Tensor:
    info = _on_matrices(op, (), _as_real(matrix) if matrix.is_complex() else matrix, dtype=torch.int64)
    info = (info + 1) // 2 if matrix.is_complex() else info
    if check_errors:
        _check_errors(info, name)
    return info


@any_rule(aten._linalg_solve_ex)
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


@any_rule(aten.linalg_inv_ex)
def _inverse(matrix: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _solved("solve", matrix, _identity(matrix)), _info(
        "solve_info", matrix, "linalg.inv", check_errors
    )


@any_rule(aten.linalg_solve_triangular)
def _solve_triangular(
    matrix: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    matrix = torch.where(_identity(matrix).bool(), 1, matrix) if unitriangular else matrix
    return _solved("solve_upper" if upper else "solve_lower", matrix, right, left)


@any_rule(aten.triangular_solve)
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


# Newer versions of PyTorch lack it.
if hasattr(aten, "cholesky"):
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


@any_rule(aten.linalg_matrix_exp)
def _matrix_exp(matrix: Tensor) -> Tensor:
    """By scaling and squaring, in float64. Each matrix uses as many of the squarings as its norm needs."""
    exact = matrix.to(torch.promote_types(matrix.dtype, torch.float64))
    norm = exact.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    squarings = (norm * 4).log2().ceil().clamp(min=0)
    check(~(squarings > _SQUARINGS), f"matrix_exp: a matrix has a norm above 2^{_SQUARINGS - 2}")
    scaled, result = exact / squarings.exp2(), _identity(exact)
    for order in range(12 if matrix.dtype == exact.dtype else 8, 0, -1):
        result = _identity(exact) + scaled @ result / order
    for done in range(_SQUARINGS):
        is_needed = squarings > done
        # What is not needed must not overflow, or its gradient would be NaN.
        base = torch.where(is_needed, result, 0)
        result = torch.where(is_needed, base @ base, result)
    return result.to(matrix.dtype)
