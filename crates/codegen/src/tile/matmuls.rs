//! Finds the sums of products that are large enough for the tensor cores.
//!
//! ```text
//! z[h, i, j] = sum over k of S[h, i, k] * w[h, k, j]     =>     z[h, i, j] = matmul S[h, a, b], w[h, c, d]
//! ```
//!
//! An operand's two axes get names of their own, as what a move takes from does, since it may come by way of shared memory.
//! The result's two axes are *fragment axes*. The instruction fixes where they lie: one across the four lanes of a
//! quad, and the other across the eight quads of a warp.

use std::collections::BTreeMap;

use wavefold_ir::{Arena, DType, Precision, Reduction};

use super::body::{Axis, Body, MatMul, Operation, Side, Use, Value, ValueId, axes_of};

/// The sides of one instruction.
const SHORT_SIDE: usize = 8;
const LONG_SIDE: usize = 16;

/// None if the body has no such sum.
pub(super) fn with_matmuls(body: &Body, precision: Precision) -> Option<Body> {
    let (mut made, mut new_ids, mut has_any) = (Body::default(), Arena::<ValueId, ValueId>::default(), false);
    for (id, value) in body.values.iter() {
        let mut value = value.clone();
        value.args.iter_mut().for_each(|arg| arg.value = new_ids[arg.value]);
        let new_id = match as_matmul(&value, precision) {
            None => made.insert(value),
            Some(matmul) => {
                has_any = true;
                let matmul = made.add(matmul);
                // The instruction sums over one axis, and a plain sum takes any others.
                if matmul.axes == value.axes {
                    matmul
                } else {
                    made.add(Value { args: vec![matmul], ..value })
                }
                .value
            }
        };
        made.name(new_id, body.names.get(&id));
        new_ids.push(new_id);
    }
    has_any.then_some(made)
}

fn as_matmul(sum: &Value, precision: Precision) -> Option<Value> {
    let (Operation::Reduce(Reduction::Sum), [first, second], DType::F32) =
        (&sum.op, &sum.args[..], sum.dtype)
    else {
        return None;
    };
    // Of the axes that fill an instruction, the innermost is the likeliest to be a matrix's own rather than its heads.
    let best = |of: &Use, suits: &dyn Fn(&Axis) -> bool| {
        let long = of.axes.iter().copied().filter(|axis| suits(axis) && axis.length >= SHORT_SIDE);
        long.max_by_key(|axis| axis.length.min(LONG_SIDE))
    };
    let outer = |own, other: &Use| best(own, &|axis| sum.axes.contains(axis) && !other.axes.contains(axis));
    let outers = [outer(first, second)?, outer(second, first)?];
    let depth = best(first, &|axis| !sum.axes.contains(axis) && second.axes.contains(axis))?;
    outers.iter().any(|axis| axis.length >= LONG_SIDE).then_some(())?;

    let others = sum.mixed_axes().into_iter().filter(|&axis| axis != depth);
    let axes = Vec::from_iter(others.chain(sum.axes.iter().copied()));
    let position =
        |axes: &[Axis], axis: Axis| axes.iter().position(|&it| it == axis).expect("it is one of them");
    let sides = [0, 1].map(|at| Side {
        outer: position(&sum.args[at].axes, outers[at]),
        depth: position(&sum.args[at].axes, depth),
        result: position(&axes, outers[at]),
    });
    let (mut args, unused) = (sum.args.clone(), axes_of(&sum.args).iter().map(|axis| axis.name + 1).max()?);
    for (at, (arg, side)) in args.iter_mut().zip(&sides).enumerate() {
        (arg.axes[side.outer].name, arg.axes[side.depth].name) = (unused + 2 * at, unused + 2 * at + 1);
    }
    Some(Value { op: Operation::MatMul(MatMul { sides, precision }), args, axes, dtype: sum.dtype })
}

/// Where a fragment axis lies, if it is one of a set whose places all follow from each other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Colour<T> {
    /// The first of that set.
    pub leader: T,
    pub is_like_leader: bool,
}

/// Gives different colours to any two axes that meet, if two colours are enough.
pub(crate) fn two_colours<T: Copy + Ord>(
    axes: &[T],
    meet: impl Fn(T, T) -> bool,
) -> Option<BTreeMap<T, Colour<T>>> {
    let mut colours = BTreeMap::new();
    for &leader in axes {
        let mut waiting = Vec::new();
        colours.entry(leader).or_insert_with(|| {
            waiting.push(leader);
            Colour { leader, is_like_leader: true }
        });
        while let Some(axis) = waiting.pop() {
            let opposite = Colour { leader, is_like_leader: !colours[&axis].is_like_leader };
            for &other in axes.iter().filter(|&&other| other != axis && meet(axis, other)) {
                match colours.insert(other, opposite) {
                    None => waiting.push(other),
                    Some(colour) => (colour == opposite).then_some(())?,
                }
            }
        }
    }
    Some(colours)
}
