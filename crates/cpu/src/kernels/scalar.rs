//! The tensor operations that have no vector kernel, each over the tensors of a few points.

use wavefold_ir::{Layout, Op};

use crate::memory::View;

/// Fills `out` at `count` points.
///
/// # Safety
/// The views must be valid for that many points, and have the shapes of a verified cell. Nothing else may overlap `out`.
pub(crate) unsafe fn apply(op: &Op, args: &mut dyn Iterator<Item = View>, out: View, count: usize) {
    let mut arg = || args.next().expect("a verified operation has its arguments");
    // SAFETY: every loop keeps to the caller's views.
    unsafe {
        let element = |view: View, point, row, column: usize| -> f64 {
            (*view.at(point, row).add(column.min(view.width - 1))).into()
        };
        match *op {
            Op::Cast(_)
            | Op::Check(_)
            | Op::RunningSum { .. }
            | Op::ArgSort
            | Op::Gather
            | Op::Scatter { .. }
            | Op::CustomGradient { .. } => todo!(),
            Op::Constant(value, _) => each_element(out, count, |_, _, _| value.get()),
            Op::Columns(_) => each_element(out, count, |_, _, column| column as f64),
            Op::Unary(op) => {
                let x = arg();
                each_element(out, count, |p, r, c| op.apply(element(x, p, r, c)));
            }
            Op::Binary(op) => {
                let (a, b) = (arg(), arg());
                each_element(out, count, |p, r, c| op.apply(element(a, p, r, c), element(b, p, r, c)));
            }
            Op::Rearrange(ref layout) => rearrange(layout, arg(), out, count),
            Op::Concat => {
                let mut rest = out;
                for part in args {
                    part.copy_to(rest, count);
                    rest.data = rest.data.wrapping_add(part.width);
                }
            }
            Op::Select | Op::MatMul | Op::Reduce(_) | Op::Slice { .. } => {
                unreachable!("`{op}` is done elsewhere")
            }
        }
    }
}

unsafe fn each_element(out: View, count: usize, element: impl Fn(usize, usize, usize) -> f64) {
    for point in 0..count {
        for row in 0..out.rows {
            let to = out.at(point, row);
            for column in 0..out.width {
                // SAFETY: an element of the caller's view.
                unsafe { *to.add(column) = element(point, row, column) as f32 };
            }
        }
    }
}

/// Copies the longest pieces that lie within one row of `from`, so that few elements need a division.
unsafe fn rearrange(layout: &Layout, from: View, out: View, count: usize) {
    let stride = layout.dimensions.last().map_or(0, |&(_, stride)| stride);
    for row in 0..if out.width == 0 { 0 } else { out.rows } {
        let (start, mut column) = (layout.position(row * out.width), 0);
        while column < out.width {
            let position = start + column * stride;
            let (source_row, first) = (position / from.width, position % from.width);
            let (length, step) = match stride % from.width {
                0 => (usize::MAX, stride / from.width * from.row),
                _ => ((from.width - first).div_ceil(stride), stride),
            };
            let length = length.min(out.width - column);
            for point in 0..count {
                // SAFETY: a piece of one of the caller's rows, and what a verified layout puts there.
                unsafe {
                    let (source, to) =
                        (from.at(point, source_row).add(first), out.at(point, row).add(column));
                    match step {
                        1 => std::ptr::copy_nonoverlapping(source, to, length),
                        _ => (0..length).for_each(|index| *to.add(index) = *source.add(index * step)),
                    }
                }
            }
            column += length;
        }
    }
}
