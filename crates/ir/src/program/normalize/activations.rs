//! Calls a gate's functions by their names. They then have fast forms, known bounds and cheap derivatives.
//!
//! ```text
//! 1 / (1 + exp(-x))          =>    sigmoid(x)          2 * sigmoid(2 * x) - 1    =>    tanh(x)
//! (tanh(x / 2) + 1) / 2      =>    sigmoid(x)          a - z * (a - b)           =>    a + z * (b - a)
//! ```

use super::editor::{Editor, Operation};
use crate::program::ValueId;
use crate::{Binary, Op, Shape, Unary};

/// How many operations with constants are looked through.
const DEEPEST: usize = 4;

pub(super) fn by_name(editor: &mut Editor, operation: &Operation) -> Option<ValueId> {
    (operation.op.is_elementwise() && editor.ty(operation.result).dtype.is_float()).then_some(())?;
    let new = from_quotient(editor, operation)
        .or_else(|| from_other_activation(editor, operation.result))
        .or_else(|| as_interpolation(editor, operation))?;
    (editor.shape(new) == editor.shape(operation.result)).then_some(new)
}

/// `scale * base + offset`.
#[derive(Clone, Copy)]
struct Scaled {
    base: ValueId,
    scale: f64,
    offset: f64,
}

impl Scaled {
    fn of(editor: &Editor, value: ValueId) -> Self {
        let mut found = Self { base: value, scale: 1.0, offset: 0.0 };
        for _ in 0..DEEPEST {
            let Some(Self { base, scale, offset }) = Self::one_step(editor, found.base) else { break };
            found = Self { base, scale: found.scale * scale, offset: found.scale * offset + found.offset };
        }
        found
    }

    fn one_step(editor: &Editor, value: ValueId) -> Option<Self> {
        let Operation { op, args, .. } = editor.operation(value)?;
        let number = |at: usize| Some(editor.constant(*args.get(at)?)?.get());
        let (at, scale, offset) = match (op, number(0), number(1)) {
            (Op::Unary(Unary::Neg), ..) => (0, -1.0, 0.0),
            (Op::Binary(Binary::Add), None, Some(number)) => (0, 1.0, number),
            (Op::Binary(Binary::Add), Some(number), None) => (1, 1.0, number),
            (Op::Binary(Binary::Sub), None, Some(number)) => (0, 1.0, -number),
            (Op::Binary(Binary::Sub), Some(number), None) => (1, -1.0, number),
            (Op::Binary(Binary::Mul), None, Some(number)) => (0, number, 0.0),
            (Op::Binary(Binary::Mul), Some(number), None) => (1, number, 0.0),
            (Op::Binary(Binary::Div), None, Some(number)) => (0, 1.0 / number, 0.0),
            _ => return None,
        };
        Some(Self { base: args[at], scale, offset })
    }

    fn argument_of(self, editor: &Editor, function: Unary) -> Option<ValueId> {
        Some(editor.args_of(self.base, &Op::Unary(function))?[0])
    }
}

/// Without a multiplication, if that would only undo the value's own.
fn times(editor: &mut Editor, value: ValueId, factor: f64) -> ValueId {
    let Scaled { base, scale, offset } = Scaled::of(editor, value);
    if factor == 1.0 {
        value
    } else if scale * factor == 1.0 && offset == 0.0 {
        base
    } else {
        let factor = editor.filled(factor, Shape::default(), value);
        editor.binary(Binary::Mul, value, factor)
    }
}

fn activation(editor: &mut Editor, function: Unary, argument: ValueId, factor: f64) -> ValueId {
    let argument = times(editor, argument, factor);
    editor.apply(Op::Unary(function), &[argument])
}

/// With `e = exp(x)`: `1 / (e + 1)`, `e / (e + 1)` and `(e - 1) / (e + 1)`, each times any number.
fn from_quotient(editor: &mut Editor, operation: &Operation) -> Option<ValueId> {
    let (Op::Binary(Binary::Div), &[above, below]) = (&operation.op, &operation.args[..]) else {
        return None;
    };
    let below = Scaled::of(editor, below);
    let exponent = below.argument_of(editor, Unary::Exp)?;
    (below.scale == below.offset && below.scale.is_normal()).then_some(())?;
    let (function, inner, outer) = match (editor.constant(above), Scaled::of(editor, above)) {
        (Some(number), _) => (Unary::Sigmoid, -1.0, number.get()),
        (_, above) if above.argument_of(editor, Unary::Exp) != Some(exponent) => return None,
        (_, above) if above.offset == 0.0 => (Unary::Sigmoid, 1.0, above.scale),
        (_, above) if above.offset == -above.scale => (Unary::Tanh, 0.5, above.scale),
        _ => return None,
    };
    let named = activation(editor, function, exponent, inner);
    Some(times(editor, named, outer / below.scale))
}

fn from_other_activation(editor: &mut Editor, value: ValueId) -> Option<ValueId> {
    let scaled = Scaled::of(editor, value);
    let (given, wanted, factor) = match (scaled.scale, scaled.offset) {
        (0.5, 0.5) => (Unary::Tanh, Unary::Sigmoid, 2.0),
        (2.0, -1.0) => (Unary::Sigmoid, Unary::Tanh, 0.5),
        _ => return None,
    };
    let argument = scaled.argument_of(editor, given)?;
    Some(activation(editor, wanted, argument, factor))
}

/// The forms `1 - z` and `a + z * (b - a)`, from ones that round in the same way.
fn as_interpolation(editor: &mut Editor, operation: &Operation) -> Option<ValueId> {
    let &[first, second] = &operation.args[..] else { return None };
    match operation.op {
        Op::Binary(Binary::Add) => {
            [[first, second], [second, first]].into_iter().find_map(|[number, term]| {
                editor.constant(number)?;
                let negated = editor.args_of(term, &Op::Unary(Unary::Neg))?[0];
                Some(editor.binary(Binary::Sub, number, negated))
            })
        }
        Op::Binary(Binary::Sub) => {
            let &[left, right] = editor.args_of(second, &Op::Binary(Binary::Mul))? else { return None };
            [[left, right], [right, left]].into_iter().find_map(|[weight, difference]| {
                let &[from, to] = editor.args_of(difference, &Op::Binary(Binary::Sub))? else { return None };
                (from == first).then_some(())?;
                let difference = editor.binary(Binary::Sub, to, from);
                let step = editor.binary(Binary::Mul, weight, difference);
                Some(editor.binary(Binary::Add, from, step))
            })
        }
        _ => None,
    }
}
