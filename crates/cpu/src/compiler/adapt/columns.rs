//! Leaves out the columns of a matmul that nothing reads. The gradient of `conv(cat(x, h))` has them when `x` needs none.

use std::ops::Range;

use wavefold_ir::nests::{Access, BufferKind, Cell, Nest, Node, NodeId, NodeKind, Source};
use wavefold_ir::schedule::{Member, Schedule, Stage, Wavefront};
use wavefold_ir::{Affine, Arena, Layout, Op};

/// Each narrower matrix is cut from the whole with the other work on weights. The views that it replaces
/// have no users and no longer fit their arguments, so the schedule must be pruned next.
pub(super) fn drop_unread(schedule: &mut Schedule) {
    let readers = schedule.nests.readers();
    let mut is_constant = schedule.nests.buffers.map(|buffer| matches!(buffer.kind, BufferKind::Weights(_)));
    let preparing = schedule.prepare.iter().flat_map(Stage::members);
    for write in preparing.flat_map(|member| &schedule.nests.nests[member.nest].writes) {
        is_constant[write.target.buffer] = true;
    }
    // Several readers would each get a copy.
    let can_be_cut = |access: &Access| {
        is_constant.get(access.buffer) == Some(&true)
            && readers[access.buffer].len() == 1
            && access.index.iter().all(|index| *index == Affine::from(index.offset()))
    };

    let Schedule { nests, run, prepare, .. } = schedule;
    for member in run.iter().flat_map(Stage::members) {
        let mut uses = nests.nests[member.nest].use_counts();
        for view in uses.ids().rev() {
            let cell = &mut nests.nests[member.nest].cell;
            let Some((matmul, layout)) = viewed_matmul(cell, &uses, view) else { continue };
            let matrix = cell[matmul].args()[1];
            let is_private = uses[matrix] == 1 && cell[matrix].shape.0.len() == 2;
            if !(is_private && cell[matrix].source().and_then(Source::as_access).is_some_and(can_be_cut)) {
                continue;
            }
            let Some((columns, layout)) = within_columns(&layout, cell[matmul].shape.width()) else {
                continue;
            };

            let mut cut = Nest::default();
            let (shape, whole) =
                (cell[matrix].shape.with_width(columns.len()), cut.cell.push(cell[matrix].clone()));
            let kind = NodeKind::Op(Op::Slice { start: columns.start, width: columns.len() }, vec![whole]);
            let part = cut.cell.push(Node { kind, shape: shape.clone(), ..cell[matrix].clone() });
            cell[matrix].kind = NodeKind::Read(Source::At(cut.store(part, &mut nests.buffers)));
            cell[matrix].shape = shape;
            cell[matmul].shape = cell[matmul].shape.with_width(columns.len());
            cell[view].kind = NodeKind::Op(Op::Rearrange(layout), vec![matmul]);
            // The old views still name it, so they are not taken for another chain.
            uses[matmul] += 1;
            let nest = nests.nests.push(cut);
            let member = Member { nest, bound: Vec::new(), normal: Vec::new(), offset: 0, sweep: None };
            prepare.push(Stage::Wavefront(Wavefront { members: vec![member] }));
        }
    }
}

/// The matmul of which a value is the only view, and the elements that it takes.
fn viewed_matmul(cell: &Cell, uses: &Arena<NodeId, usize>, view: NodeId) -> Option<(NodeId, Layout)> {
    let step = |view: NodeId| {
        let &arg = cell[view].args().first().filter(|&&arg| uses[arg] == 1)?;
        match *cell[view].op()? {
            Op::Rearrange(ref layout) => Some((arg, layout.clone())),
            Op::Slice { start, width } => {
                let last = cell[arg].shape.0.len().checked_sub(1)?;
                Some((arg, Layout::dense(&cell[arg].shape).narrowed(last, start..start + width)))
            }
            _ => None,
        }
    };
    let (mut value, mut layout) = step(view).filter(|_| cell[view].shape.elements() > 0)?;
    while cell[value].op() != Some(&Op::MatMul) {
        let (arg, inner) = step(value)?;
        (value, layout) = (arg, layout.after(&inner)?);
    }
    Some((value, layout))
}

/// The columns that a layout takes of rows of this width, unless that is all, and the same layout among only those.
fn within_columns(layout: &Layout, width: usize) -> Option<(Range<usize>, Layout)> {
    let first = layout.start % width;
    let count =
        1 + layout.dimensions.iter().map(|&(length, stride)| (length - 1) * (stride % width)).sum::<usize>();
    (first + count <= width && count < width).then_some(())?;
    let narrowed = |&(length, stride): &(usize, usize)| (length, stride / width * count + stride % width);
    let dimensions = layout.dimensions.iter().map(narrowed).collect();
    Some((first..first + count, Layout { start: layout.start / width * count, dimensions }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_takes_the_same_elements_among_fewer_columns() {
        const WIDTH: usize = 7;
        let mut narrowed = 0;
        for code in 0..9 * 3 * 16 * 3 * 16 {
            let [start, rows, row, columns, column] =
                [(1, 9), (9, 3), (27, 16), (432, 3), (1296, 16)].map(|(unit, count)| code / unit % count);
            let layout = Layout { start, dimensions: vec![(rows + 1, row), (columns + 1, column)] };
            let Some((kept, among)) = within_columns(&layout, WIDTH) else { continue };
            narrowed += 1;
            for index in 0..layout.shape().elements() {
                let position = among.position(index);
                let original = position / kept.len() * WIDTH + kept.start + position % kept.len();
                assert_eq!(original, layout.position(index), "{layout:?}");
            }
        }
        assert!(narrowed > 5000);
    }
}
