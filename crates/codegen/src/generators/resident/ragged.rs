//! Finds the steps that every row of a tile has finished, or not yet begun. They need no matmuls and no waits.

use wavefold_ir::nests::{Nests, NodeId, RowLength, Source};
use wavefold_ir::{Affine, Op, Var};

use super::chain::{Cell, Chain, Read};
use crate::cuda::{Expr, exprs};
use crate::emit::KernelBuilder;

/// Where a cell reads a step's position in its row, and that row's length.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Ends {
    row: RowLength,
    position: Source,
    length: Source,
}

impl Ends {
    /// Those of each cell, if layers that hand values to each other would skip the same steps.
    /// Neither value then needs the producers: a position follows from the step, and a length is carried unchanged.
    pub fn take_from(nests: &Nests, chain: &mut Chain) -> Option<Vec<Self>> {
        let all: Vec<_> = chain.cells.iter().map(|cell| Self::new(nests, cell)).collect::<Option<_>>()?;
        let comparable = all.iter().zip(&chain.cells).map(|(ends, cell)| {
            let axes = Vec::from_iter([cell.time].into_iter().chain(cell.rows.iter().copied()));
            let sources = [&ends.position, &ends.length];
            let renumber =
                |axis| Affine::axis(axes.iter().position(|&own| own == axis).expect("checked first"));
            let ignores_layer =
                sources.iter().flat_map(|source| source.axes()).all(|axis| axes.contains(&axis));
            ignores_layer.then(|| sources.map(|source| source.substitute(&renumber)))
        });
        let comparable: Vec<_> = comparable.collect();
        let agree = comparable.iter().all(|sources| sources.is_some() && *sources == comparable[0]);
        (agree || chain.runs.iter().all(|run| run.feeds.is_empty())).then_some(())?;
        for (Self { row, length, .. }, cell) in all.iter().zip(&mut chain.cells) {
            cell.reads.insert(row.position, Read::Position);
            cell.reads.insert(row.length, Read::Carry { next: row.length, initial: length.clone() });
            cell.short_length = Some(row.length).filter(|&it| nests.nests[cell.nest].use_counts()[it] == 1);
        }
        Some(all)
    }

    fn new(nests: &Nests, cell: &Cell) -> Option<Self> {
        let (nest, row) = (&nests.nests[cell.nest], nests.row_length(cell.nest)?);
        let keeps = |write_value: NodeId| {
            let idle = idle_value(nests, cell, write_value);
            matches!(nest.cell[idle].op(), Some(Op::Constant(..)))
                || matches!(cell.reads.get(&idle), Some(Read::Carry { .. }))
        };
        let stays = |(&node, read): (&NodeId, &Read)| match read {
            Read::Carry { next, .. } => idle_value(nests, cell, *next) == node,
            _ => true,
        };
        (nest.writes.iter().all(|write| keeps(write.value)) && cell.reads.iter().all(stays)).then_some(())?;

        let [position, length] = [row.position, row.length].map(|node| nest.cell[node].source().cloned());
        let ends = Self { row, position: position?, length: length? };
        let is_chosen_by_layer = match &ends.position {
            Source::At(_) => true,
            Source::Pick { index, options, otherwise } => {
                index.axes().all(|axis| cell.is_fixed(axis))
                    && options.iter().chain([&**otherwise]).all(|option| option.as_access().is_some())
            }
        };
        let counts_steps = ends.position.accesses().all(|access| slope(&access.index[0], cell).is_some());
        let is_ready = cell.reads.get(&row.length) == Some(&Read::Stream(Some(ends.length.clone())))
            && !ends.length.axes().contains(&cell.time);
        let are_plain = nest.matmuls().all(|(_, left, _)| left != row.position && left != row.length);
        let is_checked = nest.cell.values().any(|node| matches!(node.op(), Some(Op::Check(_))));
        (!is_checked && is_chosen_by_layer && counts_steps && is_ready && are_plain).then_some(ends)
    }

    /// Whether the idle steps of some layer come first, and whether those of some layer come last.
    pub fn sides(&self, cell: &Cell) -> [bool; 2] {
        [-1, 1].map(|way| self.position.accesses().any(|access| slope(&access.index[0], cell) == Some(way)))
    }

    /// The value that holds a step's position, and what it is at a point.
    pub fn position(&self, code: &mut KernelBuilder, point: &[Expr]) -> (NodeId, Expr) {
        (
            self.row.position,
            code.choose(&self.position, point, &|code, access| code.affine(&access.index[0], point)),
        )
    }

    /// Narrows the block's iterations to those in which one of its rows has work. `point` is at the launch's first step.
    pub fn skip(&self, code: &mut KernelBuilder, cell: &Cell, block: &Expr, point: &[Expr]) {
        let (_, first) = self.position(code, point);
        let rises = code
            .choose(&self.position, point, &|_, access| (slope(&access.index[0], cell) == Some(1)).into());
        let length = code.source(&self.length, point).of_row();
        code.run(block.dot("skip_idle_steps").call(exprs![first, rises, length]));
    }
}

/// What a result of a ragged cell is beyond the end of its row.
pub(super) fn idle_value(nests: &Nests, cell: &Cell, result: NodeId) -> NodeId {
    nests.nests[cell.nest].cell[result].args()[2]
}

/// 1 or -1, if that is what each step adds to an index that nothing else but sizes affects.
fn slope(index: &Affine, cell: &Cell) -> Option<i64> {
    let varying: Vec<_> = index.terms().filter(|(var, _)| !matches!(var, Var::Size(_))).collect();
    if let [(&Var::Axis(axis), slope @ (-1 | 1))] = varying[..] {
        (axis == cell.time).then_some(slope)
    } else {
        None
    }
}
