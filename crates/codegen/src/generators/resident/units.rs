//! How a row is divided among threads, each of which has a unit.
//!
//! A value is cut into *segments* of at most that many columns, and a thread holds one column of each. A segment never
//! spans two parts of a join, so all threads run the same code:
//!
//! ```text
//! concat(a: [200], b: [50]) on 128 units    =>    columns 0..128, 128..200 and 200..250
//! ```

use std::collections::BTreeSet;

use wavefold_ir::nests::NodeId;
use wavefold_ir::{Arena, Op, ensure};

use super::chain::{Cell, Chain, Read};
use super::group::MOST_WARPS;
use super::mention;
use crate::cell::lanes::{Column, Lane};
use crate::context::Context;

/// More segments of a carry or an operand than this would not fit a thread's registers.
const MOST_SEGMENTS: usize = 8;
/// A value that is up to so many times as wide as one block may be folded into it, which makes exchanges far quicker.
const MOST_FOLDS: usize = 4;
/// The numbers of units that are tried beside the largest.
const OTHER_CHOICES: usize = 2;

/// Some neighbouring columns of a value, one for each of the first units.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub start: usize,
    pub columns: usize,
    pub lane: Lane,
}

/// The columns of each value at which another part of some join begins.
#[derive(Clone, Debug)]
pub(super) struct Seams(Arena<NodeId, BTreeSet<usize>>);

impl Seams {
    pub fn new(context: &Context, cell: &Cell) -> Result<Self, String> {
        let nest = &cell.view.nest;
        let mut seams = nest.cell.map(|_| BTreeSet::<usize>::new());
        // A carry has the seams of its next value, which may follow from its own.
        loop {
            let before = seams.clone();
            for (id, node) in nest.cell.iter() {
                let mut own = BTreeSet::<usize>::new();
                match (node.op(), cell.reads.get(&id)) {
                    (Some(Op::Concat), _) => {
                        let mut start = 0;
                        for &part in node.args() {
                            own.extend(seams[part].iter().map(|seam| start + seam).chain([start]));
                            start += nest.cell[part].shape.width();
                        }
                    }
                    (Some(&Op::Slice { start, .. }), _) => {
                        own.extend(seams[node.args()[0]].iter().filter_map(|seam| seam.checked_sub(start)));
                    }
                    (Some(op), _) if op.is_elementwise() => {
                        own.extend(node.args().iter().flat_map(|&arg| &seams[arg]))
                    }
                    (_, Some(&Read::Carry { next, .. })) => {
                        own.extend(&seams[next]);
                        ensure!(own.len() < MOST_SEGMENTS, "{}", too_many_pieces(context, cell, next));
                    }
                    _ => {}
                }
                own.retain(|seam| (1..node.shape.width()).contains(seam));
                seams[id] = own;
            }
            if seams == before {
                return Ok(Self(seams));
            }
        }
    }

    /// Those of one head, in order.
    pub fn segments(&self, cell: &Cell, value: NodeId, units: usize) -> Vec<Segment> {
        let (view, mut segments) = (&cell.view, Vec::new());
        let width = view.nest.cell[value].shape.width();
        let own = if view.strides[value] == 0 { width } else { view.strides[value] };
        for first in (0..width).step_by(own * if view.strides[value] == 0 { 1 } else { view.heads }) {
            let mut start = first;
            for end in self.0[value].range(first + 1..first + own).copied().chain([first + own]) {
                segments.extend((start..end).step_by(units).map(|start| Segment {
                    start,
                    columns: units.min(end - start),
                    lane: Lane::new(&view.nest, value, Column::Unit(start)),
                }));
                start = end;
            }
        }
        segments
    }

    /// Whether all segments of all values start at multiples of the units.
    pub fn are_even(&self, units: usize) -> bool {
        self.0.values().flatten().all(|seam| seam.is_multiple_of(units))
    }
}

/// The numbers of units that are worth pricing. The first gives each part of every carry and operand one segment.
pub(super) fn choices(context: &Context, chain: &Chain, seams: &[Seams]) -> Result<Vec<usize>, String> {
    let (mut passed, mut written, mut fewest) = (Vec::new(), Vec::new(), 1);
    for (index, cell) in chain.cells.iter().enumerate() {
        let nest = &cell.view.nest;
        let operands = nest.matmuls().map(|(_, left, _)| left);
        let operands = operands.filter(|left| !matches!(cell.reads.get(left), Some(Read::Stream(_))));
        let carries = cell.reads.iter().filter(|(_, read)| matches!(read, Read::Carry { .. }));
        passed.extend(operands.chain(carries.map(|(&carry, _)| carry)).map(|value| (index, value)));
        written.extend(nest.writes.iter().map(|write| (index, write.value)));
        for value in chain.handed_over(index) {
            ensure!(
                seams[index].0[value].is_empty(),
                "{} passes between layers as a join",
                mention(context, nest, value)
            );
            fewest = fewest.max(cell.view.span(value));
            passed.push((index, value));
        }
    }
    let segments =
        |&(cell, value): &(usize, NodeId), units| seams[cell].segments(&chain.cells[cell], value, units);
    let parts =
        if passed.is_empty() { &written } else { &passed }.iter().flat_map(|it| segments(it, usize::MAX));
    let widths = BTreeSet::from_iter(parts.map(|part| part.columns));
    let widest = widths.last().copied().unwrap_or(1);
    let overflowing = |units: usize| passed.iter().find(|it| segments(it, units).len() > MOST_SEGMENTS);
    if let Some(&(cell, value)) = overflowing(widest) {
        return Err(too_many_pieces(context, &chain.cells[cell], value));
    }
    let folds = widest.div_ceil(8 * MOST_WARPS);
    let folded = (2..=MOST_FOLDS).contains(&folds).then(|| widest.div_ceil(folds).next_multiple_of(8));
    let narrower = widths.iter().rev().skip(1).copied().filter(|&units| units >= 8);
    let others =
        folded.into_iter().chain(narrower).filter(|&units| units >= fewest && overflowing(units).is_none());
    let mut choices = vec![widest];
    for units in others {
        if choices.len() <= OTHER_CHOICES
            && choices.iter().all(|known| known.div_ceil(8) != units.div_ceil(8))
        {
            choices.push(units);
        }
    }
    Ok(choices)
}

fn too_many_pieces(context: &Context, cell: &Cell, value: NodeId) -> String {
    format!(
        "{} is joined from more than {MOST_SEGMENTS} pieces, or shifts its columns at each step",
        mention(context, &cell.view.nest, value)
    )
}
