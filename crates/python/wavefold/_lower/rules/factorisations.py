"""The QR and LU factorisations of small matrices, a column at a time."""

from typing import Any

import torch
from torch import Tensor

from ..._problems import Unsupported
from ..symbolic import check, rule
from .factories import iota
from .gather_scatter import take
from .linear_algebra import MOST_ROWS

aten = torch.ops.aten


def _sizes(matrix: Tensor) -> tuple[int, int]:
    if max(matrix.shape[-2:]) > MOST_ROWS:
        raise Unsupported(f"its matrices may have at most {MOST_ROWS} rows and columns")
    return matrix.shape[-2], matrix.shape[-1]


@rule(aten.linalg_qr)
def _qr(matrix: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """By Householder's reflections, with LAPACK's signs."""
    rows, columns = _sizes(matrix)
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


def _swapped(order: Tensor, at: int, other: Tensor) -> Tensor:
    """With two of its elements exchanged."""
    position = iota(order.shape[-1])
    sources = torch.where(position == at, other, torch.where(position == other, at, position))
    return take(order, -1, sources, is_checked=False)


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """For each row of the factors, the row of the matrix. LAPACK counts its pivots from 1."""
    check((pivots >= 1) & (pivots <= rows), "a pivot of an LU factorisation is out of range")
    order = iota(rows).expand(*pivots.shape[:-1], rows)
    for at in range(pivots.shape[-1]):
        order = _swapped(order, at, pivots[..., at, None].long() - 1)
    return order


@rule(aten.linalg_lu_factor_ex)
def _lu_factor(matrix: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    rows, columns = _sizes(matrix)
    row, column, batch = iota(rows)[:, None], iota(columns), matrix.shape[:-2]
    pivots, info = (
        [matrix.new_zeros(*batch, 0, dtype=torch.int64)],
        matrix.new_zeros(batch, dtype=torch.int64),
    )
    for at in range(min(rows, columns)):
        best = matrix[..., at : rows if pivot else at + 1, at].abs().argmax(-1, keepdim=True) + at
        order = _swapped(iota(rows).expand(*batch, rows), at, best)
        matrix = take(matrix, -2, order[..., None], is_checked=False)
        corner = matrix[..., at, None, at, None]
        factors = torch.where(row > at, matrix[..., at, None], 0) / torch.where(corner == 0, 1, corner)
        eliminated = matrix - factors * torch.where(column > at, matrix[..., at, None, :], 0)
        matrix = torch.where((row > at) & (column == at), factors, eliminated)
        pivots.append(best + 1)
        info = torch.where((info == 0) & (corner[..., 0, 0] == 0), at + 1, info)
    if check_errors:
        check(info == 0, "linalg.lu_factor: a matrix is singular")
    return matrix, torch.cat(pivots, -1), info


@rule(aten.lu_unpack)
def _lu_unpack(packed: Tensor, pivots: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    rows, columns = _sizes(packed)
    rank = min(rows, columns)
    permutation = iota(rows)[:, None] == _row_order(pivots, rows)[..., None, :]
    lower = packed[..., :rank].tril(-1) + torch.eye(rows, rank, dtype=packed.dtype)
    return permutation.to(packed.dtype), lower, packed[..., :rank, :].triu()


rule(aten.linalg_lu)(lambda matrix, pivot=True: _lu_unpack(*_lu_factor(matrix, pivot)[:2]))


@rule(aten.linalg_lu_solve)
def _lu_solve(
    packed: Tensor, pivots: Tensor, right: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(packed, pivots, right.mT, True, not adjoint).mT
    permutation, solve = _lu_unpack(packed, pivots)[0], aten.linalg_solve_triangular
    if adjoint:
        partial = solve(packed.mT, right, upper=False)
        solution: Tensor = permutation @ solve(packed.mT, partial, upper=True, unitriangular=True)
    else:
        partial = solve(packed, permutation.mT @ right, upper=False, unitriangular=True)
        solution = solve(packed, partial, upper=True)
    return solution
