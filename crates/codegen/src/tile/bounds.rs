//! Bounds on the values of a body that hold for any inputs. They say nothing of NaN.

use wavefold_ir::{Arena, Binary, DType, Op, Unary};

use super::body::{Body, Operation, Value, ValueId};

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub least: f64,
    pub most: f64,
}

const ANY: Bounds = Bounds { least: f64::NEG_INFINITY, most: f64::INFINITY };
const NOT_NEGATIVE: Bounds = Bounds { least: 0.0, ..ANY };

impl Bounds {
    pub fn is_finite(self) -> bool {
        self.least.abs().max(self.most.abs()) <= f64::from(f32::MAX)
    }

    pub fn excludes_zero(self) -> bool {
        self.least.max(-self.most) >= f64::from(f32::MIN_POSITIVE)
    }

    fn around(numbers: &[f64]) -> Self {
        let extreme = |of: fn(f64, f64) -> f64| numbers.iter().copied().fold(numbers[0], of);
        if numbers.iter().any(|it| it.is_nan()) {
            ANY
        } else {
            Self { least: extreme(f64::min), most: extreme(f64::max) }
        }
    }
}

pub(super) fn bounds(body: &Body) -> Arena<ValueId, Bounds> {
    let mut known = Arena::<ValueId, Bounds>::default();
    for value in body.values.values() {
        let args = Vec::from_iter(value.arguments().map(|arg| known[arg]));
        known.push(if value.dtype.is_integer() { ANY } else { of_float(value, &args) });
    }
    known
}

fn of_float(value: &Value, args: &[Bounds]) -> Bounds {
    use {Binary::*, Unary::*};
    let is_square = matches!(&value.args[..], [a, b] if a == b);
    match (&value.op, args) {
        (Operation::Constant(number), _) => Bounds::around(&[number.get()]),
        (Operation::Move { .. }, &[moved]) => moved,
        (Operation::Reduce(_), _) if is_square || args.iter().all(|arg| arg.least >= 0.0) => NOT_NEGATIVE,
        (Operation::Map(Op::Select), [_, a, b]) => Bounds::around(&[a.least, a.most, b.least, b.most]),
        (Operation::Map(Op::Cast(DType::Bool) | Op::Binary(Less | Equal)), _) => Bounds::around(&[0.0, 1.0]),
        (Operation::Map(Op::Unary(Sin | Cos)), _) => Bounds::around(&[-1.0, 1.0]),
        (Operation::Map(Op::Unary(Abs)), [x]) => Bounds::around(&[0.0, x.least.abs(), x.most.abs()]),
        (Operation::Map(Op::Unary(monotonic @ (Neg | Sigmoid | Tanh | Exp | Sqrt | Rsqrt))), [x]) => {
            Bounds::around(&[x.least, x.most].map(|it| monotonic.apply(it)))
        }
        (Operation::Map(Op::Binary(Mul)), [x, _]) if is_square => {
            Bounds::around(&[0.0, x.least * x.least, x.most * x.most])
        }
        (Operation::Map(Op::Binary(Div)), [_, divisor]) if !divisor.excludes_zero() => ANY,
        (Operation::Map(Op::Binary(monotonic @ (Add | Sub | Mul | Div | Max | Min))), [a, b]) => {
            let corners = [a.least, a.most].map(|a| [b.least, b.most].map(|b| monotonic.apply(a, b)));
            Bounds::around(corners.as_flattened())
        }
        _ => ANY,
    }
}
