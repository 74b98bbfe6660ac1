//! The tensor operations that every level shares, with their rules for shapes and dtypes.

mod definition;
mod elementwise;
mod layout;
mod matrix;
mod special;

use std::fmt;

pub use self::definition::{Argument, apply};
pub use self::elementwise::{Binary, Unary};
pub use self::layout::Layout;
pub use self::matrix::{Decay, Feedback, MatrixOperand, MatrixResult, MatrixStep};
use crate::{DType, Number, Scalar, Shape, id, join};

id!(
    /// A way in which the numbers of a call can be wrong.
    FaultId, "fault"
);
id!(
    /// A gradient that the user has written.
    GradientRuleId, "rule"
);

/// How several numbers collapse to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Max,
}

impl Reduction {
    /// The function that combines two partial results.
    pub fn combine(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Max,
        }
    }

    /// The result for no numbers.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Max if !dtype.is_integer() => f64::NEG_INFINITY.into(),
            Self::Max if dtype.is_signed() => (-1i64 << (8 * dtype.bytes() - 1)).into(),
            Self::Sum | Self::Max => Scalar::default(),
        }
    }
}

/// An operation on tensors. Its arguments are kept beside it, in the ids of the level that uses it.
///
/// Those that mix elements do so within rows. Work along another dimension is written with a `Rearrange` on each side.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Op {
    /// A tensor filled with one number.
    Constant(Number, Shape),
    /// Elementwise.
    Unary(Unary),
    /// Elementwise. A width of 1 repeats along the row, and missing leading dimensions repeat the tensor.
    Binary(Binary),
    /// The second argument where the first is not 0, and otherwise the third. They repeat as for `Binary`.
    Select,
    /// Elementwise, as [`Scalar::cast`] defines it.
    Cast(DType),
    /// The argument itself. A call fails if any element is 0, whether or not the result is used.
    Check(FaultId),
    /// A row of this width that counts from 0, in `I64`.
    Columns(usize),
    /// Elements of the argument in another order: any reshape, transpose, slice, broadcast or window.
    Rearrange(Layout),
    /// Rows times a `[k, n]` matrix, or times the block-diagonal matrix of `[blocks, k, n]`.
    MatMul,
    /// Some consecutive columns of each row.
    Slice {
        /// The first column.
        start: usize,
        /// The number of columns.
        width: usize,
    },
    /// Rows joined end to end.
    Concat,
    /// Each row reduced to a row of width 1.
    Reduce(Reduction),
    /// Each element plus all before it in its row.
    RunningSum {
        /// Whether it is all after it instead.
        is_reversed: bool,
    },
    /// The columns of each row from its least element to its largest, in `I64`. Ties keep their order, and NaN is largest.
    ArgSort,
    /// The columns of the first argument that the second names in `I64`, or 0 where there is none. Either side repeats
    /// if it lacks leading dimensions.
    Gather,
    /// Rows in which each element of the first argument goes to the column that the second names in `I64`, if there is
    /// one. The second repeats if it lacks leading dimensions. Sums are in a fixed order.
    Scatter {
        /// How the elements that meet in one column are combined.
        how: Reduction,
        /// The number of columns.
        width: usize,
    },
    /// The first argument, whose gradient a rule sends to the `inputs` arguments after it. The rule may read any argument.
    /// Only a Program has it.
    #[allow(missing_docs)]
    CustomGradient { rule: GradientRuleId, inputs: usize },
    /// One result of a matrix state's step, in f32. Only a program that was rewritten to run in chunks has it.
    Matrix(MatrixStep, MatrixResult),
}

impl Op {
    /// The shape of the result, or the rule that these arguments break.
    pub fn result_shape(&self, args: &[&Shape]) -> Result<Shape, String> {
        match (self, args) {
            (Self::Constant(_, shape), []) => Ok(shape.clone()),
            (Self::Unary(_) | Self::Cast(_) | Self::Check(_), [x]) => Ok((*x).clone()),
            (Self::CustomGradient { inputs, .. }, [x, rest @ ..]) if *inputs <= rest.len() => {
                Ok((*x).clone())
            }
            (Self::Matrix(step, result), _) => step.result_shape(*result, args),
            (Self::Columns(width), []) => Ok(Shape(vec![*width])),
            (Self::Rearrange(layout), [x]) if layout.lies_within(x) => Ok(layout.shape()),
            (Self::Binary(_), [_, _]) | (Self::Select, [_, _, _]) => {
                args.iter().try_fold(Shape::default(), |a, b| broadcast(&a, b)).ok_or_else(|| {
                    format!(
                        "`{self}` needs equal widths, or a width of 1, and leading dimensions that end alike"
                    )
                })
            }
            (Self::MatMul, [x, matrix]) => match matrix.as_matrix() {
                Some([blocks, k, n]) if !x.0.is_empty() && x.width() == blocks * k => {
                    Ok(x.with_width(blocks * n))
                }
                Some(_) => Err("`matmul` needs as many columns on its left as its matrix has rows".into()),
                None => Err("`matmul` needs a matrix [k, n] or blocks [heads, k, n] on its right".into()),
            },
            (&Self::Slice { start, width }, [x]) => {
                let fits = !x.0.is_empty() && width > 0 && start.saturating_add(width) <= x.width();
                fits.then(|| x.with_width(width)).ok_or_else(|| "a slice must lie within the row".into())
            }
            (Self::Concat, [first, ..]) if args.iter().all(|x| x.leading() == first.leading()) => {
                Ok(first.with_width(args.iter().map(|x| x.width()).sum()))
            }
            (Self::Concat, _) => {
                Err("`concat` needs at least one tensor, and equal leading dimensions".into())
            }
            (Self::Reduce(_) | Self::RunningSum { .. } | Self::ArgSort, [x]) if x.0.is_empty() => {
                Err(format!("`{self}` needs a row, not a scalar"))
            }
            (Self::Reduce(_), [x]) => Ok(x.with_width(1)),
            (Self::RunningSum { .. } | Self::ArgSort, [x]) => Ok((*x).clone()),
            (Self::Gather, [x, index]) => broadcast(&x.with_width(1), &index.with_width(index.width()))
                .ok_or_else(|| "`gather` needs leading dimensions that end alike".into()),
            (&Self::Scatter { width, .. }, [x, index]) => {
                let fits = width > 0 && x.width() == index.width() && x.leading().ends_with(index.leading());
                fits.then(|| x.with_width(width))
                    .ok_or_else(|| "`scatter` needs an index for each element".into())
            }
            _ => Err(format!("`{self}` cannot take these {} arguments", args.len())),
        }
    }

