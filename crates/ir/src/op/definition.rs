//! What each tensor operation computes. Floats are computed in f64, whatever their dtype.

use super::{Binary, FaultId, Op, matrix};
use crate::{DType, Scalar, Shape};

/// A tensor with its numbers.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Argument<'a> {
    pub shape: &'a Shape,
    pub dtype: DType,
    pub data: &'a [Scalar],
}

impl<'a> Argument<'a> {
    /// Rows repeat, which is how a tensor with fewer of them broadcasts.
    fn row(&self, index: usize) -> &'a [Scalar] {
        &self.data[index % self.shape.rows() * self.shape.width()..][..self.shape.width()]
    }
}

/// The definition of an operation on arguments that suit it, for a result of this shape.
pub fn apply(op: &Op, args: &[Argument], shape: &Shape) -> Result<Vec<Scalar>, FaultId> {
    let (mut result, width) = (Vec::with_capacity(shape.elements()), shape.width());
    let dtype = args.first().map_or(DType::I64, |first| first.dtype);
    for r in 0..shape.rows() {
        let row = |arg: usize| args[arg].row(r).iter().copied();
        match op {
            Op::Constant(number, _) => result.extend((0..width).map(|_| number.scalar)),
            Op::Unary(op) => result.extend(row(0).map(|x| op.on(x, dtype))),
            Op::Binary(op) => {
                result
                    .extend(row(0).cycle().zip(row(1).cycle()).take(width).map(|(a, b)| op.on(a, b, dtype)));
            }
            Op::Select => {
                let triples = row(0).cycle().zip(row(1).cycle().zip(row(2).cycle())).take(width);
                result.extend(triples.map(|(mask, (yes, no))| if mask.float() != 0.0 { yes } else { no }));
            }
            Op::Cast(to) => result.extend(row(0).map(|x| x.cast(dtype, *to))),
            Op::Check(fault) if row(0).any(|holds| holds.float() == 0.0) => return Err(*fault),
            Op::Check(_) | Op::CustomGradient { .. } => result.extend(row(0)),
            Op::Columns(_) => result.extend((0..width as i64).map(Scalar::from)),
            Op::Rearrange(layout) => {
                result.extend((r * width..(r + 1) * width).map(|index| args[0].data[layout.position(index)]));
            }
            Op::MatMul => result.extend(row_times_matrix(args[0].row(r), &args[1], width)),
            &Op::Slice { start, width } => result.extend(&args[0].row(r)[start..start + width]),
            Op::Concat => result.extend((0..args.len()).flat_map(row)),
            Op::Reduce(how) => result.extend(row(0).reduce(|a, b| how.combine().on(a, b, dtype))),
            &Op::RunningSum { is_reversed } => {
                let mut sums = Vec::from_iter(row(0));
                for step in 1..width {
                    let [before, at] =
                        [step - 1, step].map(|at| if is_reversed { width - 1 - at } else { at });
                    sums[at] = Binary::Add.on(sums[before], sums[at], dtype);
                }
                result.extend(sums);
            }
            Op::Matrix(step, which) => return Ok(matrix::apply(step, *which, args)),
            Op::ArgSort => result.extend(sorted_columns(args[0].row(r), dtype)),
            Op::Gather => {
                let element = |index: Scalar| args[0].row(r).get(usize::try_from(index.integer()).ok()?);
                result.extend(row(1).map(|index| element(index).copied().unwrap_or_default()));
            }
            Op::Scatter { how, .. } => {
                let mut columns = vec![how.identity(dtype); width];
                for (x, index) in row(0).zip(row(1)) {
                    if let Some(column) =
                        usize::try_from(index.integer()).ok().and_then(|at| columns.get_mut(at))
                    {
                        *column = how.combine().on(*column, x, dtype);
                    }
                }
                result.extend(columns);
            }
        }
    }
    Ok(result)
}

fn row_times_matrix(row: &[Scalar], matrix: &Argument, width: usize) -> Vec<Scalar> {
    let ([_, k, n], dtype) = (matrix.shape.as_matrix().expect("verified"), matrix.dtype);
    let mut sums = vec![Scalar::default(); width];
    for (i, &x) in row.iter().enumerate() {
        let pairs = sums[i / k * n..].iter_mut().zip(matrix.row(i));
        if dtype.is_integer() {
            pairs.for_each(|(sum, &w)| *sum = Binary::Add.on(*sum, Binary::Mul.on(x, w, dtype), dtype));
        } else {
            pairs.for_each(|(sum, w)| *sum = (sum.float() + x.float() * w.float()).into());
        }
    }
    sums
}

fn sorted_columns(row: &[Scalar], dtype: DType) -> impl Iterator<Item = Scalar> {
    let mut columns = Vec::from_iter(0..row.len());
    if dtype.is_integer() {
        columns.sort_by_key(|&column| dtype.value_of(row[column].integer()));
    } else {
        columns.sort_by(|&a, &b| {
            let (a, b) = (row[a].float(), row[b].float());
            a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        });
    }
    columns.into_iter().map(|column| (column as i64).into())
}
