//! The stepped variant for cells of large tensors, such as those of convolutions and of graphs. It stores no views.
//!
//! A launch ends only where threads need what others have computed. Each matmul loads its operands through their index
//! maps, and all that follows from it element by element is its epilogue. A convolutional LSTM is one launch for each step.
//!
//! | Module | Decides |
//! |---|---|
//! | `levels` | which values are stored, and the first launch that can compute each |
//! | `pieces` | into which parts a stored value is cut, so that each comes from one part of every join |
//! | `tasks`, `products` | which pieces the same blocks compute, and from which matmuls and reductions |
//! | `windows`, `tiling` | what a block loads for its rows, and the shape of its tile |
//! | `scatters` | which scatters become gathers |
//! | `kernel`, `multiply`, `teams`, `pack` | nothing more: they write the kernels |

mod cost;
mod kernel;
mod levels;
mod multiply;
mod pack;
mod pieces;
mod products;
mod scatters;
mod tasks;
mod teams;
mod tiling;
mod windows;

use std::collections::BTreeMap;
use std::fmt;

use wavefold_ir::Op;
use wavefold_ir::nests::{Nest, Node, NodeId, NodeKind};
use wavefold_ir::schedule::Wavefront;

use self::tasks::{Cell, Kind, Task};
use super::grid;
use crate::cell::matmuls::packable;
use crate::context::Context;
use crate::emit::{MOST_PARAMETERS, within_limit};
use crate::mapped::{Tile, is_view, prepared};

/// Views of smaller tensors cost little to store.
pub(super) const LARGE_TENSOR: usize = 1024;
/// The rows that fill a tile.
const TALL_MATMUL: usize = 64;
/// Each launch evaluates a cell anew, so a much larger one would take long to plan.
const MOST_VALUES: usize = 2000;
/// That evaluation is recursive.
const LONGEST_CHAIN: usize = 300;

/// The tasks of a wavefront's members.
pub(super) struct Division {
    cells: Vec<Cell>,
}

impl Division {
    /// Whether a wavefront has views of tensors with at least so many numbers, or large matmuls of data, and so may gain.
    pub fn suits(context: &Context, wavefront: &Wavefront, fewest: usize) -> bool {
        wavefront.members.iter().any(|member| {
            let nest = &context.schedule.nests.nests[member.nest];
            let is_large = |node: &Node| node.shape.rows() > 1 && node.shape.elements() >= fewest;
            let moves = |node: &Node| matches!(node.op(), Some(Op::Rearrange(_) | Op::Concat | Op::Gather));
            let takes_launches =
                nest.uses().any(|it| it.cut.is_some() && nest.cell[it.value].source().is_none());
            // Only this variant gives tensor cores a matrix that is no weight.
            let multiplies_data = nest.matmuls().any(|(matmul, ..)| {
                let is_tall = nest.cell[matmul].shape.rows() >= TALL_MATMUL && context.weights_are_ready;
                is_tall && is_large(&nest.cell[matmul]) && packable(context, nest, matmul).is_none()
            });
            multiplies_data || takes_launches && nest.cell.values().any(|node| is_large(node) && moves(node))
        })
    }

    /// None unless all its operations can be found element by element.
    pub fn new(context: &Context, wavefront: &Wavefront) -> Option<Self> {
        let all = &context.schedule.nests;
        let nests =
            Vec::from_iter(wavefront.members.iter().map(|member| prepared(all, &all.nests[member.nest])));
        let is_possible = |nest: &Nest| {
            nest.cell.len() <= MOST_VALUES
                && nest.phases(|_| 1).values().all(|&depth| depth <= LONGEST_CHAIN)
                && nest.cell.ids().all(|id| has_elements(context, nest, id))
        };
        nests.iter().all(is_possible).then_some(())?;
        let cells =
            wavefront.members.iter().zip(nests).map(|(member, nest)| Cell::new(context, member, nest.into()));
        let mut division = Self { cells: cells.collect::<Option<_>>()? };
        for level in 0..division.levels() {
            tiling::choose(context, &mut division.cells, level)?;
        }
        let mut tasks = division.cells.iter().flat_map(|cell| &cell.tasks);
        (division.levels() > 0 && tasks.all(|task| task.parameters() <= MOST_PARAMETERS)).then_some(division)
    }

    /// The tasks of each launch of a hyperplane. Those with matmuls need blocks of another shape than the rest.
    fn launches(&self) -> Vec<Vec<(&Cell, &Task)>> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for cell in &self.cells {
            for task in &cell.tasks {
                alike
                    .entry((task.level, !matches!(task.kind, Kind::Products(_))))
                    .or_default()
                    .push((cell, task));
            }
        }
        alike.into_values().flat_map(|tasks| within_limit(tasks, |(_, task)| task.parameters())).collect()
    }

    /// Those of all its matmuls on tensor cores.
    pub fn tiles(&self) -> impl Iterator<Item = Tile> {
        let products = self.cells.iter().flat_map(|cell| &cell.tasks).filter_map(|task| match &task.kind {
            Kind::Products(products) => Some(products),
            _ => None,
        });
        products.flat_map(|products| &products.shape().workload.tiles).map(|&(tile, _)| tile)
    }

    fn levels(&self) -> usize {
        self.cells.iter().flat_map(|cell| &cell.tasks).map(|task| task.level + 1).max().unwrap_or(0)
    }
}

impl fmt::Display for Division {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tiles = Vec::from_iter(self.tiles().map(|tile| tile.to_string()));
        tiles.sort();
        tiles.dedup();
        write!(f, "through index maps, with no view stored")?;
        if tiles.is_empty() { Ok(()) } else { write!(f, ", in tiles of {}", tiles.join("; ")) }
    }
}

fn has_elements(context: &Context, nest: &Nest, id: NodeId) -> bool {
    let node = &nest.cell[id];
    match &node.kind {
        NodeKind::Read(_) => true,
        NodeKind::Op(Op::Scatter { .. }, args) => {
            nest.cell[args[0]].shape.width() <= scatters::FEW_TERMS || scatters::is_sorted(context, nest, id)
        }
        NodeKind::Op(op, _) => {
            op.is_elementwise()
                || is_view(node)
                || matches!(op, Op::Constant(..) | Op::Columns(_) | Op::MatMul | Op::Reduce(_))
        }
        NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => false,
    }
}