    /// The dtype of the result, or the rule that these arguments break. Their number has been checked with their shapes.
    ///
    /// Numbers that meet must be [computed](DType::computed_as) alike.
    pub fn result_dtype(&self, args: &[DType]) -> Result<DType, String> {
        let refusal = || format!("`{self}` cannot take {}", join(args, " and "));
        let only_if = |holds: bool, dtype: DType| if holds { Ok(dtype) } else { Err(refusal()) };
        let common = |args: &[DType]| {
            let are_alike = args.iter().all(|arg| arg.computed_as() == args[0].computed_as());
            only_if(are_alike, args.iter().copied().fold(args[0], DType::promoted))
        };
        let counted = |dtype: DType| if dtype == DType::Bool { DType::F32 } else { dtype };
        let is_mask = |dtype: DType| dtype.computed_as() == DType::F32;
        match self {
            Self::Constant(number, _) => Ok(number.dtype),
            Self::Cast(dtype) => Ok(*dtype),
            Self::Columns(_) | Self::ArgSort => Ok(DType::I64),
            Self::Unary(Unary::Detach)
            | Self::CustomGradient { .. }
            | Self::Rearrange(_)
            | Self::Slice { .. }
            | Self::Reduce(Reduction::Max) => Ok(args[0]),
            Self::Unary(op) => only_if(op.takes(args[0]), counted(args[0])),
            Self::Binary(op) => {
                let dtype = common(args)?;
                only_if(op.takes(dtype), if op.is_comparison() { DType::Bool } else { counted(dtype) })
            }
            Self::Select => only_if(is_mask(args[0]), common(&args[1..])?),
            Self::Check(_) => only_if(is_mask(args[0]), args[0]),
            Self::Concat => common(args),
            Self::Matrix(..) => only_if(args.iter().all(|arg| arg.computed_as() == DType::F32), DType::F32),
            Self::MatMul | Self::Reduce(Reduction::Sum) | Self::RunningSum { .. } => {
                common(args).map(counted)
            }
            Self::Gather => only_if(args[1] == DType::I64, args[0]),
            Self::Scatter { .. } => only_if(args[1] == DType::I64, counted(args[0])),
        }
    }

    /// Whether each element of the result needs only the same element of each argument.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_) | Self::Check(_))
    }

    /// Whether it takes the elements of a tensor of this shape, all of them and in their order.
    pub fn is_reshape_of(&self, shape: &Shape) -> bool {
        matches!(self, Self::Rearrange(layout) if layout.takes_same(&Layout::dense(shape)))
    }

    /// The operation's short name, without parameters.
    pub fn name(&self) -> String {
        match self {
            Self::Constant(..) => "constant".into(),
            Self::Unary(op) => format!("{op:?}").to_lowercase(),
            Self::Binary(op) => format!("{op:?}").to_lowercase(),
            Self::Select => "select".into(),
            Self::Cast(_) => "cast".into(),
            Self::Check(_) => "check".into(),
            Self::Columns(_) => "columns".into(),
            Self::Rearrange(_) => "rearrange".into(),
            Self::MatMul => "matmul".into(),
            Self::Slice { .. } => "slice".into(),
            Self::Concat => "concat".into(),
            Self::Reduce(op) => format!("row_{op:?}").to_lowercase(),
            Self::RunningSum { .. } => "running_sum".into(),
            Self::ArgSort => "argsort".into(),
            Self::Gather => "gather".into(),
            Self::Scatter { how, .. } => format!("scatter_{how:?}").to_lowercase(),
            Self::CustomGradient { .. } => "custom_gradient".into(),
            Self::Matrix(_, result) => result.to_string(),
        }
    }
}

fn broadcast(a: &Shape, b: &Shape) -> Option<Shape> {
    let (long, short) = if a.0.len() >= b.0.len() { (a, b) } else { (b, a) };
    let widths_agree = a.width() == b.width() || a.width() == 1 || b.width() == 1;
    (widths_agree && long.leading().ends_with(short.leading()))
        .then(|| if long.0.is_empty() { long.clone() } else { long.with_width(a.width().max(b.width())) })
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(number, _) => write!(f, "constant {number}"),
            Self::Cast(dtype) => write!(f, "cast to {dtype}"),
            Self::Slice { start, width } => write!(f, "slice {start}..{}", start + width),
            Self::RunningSum { is_reversed: true } => f.write_str("running_sum from the end"),
            Self::Matrix(step, result @ MatrixResult::Before) => write!(f, "{result} ({step})"),
            Self::CustomGradient { rule, .. } => write!(f, "custom_gradient by {rule}"),
            Self::Rearrange(Layout { start, dimensions }) => {
                write!(
                    f,
                    "rearrange from {start} by [{}]",
                    join(dimensions.iter().map(|(_, stride)| stride), ", ")
                )
            }
            _ => f.write_str(&self.name()),
        }
    }
}
