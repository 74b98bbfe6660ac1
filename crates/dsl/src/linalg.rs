//! Solves, inverses, Cholesky factors and determinants of the small matrices in the last two dimensions.

use crate::axes::Keep;
use crate::composite::{at_callers_line, broadcast_shapes, composite, demand};
use crate::discrete::{BoolTensor, IntTensor};
use crate::factorisations::{
    Echelon, Triangle, beside_identity, cofactors, eliminate, factor_symmetric, substitute, times_transposed,
};
use crate::gradient::custom_gradient;
use crate::limits::MAX_MATRIX_SIZE;
use crate::tensor::Tensor;

/// A result of linear algebra that does not fail the call. It means nothing for a matrix that has a bad pivot.
#[derive(Clone, Copy, Debug)]
pub struct Unchecked {
    /// The result.
    pub value: Tensor,
    /// For each matrix, a row that says which pivots are bad.
    is_bad: BoolTensor,
}

impl Unchecked {
    /// For each matrix, the position of its first bad pivot, counted from 1, or else 0: LAPACK's `info`.
    #[track_caller]
    pub fn info(self) -> IntTensor {
        self.is_bad.any(Keep(-1)).select(self.is_bad.first_column() + 1, 0.into()).squeeze(-1)
    }

    #[track_caller]
    fn new(body: impl FnOnce() -> Option<Self>) -> Self {
        at_callers_line(body)
            .unwrap_or(Self { value: Tensor::invalid(), is_bad: BoolTensor(Tensor::invalid().0) })
    }

    #[track_caller]
    fn or_fail(self, message: &str) -> Tensor {
        (!self.is_bad).assert(message);
        self.value
    }
}

impl Tensor {
    /// The `x` for which `self.batch_matmul(x)` is `right`: a vector, or matrices. A call fails if a matrix is singular.
    #[track_caller]
    pub fn solve(self, right: Self) -> Self {
        solve(self, right).or_fail("the matrix of `solve` is singular")
    }

    /// The same for one triangle of the matrix. The rest is not read.
    #[track_caller]
    pub fn solve_triangular(self, right: Self, triangle: Triangle) -> Self {
        solve_triangular(self, right, triangle)
            .or_fail("the matrix of `solve_triangular` has a 0 on its diagonal")
    }

    /// The inverse of each matrix. A call fails if one is singular.
    #[track_caller]
    pub fn inverse(self) -> Self {
        inverse(self).or_fail("the matrix of `inverse` is singular")
    }

    /// The lower triangular `l` for which `l` times its transpose is this symmetric matrix, whose upper triangle is not
    /// read. A call fails unless it is positive definite.
    #[track_caller]
    pub fn cholesky(self) -> Self {
        cholesky(self).or_fail("the matrix of `cholesky` is not positive definite")
    }

    /// The determinant of each matrix.
    #[track_caller]
    pub fn det(self) -> Self {
        composite(|| {
            let matrix = square("det", self)?;
            let value = signed_pivots(matrix)?.prod(-1);
            Some(custom_gradient(value, &[matrix], |d| {
                Vec::from_iter(cofactors(matrix).map(|slope| slope * d.unsqueeze(-1).unsqueeze(-1)))
            }))
        })
    }

    /// The sign of each determinant, and the logarithm of its absolute value: 0 and `-inf` for a singular matrix.
    #[track_caller]
    pub fn slogdet(self) -> (Self, Self) {
        let parts = at_callers_line(|| {
            let matrix = square("slogdet", self)?;
            let pivots = signed_pivots(matrix)?;
            let logarithm = custom_gradient(pivots.abs().log().sum(-1), &[matrix], |d| {
                vec![inverse(matrix).value.t() * d.unsqueeze(-1).unsqueeze(-1)]
            });
            Some((pivots.sign().prod(-1), logarithm))
        });
        parts.unwrap_or((Self::invalid(), Self::invalid()))
    }
}

/// [`Tensor::solve`] without its check.
#[track_caller]
pub fn solve(matrix: Tensor, right: Tensor) -> Unchecked {
    system("solve", matrix, right, |matrix, right| {
        let solved = solve_joined(Tensor::concat([matrix, right]), matrix.width())?;
        let value = custom_gradient(solved.value, &[matrix, right], |d| {
            let Some(back) = solve_joined(Tensor::concat([matrix.t(), d]), matrix.width()) else {
                return Vec::new();
            };
            vec![-times_transposed(back.value, solved.value), back.value]
        });
        Some(Unchecked { value, ..solved })
    })
}

