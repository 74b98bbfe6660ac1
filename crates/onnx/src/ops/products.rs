//! Matrix products and determinants.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::Binary;

use crate::call::Call;
use crate::context::Context;
use crate::data::{Data, Frame};
use crate::size::{Size, show};
use crate::value::{Value, check_shape, common_dtype};

pub(super) fn matmul(call: &Call) -> Outcome<Value> {
    let (a, b) = (call.ranked(1)?, call.input(1)?);
    let right = if b.rank() == 1 { b.clone().unsqueezed(1) } else { b.clone() };
    let mut product = call.product(&a.clone().with_rank(2), &right)?;
    if a.rank() == 1 {
        product = call.squeezed(&product, product.rank() - 2)?;
    }
    if b.rank() == 1 { call.squeezed(&product, product.rank() - 1) } else { Ok(product) }
}

pub(super) fn gemm(call: &Call) -> Outcome<Value> {
    let side = |index: usize, flag| match call.input(index)? {
        matrix if matrix.rank() != 2 => {
            Err(format!("its input {index} has shape {}, but must be a matrix", show(&matrix.shape())))
        }
        matrix => call.transposed(matrix, if call.flag(flag)? { &[1, 0] } else { &[0, 1] }),
    };
    let product = call.product(&side(0, "transA")?, &side(1, "transB")?)?;
    let (alpha, beta, zero) = (
        call.float_or("alpha", 1.0)?,
        call.float_or("beta", 1.0)?,
        Value::scalar(call.dtype_of(&[0, 1, 2])?, 0.0),
    );
    let addend = call.optional(2).filter(|addend| beta != 0.0 && !addend.is_empty()).unwrap_or(&zero);
    let result = call.zipped(&product, addend, |product, addend| product * alpha + addend * beta)?;
    call.expect_shape("its result with `C`", &result, &product.shape()).map(|()| result)
}

pub(super) fn determinant(call: &Call) -> Outcome<Value> {
    let x = call.ranked(2)?;
    if !x.dtype().is_float() {
        return Err(format!("it needs floats, but has {}", x.dtype()));
    }
    let (rows, columns) = (x.rank() - 2, x.rank() - 1);
    call.agree(&x.size(rows), &x.size(columns))?;
    let result = call.on_tensors(&[x], &[rows, columns], &[1, 1], x.dtype(), |matrix| matrix[0].det())?;
    call.squeezed(&call.squeezed(&result, columns)?, rows)
}

impl Context<'_> {
    /// A value whose dimensions are fixed as one tensor.
    pub fn whole(&self, value: &Value) -> Outcome<Tensor> {
        let lengths: Vec<_> = (0..value.rank()).map(|axis| value.length(axis)).collect::<Outcome<_>>()?;
        self.fitted_as(value, &Frame::dense(&value.shape(), 0)?, &lengths)
    }

    /// The products of matrices in the last two axes.
    pub fn product(&self, a: &Value, b: &Value) -> Outcome<Value> {
        let misfit = || format!("{} cannot be multiplied by {}", show(&a.shape()), show(&b.shape()));
        let dtype = common_dtype([a, b])?;
        if b.rank() < 2 {
            return Err(misfit());
        }
        let rank = a.rank().max(b.rank());
        let (left, right) = (a.clone().with_rank(rank), b.clone().with_rank(rank));
        let (rows, columns) = (rank - 2, rank - 1);
        self.agree(&left.size(columns), &right.size(rows)).map_err(|_| misfit())?;
        // Columns that lie in lists, as a batch does, are the rows of the transposed product.
        if left.as_known().is_some() && right.as_data().is_some_and(|it| !it.frame.levels(columns).is_empty())
        {
            let swapped = |side: &Value| self.with_axis_moved(side, columns, rows);
            return swapped(&self.product(&swapped(&right)?, &swapped(&left)?)?);
        }
        let inner = left.size(columns).length().or(right.size(rows).length());
        let (Some(inner), Some(width)) = (inner, right.size(columns).length()) else {
            // A matrix is a tensor, so along a run-time size the product is a sum of elementwise ones.
            let terms = self.zipped(&left.unsqueezed(rank), &right.unsqueezed(rows), |a, b| a * b)?;
            return self.squeezed(&self.reduced(&terms, &[columns], Binary::Add)?, columns);
        };

        // The right side as a row with an axis of its own for the rows of the left.
        let right = right.unsqueezed(rows);
        let mut shape = self.broadcast(&[left.shape()[..rows].into(), right.shape()[..rows].into()])?;
        shape.extend([left.size(rows), 1.into(), 1.into()]);
        let left = left.unsqueezed(rank);
        let points = [&left, &right].map(|side| side.apart_from(&[columns, rank]));
        let points = Frame::spanning(&shape, &[], &[&points[0], &points[1]])?;
        let framed = |points: &Frame, [inner, width]: [usize; 2]| {
            let sized = |length: usize| Size::from(length as i64);
            points.without(columns, sized(inner)).without(rank, sized(width)).with_row(&[columns, rank])
        };
        let mut frame = framed(&points, [1, width])?;
        check_shape(&frame.shape())?;
        let is_shared = (0..=rows).all(|axis| !right.varies(axis));
        let own = if is_shared { Frame::repeating(&shape) } else { points.clone() };
        let operands = [
            self.fitted(&left, &framed(&points, [inner, 1])?)?,
            self.fitted_as(&right, &framed(&own, [inner, width])?, &[inner, width])?,
        ];
        let product = raw::map_to_one(points.lists.len(), &operands, |pair| Ok(pair[0].matmul(pair[1])))?;
        frame.axes.remove(columns);
        Ok(Data::new(product, frame, dtype).into())
    }
}
