//! Runs a fused loop nest on the large tensors of one point.

use wavefold_ir::DType;

use super::points::Points;
use crate::compiler::cell::{StridedOperand, Strips};
use crate::kernels::{RowWork, Rows};

/// Each loop but the last two has at least two iterations, so no nest that could end has more.
const MOST_LOOPS: usize = 64;

/// # Safety
/// The nest's slots must be valid for `count` points, or for a strip if they are local.
#[inline(never)]
pub(super) unsafe fn run(nest: &Strips, points: Points, count: usize) {
    let [ref outer @ .., rows, columns] = nest.loops[..] else { unreachable!("a nest has two loops") };
    let indices = &mut [0; MOST_LOOPS][..outer.len()];
    for point in 0..points.copies(nest.instructions[0].out.slot, count) {
        let points = points.skip(point);
        for fill in &nest.fills {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts_mut(points.start(fill.slot), fill.elements) }
                .fill(fill.number);
        }
        loop {
            for row in (0..rows.length).step_by(rows.step) {
                for column in (0..columns.length).step_by(columns.step) {
                    let lengths =
                        [rows.step.min(rows.length - row), columns.step.min(columns.length - column)];
                    // SAFETY: the caller's promise, and the strip lies within the loops.
                    unsafe { strip(nest, points, indices, [row, column], lengths) };
                }
            }
            let is_over = indices.iter_mut().zip(outer).rev().all(|(index, looped)| {
                *index = if *index + 1 < looped.length { *index + 1 } else { 0 };
                *index == 0
            });
            if is_over {
                break;
            }
        }
    }
}

/// Runs every instruction on some rows and columns, at these indices of the outer loops.
#[inline(always)]
unsafe fn strip(
    nest: &Strips,
    points: Points,
    indices: &[usize],
    [row, column]: [usize; 2],
    [count, width]: [usize; 2],
) {
    let (rows, columns) = (indices.len(), indices.len() + 1);
    let find = |operand: &StridedOperand| {
        let start = operand.start + operand.strides[rows] * row + operand.strides[columns] * column;
        let offset = match operand.is_local {
            true => 0,
            false => {
                operand.strides.iter().zip(indices).fold(start, |sum, (stride, index)| sum + stride * index)
            }
        };
        Rows { data: points.start(operand.slot).wrapping_add(offset), stride: operand.strides[rows] as isize }
    };
    for instruction in &nest.instructions {
        let first = &instruction.args[0];
        let (args, repeats, out) =
            ([find(first); 3], [first.strides[columns] == 0; 3], find(&instruction.out));
        let mut work = RowWork { args, repeats, out, count, width, dtype: DType::F32 };
        for (at, arg) in instruction.args.iter().enumerate().skip(1) {
            (work.args[at], work.repeats[at]) = (find(arg), arg.strides[columns] == 0);
        }
        if instruction.is_elementwise {
            work.join_rows([1; 4]);
        }
        // SAFETY: the caller's promise.
        unsafe { (instruction.run)(&work) };
    }
}
