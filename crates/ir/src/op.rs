//! The tensor operations that every level shares, with their shape rules.

use std::fmt;
use std::ops::Range;

use crate::{Shape, join};

/// A finite constant, compared by its bits so that operations can be hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Number(u64);

impl Number {
    /// Wraps a value.
    pub fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    /// The value.
    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// A function of each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Sigmoid,
    Tanh,
    Exp,
    Log,
    Sqrt,
    Rsqrt,
    Expm1,
    Log1p,
    Erf,
    Floor,
    /// The element itself, through which no gradient passes. Only a Program has it.
    Detach,
}

impl Unary {
    /// The function's definition.
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Tanh => x.tanh(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Sqrt => x.sqrt(),
            Self::Rsqrt => 1.0 / x.sqrt(),
            Self::Expm1 => x.exp_m1(),
            Self::Log1p => x.ln_1p(),
            Self::Erf => libm::erf(x),
            Self::Floor => x.floor(),
            Self::Detach => x,
        }
    }
}

/// A function of two elements. `Max` and `Min` pass a NaN on. A comparison gives 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    Pow,
    Less,
    Equal,
    /// A multiple of 2^-24 in [0, 1) that looks random, and depends only on the two numbers as `f32`.
    Hash,
}

impl Binary {
    /// The function's definition.
    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Pow => a.powf(b),
            Self::Less => f64::from(a < b),
            Self::Equal => f64::from(a == b),
            Self::Hash => f64::from(mix(mix(0x9e37_79b9, a), b) >> 8) / f64::from(1 << 24),
        }
    }
}

/// MurmurHash3's last step, on a state and the bits of a number. Adding 0 makes both zeros alike.
fn mix(state: u32, number: f64) -> u32 {
    let x = state ^ (number as f32 + 0.0).to_bits();
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

/// How a row collapses to one number.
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
}

/// Where each element of a tensor lies among the row-major elements of another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Layout {
    /// The position of the first element.
    pub start: usize,
    /// The length of each dimension, and the distance between neighbours along it.
    pub dimensions: Vec<(usize, usize)>,
}

impl Layout {
    /// The row-major layout of a shape.
    pub fn dense(shape: &Shape) -> Self {
        let stride = |at: usize| shape.0[at + 1..].iter().copied().fold(1, usize::saturating_mul);
        Self { start: 0, dimensions: (0..shape.0.len()).map(|at| (shape.0[at], stride(at))).collect() }
    }

    /// Only some consecutive indices along one dimension.
    pub fn narrowed(mut self, dimension: usize, kept: Range<usize>) -> Self {
        let (length, stride) = &mut self.dimensions[dimension];
        self.start += kept.start * *stride;
        *length = kept.len();
        self
    }

    /// The shape of the tensor that it lays out.
    pub fn shape(&self) -> Shape {
        Shape(self.dimensions.iter().map(|&(length, _)| length).collect())
    }

    /// The position of the element that comes `index`th in row-major order.
    pub fn position(&self, mut index: usize) -> usize {
        self.dimensions.iter().rfold(self.start, |position, &(length, stride)| {
            let along = index % length;
            index /= length;
            position + along * stride
        })
    }

    fn lies_within(&self, shape: &Shape) -> bool {
        let reach =
            self.dimensions.iter().map(|&(length, stride)| length.saturating_sub(1).saturating_mul(stride));
        reach.fold(self.start, usize::saturating_add) < shape.elements()
    }
}

/// An operation on tensors.
///
/// Integers and booleans are numbers like any other: whole ones, and 0 for false. An operation's arguments are kept beside it, in the ids of the level that uses it.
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
    /// A row of this width that counts from 0.
    Columns(usize),
    /// Elements of the argument in another order: any reshape, transpose, slice or broadcast.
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
}

impl Op {
    /// The shape of the result, or the rule that these arguments break.
    pub fn result_shape(&self, args: &[&Shape]) -> Result<Shape, String> {
        match (self, args) {
            (Self::Constant(_, shape), []) => Ok(shape.clone()),
            (Self::Unary(_), [x]) => Ok((*x).clone()),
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
            (Self::Reduce(_), [x]) if !x.0.is_empty() => Ok(x.with_width(1)),
            (Self::Reduce(_), [_]) => Err(format!("`{self}` needs a row, not a scalar")),
            _ => Err(format!("`{self}` cannot take these {} arguments", args.len())),
        }
    }

    /// Whether each element of the result needs only the same element of each argument.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select)
    }

    /// The operation's short name, without parameters.
    pub fn name(&self) -> String {
        match self {
            Self::Constant(..) => "constant".into(),
            Self::Unary(op) => format!("{op:?}").to_lowercase(),
            Self::Binary(op) => format!("{op:?}").to_lowercase(),
            Self::Select => "select".into(),
            Self::Columns(_) => "columns".into(),
            Self::Rearrange(_) => "rearrange".into(),
            Self::MatMul => "matmul".into(),
            Self::Slice { .. } => "slice".into(),
            Self::Concat => "concat".into(),
            Self::Reduce(op) => format!("row_{op:?}").to_lowercase(),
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
            Self::Constant(value, _) => write!(f, "constant {:?}", value.get()),
            Self::Slice { start, width } => write!(f, "slice {start}..{}", start + width),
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
