//! Finds the tensors of a tile that are not one stride apart, as at the padded border of an image. The tile is cut into
//! *patches*, in each of which they are.

use super::context::Context;
use crate::compiler::Pieces;
use crate::compiler::address::AddressMap;
use crate::kernels::Run;
use crate::memory::View;

/// The points of a tile: some rows, and for each of them all of the inner axis.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    /// The axis of the rows, and the inner one.
    pub axes: [Option<usize>; 2],
    pub lengths: [usize; 2],
}

/// Some rows and columns of a tile, whose tensors are evenly spaced in a buffer.
struct Patch {
    data: *mut f32,
    /// The index in the tile of its first point.
    first: usize,
    lengths: [usize; 2],
    strides: [isize; 2],
    pieces: Option<Pieces>,
}

impl Extent {
    pub fn points(self) -> usize {
        self.lengths[0] * self.lengths[1]
    }

    /// Moves `point` by so many rows and columns.
    pub fn shift(self, point: &mut [i64], by: [i64; 2]) {
        self.axes
            .into_iter()
            .zip(by)
            .for_each(|(axis, by)| axis.into_iter().for_each(|axis| point[axis] += by));
    }

    /// Visits patches that cover the tile which starts at `point`. They may overlap.
    fn patches(self, map: &AddressMap, point: &mut [i64], context: &Context, mut visit: impl FnMut(Patch)) {
        let ([rows, columns], mut row) = (self.lengths.map(|length| length as i64), 0);
        while row < rows {
            let (mut height, mut column) = (rows - row, 0);
            while column < columns {
                self.shift(point, [row, column]);
                let counts = &mut [height, columns - column, 1];
                let place = map.place(point, counts);
                let mut offset = place.offset.near(point, counts);
                if let Some((hyperplane, window, distance)) = &place.ring {
                    let hyperplane = hyperplane.near(point, counts);
                    hyperplane.keep_within(hyperplane.value..hyperplane.value + 1, counts);
                    offset.value += distance * hyperplane.value.rem_euclid(*window);
                }
                self.shift(point, [-row, -column]);
                let strides = [0, 1].map(|way| if counts[way] > 1 { offset.slopes[way] } else { 0 });
                let across_pieces = place.pieces.map_or(0, |it| it.distance * (it.count as i64 - 1));
                let sides = [strides[0] * (counts[0] - 1), strides[1] * (counts[1] - 1), across_pieces];
                visit(Patch {
                    data: context.memory[place.buffer].spanning(offset.value, sides, place.length),
                    first: (row * columns + column) as usize,
                    lengths: [counts[0] as usize, counts[1] as usize],
                    strides: strides.map(|stride| stride as isize),
                    pieces: place.pieces,
                });
                (height, column) = (counts[0], column + counts[1]);
            }
            row += height;
        }
    }

    /// The loops over the points of a patch, from the buffer to tensors that lie `point` words apart.
    fn runs(self, patch: &Patch, point: isize) -> [Run; 2] {
        let strides = [point * self.lengths[1] as isize, point];
        [0, 1].map(|way| Run { length: patch.lengths[way], from: patch.strides[way], to: strides[way] })
    }

    /// Copies the tile's tensors to `to`, where each is one row. If they `may_stay`, and are evenly spaced in their
    /// buffer, it returns where they are instead.
    ///
    /// # Safety
    /// `to` must be valid for all points, and be used by no other thread.
    pub unsafe fn gather(
        self,
        map: &AddressMap,
        point: &mut [i64],
        to: View,
        may_stay: bool,
        context: &Context,
    ) -> View {
        let mut found = to;
        self.patches(map, point, context, |patch| {
            let [by_row, by_column] = patch.strides;
            let is_even = patch.lengths.contains(&1) || by_row == by_column * self.lengths[1] as isize;
            if may_stay && patch.lengths == self.lengths && patch.pieces.is_none() && is_even {
                found = View {
                    data: patch.data,
                    point: if self.lengths[1] > 1 { by_column } else { by_row },
                    ..to
                };
                return;
            }
            let Pieces { count, distance } = patch.pieces.unwrap_or(Pieces { count: 1, distance: 0 });
            let ([rows, columns], width) = (self.runs(&patch, to.point), to.width / count);
            let pieces = Run { length: count, from: distance as isize, to: width as isize };
            // SAFETY: the patch has been checked, and the caller vouches for the rest.
            unsafe {
                context.vectors.copy(
                    &mut [rows, columns, pieces, Run::dense(width)],
                    patch.data,
                    to.at(patch.first, 0),
                )
            };
        });
        found
    }

    /// Writes where each of the tile's tensors starts.
    ///
    /// # Safety
    /// `to` must have room for all of those, end to end.
    pub unsafe fn list(self, map: &AddressMap, point: &mut [i64], to: *mut *mut f32, context: &Context) {
        self.patches(map, point, context, |Patch { data, first, lengths, strides, .. }| {
            // With no inner axis, the rows are what lies end to end.
            let ([outer, inner], [by_outer, by_inner]) =
                if self.lengths[1] == 1 { ([1, lengths[0]], [0, strides[0]]) } else { (lengths, strides) };
            for row in 0..outer {
                let start = data.wrapping_offset(row as isize * by_outer);
                for column in 0..inner {
                    let address = start.wrapping_offset(column as isize * by_inner);
                    // SAFETY: the caller's promise.
                    unsafe { to.add(first + row * self.lengths[1] + column).write_unaligned(address) };
                }
            }
        });
    }

    /// The reverse of [`gather`](Self::gather).
    ///
    /// # Safety
    /// `from` must be valid for all points, and no other thread may use their targets.
    pub unsafe fn scatter(self, map: &AddressMap, point: &mut [i64], from: View, context: &Context) {
        self.patches(map, point, context, |patch| {
            let [rows, columns] =
                self.runs(&patch, from.point).map(|run| Run { from: run.to, to: run.from, ..run });
            let own_rows = Run { length: from.rows, from: from.row as isize, to: from.width as isize };
            // SAFETY: the patch has been checked, and the caller vouches for the rest.
            unsafe {
                context.vectors.copy(
                    &mut [rows, columns, own_rows, Run::dense(from.width)],
                    from.at(patch.first, 0),
                    patch.data,
                )
            };
        });
    }
}
