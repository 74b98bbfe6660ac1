//! Moves an axis between the lists and the row. A long one goes in rounds, so the code grows with its logarithm.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Affine, Extent, Layout, Op};

use super::{Axis, Data};

/// The most pieces that one cell joins or cuts.
pub(crate) const MOST_PIECES: usize = 32;
/// The pieces of each round, beyond that.
const RADIX: usize = 16;

impl Data {
    /// Applies `change` to each row, which it gets in whatever shape it has.
    pub fn map_rows(&self, change: impl Fn(Tensor) -> Tensor) -> Outcome<Tensor> {
        raw::map_to_one(self.frame.lists.len(), &[self.term.tensor()], |row| Ok(change(row[0])))
    }

    /// The same tensor with its row in another order, the outermost axis first.
    pub fn with_row_order(&self, order: &[usize]) -> Outcome<Self> {
        if self.frame.row_axes() == order {
            return Ok(self.clone());
        }
        let dimensions = order.iter().filter_map(|&axis| self.frame.in_row(axis)).collect();
        let layout = Op::Rearrange(Layout { start: 0, dimensions });
        let rows = self.map_rows(|row| raw::apply(layout.clone(), &[row]))?;
        Ok(Self::new(rows, self.frame.clone().with_row(order)?, self.dtype))
    }

    /// The same tensor with an axis of its row as the outermost one there.
    pub fn led_by(&self, axis: usize) -> Outcome<Self> {
        let mut order = self.frame.row_axes();
        order.sort_by_key(|&other| other != axis);
        self.with_row_order(&order)
    }

    /// The same tensor with an axis in the lists, if it was in the row.
    pub fn unpacked(&self, axis: usize) -> Outcome<Self> {
        let Some((length, _)) = self.frame.in_row(axis) else { return Ok(self.clone()) };
        let data = self.led_by(axis)?;
        let pieces = cut(data.term.tensor(), length, data.frame.width() / length)?;
        let frame = data.frame.without(axis, data.frame.size(axis)).with_level(axis)?;
        Ok(Self::new(pieces, frame, self.dtype))
    }

    /// The same tensor with an axis of lists, which has this length in every call, as the outermost of its row.
    pub fn packed(&self, axis: usize, length: usize) -> Outcome<Self> {
        let (mut frame, width) = (self.frame.without(axis, Extent::Fixed(length).into()), self.frame.width());
        let list = self.viewed(&frame.clone().with_level(axis)?)?;
        frame.axes[axis] = Axis::Row { length, stride: width };
        Ok(Self::new(glue(list, length, width)?, frame, self.dtype))
    }
}

/// Sees the innermost `replaced` levels of a list as `extents`. `index` gets the index of the first of these.
fn innermost(
    list: Tensor,
    replaced: usize,
    extents: &[usize],
    index: impl FnOnce(usize) -> Vec<Affine>,
) -> Outcome<Tensor> {
    let mut lists = raw::ty(list)?.lists;
    let outer = lists.len() - replaced;
    lists.splice(outer.., extents.iter().map(|&length| Extent::Fixed(length)));
    raw::reindex(list, lists, [Affine::identity(outer), index(outer)].concat())
}

/// Joins the `count` rows of the innermost list, each of this width, into one.
fn glue(list: Tensor, count: usize, width: usize) -> Outcome<Tensor> {
    let depth = raw::ty(list)?.lists.len() - 1;
    if count <= MOST_PIECES {
        return raw::map_to_one(depth, &[list], |rows| {
            let flat = |row: Tensor| if row.shape().is_empty() { row } else { row.reshape([width]) };
            Ok(Tensor::concat((0..count).map(|at| flat(raw::as_list(rows[0]).at(at)))))
        });
    }
    let (groups, rest) = (count / RADIX, count % RADIX);
    let grouped = innermost(list, 1, &[groups, RADIX], |at| {
        vec![Affine::axis(at) * RADIX as i64 + Affine::axis(at + 1)]
    })?;
    let front = glue(glue(grouped, RADIX, width)?, groups, RADIX * width)?;
    if rest == 0 {
        return Ok(front);
    }
    let back = innermost(list, 1, &[rest], |at| vec![Affine::axis(at) + (count - rest) as i64])?;
    raw::map_to_one(depth, &[front, glue(back, rest, width)?], |parts| Ok(Tensor::concat(parts.to_vec())))
}

/// Cuts each row into a new innermost list of `count` rows of this width.
fn cut(rows: Tensor, count: usize, width: usize) -> Outcome<Tensor> {
    let depth = raw::ty(rows)?.lists.len();
    let flat = |row: Tensor| row.reshape([count * width]);
    if count <= MOST_PIECES {
        return raw::map_to_one(depth, &[rows], |row| {
            let row = flat(row[0]);
            raw::stack(&Vec::from_iter((0..count).map(|at| row.slice(at * width..(at + 1) * width))))
        });
    }
    let (groups, rest) = (count / RADIX, count % RADIX);
    if rest == 0 {
        let pieces = cut(cut(rows, groups, RADIX * width)?, RADIX, width)?;
        return innermost(pieces, 2, &[count], |at| {
            <[_; 2]>::from(Affine::axis(at).divided(Extent::Fixed(RADIX))).into()
        });
    }
    let border = (count - rest) * width;
    let parts = raw::map(depth, &[rows], &mut |row| {
        Ok([0..border, border..count * width].map(|columns| flat(row[0]).slice(columns)).into())
    })?;
    let parts = [cut(parts[0], count - rest, width)?, cut(parts[1], rest, width)?];
    raw::map_to_one(depth, &parts, |parts| raw::join(parts[0], parts[1]))
}
