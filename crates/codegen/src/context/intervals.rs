//! Bounds on each value of a cell that hold for any inputs. They say nothing of NaN.

use wavefold_ir::nests::{BufferId, BufferKind, Nest, NestId, Nests, Node, NodeId, NodeKind};
use wavefold_ir::{Arena, Binary, DType, Op, Reduction, Unary};

/// Every integer up to this is an f32.
pub(super) const WHOLE_IN_F32: f64 = (1u64 << f32::MANTISSA_DIGITS) as f64;
/// Integers up to this are added and compared exactly in f64.
const WHOLE_IN_F64: f64 = (1u64 << (f64::MANTISSA_DIGITS - 1)) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interval(f64, f64);

pub(super) const ANY: Interval = Interval(f64::NEG_INFINITY, f64::INFINITY);
const ZERO: Interval = Interval(0.0, 0.0);

impl Interval {
    fn around(values: impl IntoIterator<Item = f64>) -> Self {
        let widen = |Self(low, high), x: f64| if x.is_nan() { ANY } else { Self(low.min(x), high.max(x)) };
        values.into_iter().fold(Self(f64::INFINITY, f64::NEG_INFINITY), widen)
    }

    fn hull(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    pub fn is_within(self, low: f64, high: f64) -> bool {
        low <= self.0 && self.1 <= high
    }

    /// Whether an f32 holds each integer in it.
    pub fn is_whole_in_f32(self) -> bool {
        self.magnitude() <= WHOLE_IN_F32 || self.0 == self.1 && f64::from(self.0 as f32) == self.0
    }

    pub fn magnitude(self) -> f64 {
        self.1.max(-self.0)
    }

    fn through(self, monotonic: impl Fn(f64) -> f64) -> Self {
        Self::around([self.0, self.1].map(monotonic))
    }

    /// With room for the device's rounding errors, which a step function would turn into a whole step.
    fn loosened(self) -> Self {
        let room = self.magnitude() * 1e-5;
        Self::around([self.0 - room, self.1 + room])
    }

    /// Integers wrap, so their bounds hold only if the dtype has them, and if they were computed exactly.
    fn in_dtype(self, dtype: DType) -> Self {
        let is_held = |bound: f64| {
            bound.abs() <= WHOLE_IN_F64 && dtype.value_of(dtype.wrap(bound as i64)) == bound as i128
        };
        if !dtype.is_integer() || is_held(self.0) && is_held(self.1) { self } else { ANY }
    }
}

/// Proves by induction that buffers stay within ±1: assumes it of all, and drops those that break it.
pub(super) fn intervals(nests: &Nests) -> Arena<NestId, Arena<NodeId, Interval>> {
    let is_computed = |kind: &BufferKind| matches!(kind, BufferKind::Temporary | BufferKind::Export);
    let mut assumed =
        nests.buffers.map(|buffer| if is_computed(&buffer.kind) { Interval(-1.0, 1.0) } else { ANY });
    loop {
        let found = nests.nests.map(|nest| cell_intervals(nest, &|buffer| assumed[buffer]));
        let before = assumed.clone();
        for (id, nest) in nests.nests.iter() {
            for write in nest.writes.iter().filter(|write| !found[id][write.value].is_within(-1.0, 1.0)) {
                assumed[write.target.buffer] = ANY;
            }
        }
        if assumed == before {
            return found;
        }
    }
}

pub(super) fn cell_intervals(nest: &Nest, buffers: &dyn Fn(BufferId) -> Interval) -> Arena<NodeId, Interval> {
    nest.analyse(|node, known| match &node.kind {
        NodeKind::Op(op, _) => of_operation(nest, node, op, known).in_dtype(node.dtype),
        _ => {
            let read = node.memory().into_iter().flat_map(|source| source.accesses());
            read.map(|access| buffers(access.buffer)).reduce(Interval::hull).unwrap_or(ANY)
        }
    })
}

/// Nothing has a default, so that a new function cannot pass for monotonic.
fn of_operation(nest: &Nest, node: &Node, op: &Op, known: &Arena<NodeId, Interval>) -> Interval {
    use {Binary::*, Unary::*};
    let (args, arg) = (node.args(), |position: usize| known[node.args()[position]]);
    let corners = |op: Binary| {
        Interval::around(
            [arg(0).0, arg(0).1].into_iter().flat_map(|a| [arg(1).0, arg(1).1].map(|b| op.apply(a, b))),
        )
    };
    match *op {
        Op::Constant(value, _) => Interval::around([value.get()]),
        Op::Columns(_) | Op::ArgSort => Interval(0.0, (node.shape.width() - 1) as f64),
        Op::Slice { .. }
        | Op::Rearrange(_)
        | Op::Reduce(Reduction::Max)
        | Op::Check(_)
        | Op::CustomGradient { .. } => arg(0),
        Op::Matrix(..) => ANY,
        Op::Gather => arg(0).hull(ZERO),
        Op::Select => arg(1).hull(arg(2)),
        Op::MatMul | Op::Concat | Op::Reduce(Reduction::Sum) | Op::RunningSum { .. } | Op::Scatter { .. } => {
            ANY
        }

        Op::Cast(DType::Bool) | Op::Binary(Less | Equal) => Interval(0.0, 1.0),
        Op::Cast(to) if to.is_float() => arg(0).through(|x| to.round(x)),
        Op::Cast(_) if nest.cell[args[0]].dtype.is_integer() => arg(0),
        // A NaN becomes 0.
        Op::Cast(_) => arg(0).loosened().through(f64::trunc).hull(ZERO),

        Op::Unary(Abs) => Interval(0.0, arg(0).magnitude()),
        Op::Unary(Sin | Cos) => Interval(-1.0, 1.0),
        Op::Unary(step @ (Floor | Round)) => arg(0).loosened().through(|x| step.apply(x)),
        Op::Unary(
            monotonic @ (Neg | Sigmoid | Tanh | Exp | Log | Sqrt | Rsqrt | Expm1 | Log1p | Erf | Erfc | Asin
            | Acos | Atan | Sinh | Asinh | Detach),
        ) => arg(0).through(|x| monotonic.apply(x)),
        Op::Unary(Tan | Cosh | Acosh | Atanh | Erfinv | Lgamma | Digamma | Trigamma) => ANY,

        Op::Binary(Add) if !node.dtype.is_integer() => {
            let mixed = [[0, 1], [1, 0]].into_iter().find_map(|[a, b]| convex(nest, known, args[a], args[b]));
            mixed.unwrap_or_else(|| corners(Add))
        }
        Op::Binary(Div) if node.dtype.is_integer() || arg(1).0 <= 0.0 && arg(1).1 >= 0.0 => ANY,
        Op::Binary(monotonic @ (Add | Sub | Mul | Div | Max | Min)) => corners(monotonic),
        Op::Binary(Fmod | CopySign) => Interval(-arg(0).magnitude(), arg(0).magnitude()),
        Op::Binary(Pow | Atan2 | And | Or | Xor | ShiftLeft | ShiftRight | Hash) => ANY,
    }
}

/// The bounds of `first + second` if that is `(1 - z)·a + z·b` or `a + z·(b - a)` for a `z` from 0 to 1.
fn convex(nest: &Nest, known: &Arena<NodeId, Interval>, first: NodeId, second: NodeId) -> Option<Interval> {
    let sides = |id: NodeId, op: Binary| {
        let node = &nest.cell[id];
        (node.op() == Some(&Op::Binary(op))).then(|| (node.args()[0], node.args()[1]))
    };
    let factors = |id: NodeId| sides(id, Binary::Mul).into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
    factors(second).filter(|&(z, _)| known[z].is_within(0.0, 1.0)).find_map(|(z, rest)| {
        let is_complement = |id| {
            sides(id, Binary::Sub).is_some_and(|(one, other)| other == z && known[one] == Interval(1.0, 1.0))
        };
        let weighted = factors(first).find(|&(weight, _)| is_complement(weight)).map(|(_, a)| (a, rest));
        let stepped = sides(rest, Binary::Sub).filter(|&(_, a)| a == first);
        weighted.or(stepped).map(|(a, b)| known[a].hull(known[b]))
    })
}