/// [`Tensor::solve_triangular`] without its check.
#[track_caller]
pub fn solve_triangular(matrix: Tensor, right: Tensor, triangle: Triangle) -> Unchecked {
    system("solve_triangular", matrix, right, |matrix, right| {
        let solved = substitute(matrix, right, triangle);
        let value = custom_gradient(solved, &[matrix, right], |d| {
            let is_lower = triangle == Triangle::Lower;
            let back = substitute(matrix.t(), d, if is_lower { Triangle::Upper } else { Triangle::Lower });
            let whole = -times_transposed(back, solved);
            vec![if is_lower { whole.tril(0) } else { whole.triu(0) }, back]
        });
        Some(Unchecked { value, is_bad: matrix.diagonal(0).equals(0.0) })
    })
}

/// [`Tensor::inverse`] without its check.
#[track_caller]
pub fn inverse(matrix: Tensor) -> Unchecked {
    Unchecked::new(|| {
        let matrix = square("inverse", matrix)?;
        let solved = solve_joined(beside_identity(matrix), matrix.width())?;
        let value = custom_gradient(solved.value, &[matrix], |d| {
            vec![-times_transposed(solved.value.t(), times_transposed(solved.value, d))]
        });
        Some(Unchecked { value, ..solved })
    })
}

/// [`Tensor::cholesky`] without its check.
#[track_caller]
pub fn cholesky(matrix: Tensor) -> Unchecked {
    Unchecked::new(|| {
        let matrix = square("cholesky", matrix)?;
        let lower = factor_symmetric(matrix);
        // As in PyTorch, the gradient is that among symmetric matrices.
        let value = custom_gradient(lower, &[matrix], |d| {
            let inner = times_transposed(lower.t(), d.tril(0).t());
            let symmetric = (inner.tril(0) + inner.tril(-1).t()) * 0.5;
            let half = substitute(lower.t(), symmetric, Triangle::Upper);
            vec![substitute(lower.t(), half.t(), Triangle::Upper)]
        });
        Some(Unchecked { value, is_bad: !lower.diagonal(0).greater(0.0) })
    })
}

/// The tensor as floats, if it is made of square matrices within the limit.
fn square(operation: &str, matrix: Tensor) -> Option<Tensor> {
    let is_square = matches!(matrix.dims()?[..], [.., rows, columns] if rows == columns);
    demand(is_square, &format!("`{operation}` needs square matrices"), &[matrix], "give it [..., n, n]")?;
    let rule = format!("`{operation}` has a limit of {MAX_MATRIX_SIZE} rows");
    let remedy = "work on blocks, or do it before the model runs";
    demand(matrix.width() <= MAX_MATRIX_SIZE, &rule, &[matrix], remedy)?;
    Some(matrix.floating())
}

/// Gives both sides of a system one dtype and the same leading dimensions, and a vector on the right one column.
#[track_caller]
fn system(
    operation: &str,
    matrix: Tensor,
    right: Tensor,
    solve: impl FnOnce(Tensor, Tensor) -> Option<Unchecked>,
) -> Unchecked {
    Unchecked::new(|| {
        let (matrix, is_vector) = (square(operation, matrix)?, right.dims()?.len() <= 1);
        let sides = [matrix, if is_vector { right.flatten().unsqueeze(-1) } else { right }];
        let (left_shape, right_shape) = (sides[0].dims()?, sides[1].dims()?);
        let rows = |shape: &[usize]| shape[..shape.len() - 1].to_vec();
        let leading = broadcast_shapes(&rows(&left_shape), &rows(&right_shape));
        let fits = leading.is_some() && rows(&right_shape).last() == left_shape.last();
        let rule = format!("`{operation}` needs [..., n, n], and [n] or [..., n, k]");
        demand(fits, &rule, &[matrix, right], "`unsqueeze(-1)` makes a batch of vectors into columns")?;
        let (leading, dtype) = (leading?, matrix.dtype().promoted(right.dtype()));
        let [matrix, right] =
            sides.map(|x| x.coerced(dtype).broadcast_to([&leading[..], &[x.width()]].concat()));
        let solved = solve(matrix, right)?;
        Some(Unchecked { value: if is_vector { solved.value.squeeze(-1) } else { solved.value }, ..solved })
    })
}

/// Solves the system whose right side is joined to the rows of its matrix.
fn solve_joined(joined: Tensor, size: usize) -> Option<Unchecked> {
    let rows = eliminate(joined, size)?.rows;
    let upper = rows.slice(0..size);
    let value = substitute(upper, rows.slice(size..rows.width()), Triangle::Upper);
    Some(Unchecked { value, is_bad: upper.diagonal(0).equals(0.0) })
}

/// A row whose product is the determinant.
fn signed_pivots(matrix: Tensor) -> Option<Tensor> {
    let Echelon { rows, parity } = eliminate(matrix, matrix.width())?;
    let is_first = IntTensor::arange(matrix.width()).equals(0);
    Some(is_first.select(rows * parity, rows).diagonal(0))
}
