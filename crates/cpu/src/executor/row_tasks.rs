//! The tasks that need to know which points a tile has.

use wavefold_ir::DType;
use wavefold_ir::program::checked_index;

use super::context::Context;
use super::patches::Extent;
use super::points::Points;
use crate::compiler::cell::Task;
use crate::kernels::{RowWork, Rows};
use crate::memory::View;
use crate::{Error, Result};

/// `point` is the tile's first.
///
/// # Safety
/// The task's slots must be valid for the tile, and no other thread may use what it writes.
#[inline(never)]
pub(super) unsafe fn run(
    task: &Task,
    points: Points,
    point: &mut [i64],
    tile: Extent,
    context: &Context,
) -> Result<()> {
    let single = Extent { lengths: [1, 1], ..tile };
    // SAFETY: the caller's promise. All that an address map finds is checked.
    unsafe {
        match task {
            Task::Scatter { value, map, only_at } => {
                // Along an axis of the tile, only one index is stored.
                let (mut part, mut first, mut view) = (tile, [0; 2], points.view(*value));
                for &(axis, at) in only_at {
                    match tile.axes.iter().position(|&own| own == Some(axis)) {
                        Some(way) if (0..tile.lengths[way] as i64).contains(&(at - point[axis])) => {
                            (first[way], part.lengths[way]) = (at - point[axis], 1)
                        }
                        None if point[axis] == at => {}
                        _ => return Ok(()),
                    }
                }
                view.data = view.at(first[0] as usize * tile.lengths[1] + first[1] as usize, 0);
                view.point *= (tile.lengths[1] / part.lengths[1]) as isize;
                tile.shift(point, first);
                part.scatter(map, point, view, context);
                tile.shift(point, first.map(|by| -by));
            }
            Task::Fold { run, terms, initial, total } => {
                let (terms, total) = (points.view(*terms), total.follow(point, 1, 1, context.memory).data);
                if tile.axes[0].is_some_and(|axis| point[axis] == 0) {
                    single.gather(initial, point, View { data: total, ..terms }, false, context);
                }
                let (args, out) =
                    ([Rows { data: terms.data, stride: terms.point }; 3], Rows { data: total, stride: 0 });
                run(&RowWork {
                    args,
                    repeats: [false; 3],
                    out,
                    count: tile.points(),
                    width: terms.width,
                    dtype: DType::F32,
                });
            }
            Task::Position { out } => {
                let (view, step) = (points.view(*out), i64::from(tile.axes[0] == Some(0)));
                for row in 0..points.copies(out.slot, tile.points()) {
                    view.at(row, 0).cast::<i64>().write_unaligned(point[0] + step * row as i64);
                }
            }
            Task::Lookup { index, map, length, fault, out } => {
                let (indices, out_slot, out) = (points.view(*index), out.slot, points.view(*out));
                for at in 0..points.copies(out_slot, tile.points()) {
                    let index = checked_index(indices.at(at, 0).cast::<i64>().read_unaligned(), *length);
                    point[point.len() - 1] = index.ok_or_else(|| Error::InvalidInput(fault.clone()))? as i64;
                    let by = [at / tile.lengths[1], at % tile.lengths[1]].map(|by| by as i64);
                    tile.shift(point, by);
                    let from = map.follow(point, 1, 1, context.memory).data;
                    tile.shift(point, by.map(|by| -by));
                    std::ptr::copy_nonoverlapping(from, out.at(at, 0), out.rows * out.width);
                }
            }
            Task::MatMuls(_) | Task::Fused { .. } | Task::Taps(_) | Task::Strips(_) | Task::Check { .. } => {
                unreachable!("these need only their slots")
            }
        }
    }
    Ok(())
}
