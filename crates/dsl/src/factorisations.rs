//! Eliminations on small matrices, with a fixed number of operations for each row.
//!
//! They use no matmul, whose operands the precision of a run would round. All arguments have the same leading dimensions.

use wavefold_ir::DType;

use crate::constants::columns;
use crate::discrete::IntTensor;
use crate::tensor::Tensor;

/// The part of a matrix that a triangular solve reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// The diagonal and what lies below it.
    Lower,
    /// The diagonal and what lies above it.
    Upper,
}

/// What Gaussian elimination leaves of a matrix, and of the columns that were joined to it.
pub(crate) struct Echelon {
    /// Upper triangular in the matrix's own columns.
    pub rows: Tensor,
    /// -1 for an odd number of row swaps and otherwise 1, as `[..., 1, 1]` or a scalar.
    pub parity: Tensor,
}

/// Gaussian elimination with partial pivoting, of `[..., size, size + extra]`.
pub(crate) fn eliminate(mut rest: Tensor, size: usize) -> Option<Echelon> {
    let (mut done, mut parity) = (Vec::new(), rest.like(1.0));
    for left in (2..=size).rev() {
        let (shape, width) = (rest.dims()?, rest.width());
        let best = rest.slice(0..1).t().abs().argmax();
        let flat = rest.reshape([&shape[..shape.len() - 2], &[1, left * width]].concat());
        let row = flat.columns_at(Tensor((best * width as i64).0) + columns(width));
        let is_best = (IntTensor::arange(left - 1) + 1).unsqueeze(-1).equals(best);
        let others = is_best.select(rest.narrow(-2, 0..1), rest.narrow(-2, 1..left));
        // Below a pivot of 0 there are only zeros.
        let pivot = row.slice(0..1);
        let factors = others.slice(0..1) / pivot.equals(0.0).select(pivot.like(1.0), pivot);
        rest = others.slice(1..width) - factors * row.slice(1..width);
        parity = best.equals(0).select(parity, -parity);
        done.push(row.pad(-1, size - left, 0, 0.0));
    }
    done.push(rest.pad(-1, size - 1, 0, 0.0));
    Some(Echelon { rows: Tensor::concat_along(-2, done), parity })
}

/// The `x` for which a triangle of `matrix` times `x` is `right`.
pub(crate) fn substitute(matrix: Tensor, mut right: Tensor, triangle: Triangle) -> Tensor {
    let (size, mut solved) = (matrix.width(), Vec::new());
    for left in (0..size).rev() {
        // Which unknown comes next, and which are still open; the same among the rows that `right` has left.
        let (next, open, own, others) = match triangle {
            Triangle::Lower => (size - 1 - left, size - left..size, 0, 1..left + 1),
            Triangle::Upper => (left, 0..left, left, 0..left),
        };
        let column = matrix.slice(next..next + 1);
        let unknown = right.narrow(-2, own..own + 1) / column.narrow(-2, next..next + 1);
        if left > 0 {
            right = right.narrow(-2, others) - column.narrow(-2, open) * unknown;
        }
        solved.push(unknown);
    }
    if triangle == Triangle::Upper {
        solved.reverse();
    }
    Tensor::concat_along(-2, solved)
}

/// The Cholesky factor, from the lower triangle alone. Where a pivot is not positive, its diagonal has NaN.
pub(crate) fn factor_symmetric(mut rest: Tensor) -> Tensor {
    let (size, mut done) = (rest.width(), Vec::new());
    for left in (1..=size).rev() {
        let column = rest.slice(0..1);
        let column = column / column.narrow(-2, 0..1).sqrt();
        if left > 1 {
            let below = column.narrow(-2, 1..left);
            rest = rest.narrow(-2, 1..left).slice(1..left) - below * below.t();
        }
        done.push(column.pad(-2, size - left, 0, 0.0));
    }
    Tensor::concat(done)
}

/// `a` times the transpose of `b`.
pub(crate) fn times_transposed(a: Tensor, b: Tensor) -> Tensor {
    (a.unsqueeze(-2) * b.unsqueeze(-3)).sum(-1)
}

/// The matrix with the identity joined to its rows.
pub(crate) fn beside_identity(matrix: Tensor) -> Tensor {
    Tensor::concat([matrix, Tensor::eye(matrix.width()).filling(matrix.shape(), matrix)])
}

/// The slope of the determinant: the determinant times the transposed inverse.
///
/// That formula stays accurate near a singular matrix (Stewart, "On the adjugate matrix", 1998), so a pivot of 0 is
/// replaced by one as small as a rounding error.
pub(crate) fn cofactors(matrix: Tensor) -> Option<Tensor> {
    let size = matrix.width();
    let Echelon { rows, parity } = eliminate(beside_identity(matrix.t()), size)?;
    let epsilon = if matrix.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let scale = matrix.abs().amax([-2, -1]).unsqueeze(-1);
    let tiny = scale.equals(0.0).select(scale.like(1.0), scale) * Tensor::number(epsilon);
    let upper = rows.slice(0..size);
    let upper = upper + upper.diagonal(0).equals(0.0).select(tiny, tiny.like(0.0)).diag_embed();
    let determinant = upper.diagonal(0).prod(-1).unsqueeze(-1).unsqueeze(-1) * parity;
    Some(substitute(upper, rows.slice(size..2 * size), Triangle::Upper) * determinant)
}
