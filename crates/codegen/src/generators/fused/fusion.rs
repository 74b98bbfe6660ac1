//! A cell with the maps around it, as values in registers (fragments) and in shared memory (shared tiles).

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Accumulations, Enclosure, Nest, NestId, Node, NodeId, NodeKind, Source};
use wavefold_ir::{Arena, DType, Extent, Layout, Op, Sizes, ensure};

use crate::cell::lanes;
use crate::cell::matmuls::packable;
use crate::context::{Context, points, reduction_beyond_f32};

/// A fragment has 64 rows, and with fewer than this it would be nearly all padding.
const FEWEST_ROWS: usize = 8;

/// A cell that the generator can run.
#[derive(Clone, Debug)]
pub(super) struct Fusion {
    pub nest: Nest,
    /// The nests of other stages that it does too.
    pub neighbours: Vec<NestId>,
    /// Each has one matmul, since an instruction adds one onto its accumulator.
    pub accumulations: Accumulations,
    pub time: Option<usize>,
    /// Points that differ only in these axes share their matrices. Each has `tensor_rows` rows.
    pub rows: Vec<usize>,
    pub tensor_rows: usize,
    pub cells: Vec<usize>,
    pub shared_tiles: BTreeMap<NodeId, SharedTile>,
    /// The values that some warpgroup needs every column of.
    pub is_whole: Arena<NodeId, bool>,
}

/// A value that is converted into shared memory: a matrix, or a left side that is the same at every step.
#[derive(Clone, Copy, Debug)]
pub(super) struct SharedTile {
    pub read: NodeId,
    pub kind: Lines,
    /// Of a matrix; a left side has the block's rows.
    pub lines: usize,
    pub width: usize,
    pub start: usize,
    pub stride: usize,
    pub is_steady: bool,
}

/// What lies side by side in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lines {
    RowsOfLeft,
    Rows,
    Columns,
}

impl Fusion {
    /// Fails with the reason why the cell cannot be fused.
    pub fn new(context: &Context, enclosure: Enclosure, time: Option<usize>) -> Result<Self, String> {
        let Enclosure { mut nest, neighbours, .. } = enclosure;
        for node in nest.cell.values_mut() {
            if let Some(constant) = node.source().and_then(|source| constant(context, source)) {
                node.kind = NodeKind::Op(constant, Vec::new());
            }
        }
        ensure!(!nest.cell.values().any(Node::can_fail), "it checks or looks up values");
        if let Some(reduction) = reduction_beyond_f32(&context.schedule.nests, &nest) {
            return Err(format!(
                "`{}` is a reduction that f32 cannot hold",
                lanes::name(context, &nest, reduction)
            ));
        }
        let varying = nest.varying_axes();
        let is_steady = |node: NodeId| time.is_none_or(|time| !varying[node].contains(&time));

        let mut shared_tiles = BTreeMap::new();
        for (matmul, left, matrix) in nest.matmuls() {
            let name = |node| lanes::name(context, &nest, node);
            let dtype = nest.cell[matmul].dtype;
            ensure!(dtype == DType::F32, "the matrix `{}` is {dtype}", name(matrix));
            let shared_tile = SharedTile::of_matrix(&nest, matrix, is_steady(matrix));
            let shared_tile =
                shared_tile.ok_or_else(|| format!("the matrix `{}` is computed, not read", name(matrix)))?;
            let earlier = shared_tiles.insert(matrix, shared_tile);
            // A carried matrix is not in memory, and one value has one shared tile.
            let is_carried = nest.carry(shared_tiles[&matrix].read).is_some();
            ensure!(!is_carried, "the matrix `{}` is carried from step to step", name(matrix));
            let on_both_sides = |node| format!("`{}` is on both sides of matmuls", name(node));
            ensure!(earlier.is_none_or(|it| it.kind != Lines::RowsOfLeft), "{}", on_both_sides(matrix));
            let width = nest.cell[left].shape.width();
            ensure!(
                width > 1 && nest.cell[matmul].shape.width() > 1,
                "`{}` is one row or column",
                name(matrix)
            );
            if nest.cell[left].source().is_some() && is_steady(left) {
                let shared_tile = SharedTile {
                    read: left,
                    kind: Lines::RowsOfLeft,
                    lines: 0,
                    width,
                    start: 0,
                    stride: width,
                    is_steady: true,
                };
                ensure!(
                    shared_tiles.entry(left).or_insert(shared_tile).kind == Lines::RowsOfLeft,
                    "{}",
                    on_both_sides(left)
                );
            }
        }
        let free = (0..nest.axes.len()).filter(|&axis| Some(axis) != time);
        let (rows, cells) =
            free.partition(|axis| nest.matmuls().all(|(_, _, matrix)| !varying[matrix].contains(axis)));
        let is_whole = nest.cell.map(|_| false);
        let accumulations = Accumulations::new(&nest, |_, _, sum| sum.matmuls.len() == 1);
        let mut fusion = Self {
            nest,
            neighbours,
            accumulations,
            time,
            rows,
            tensor_rows: 1,
            cells,
            shared_tiles,
            is_whole,
        };
        fusion.analyse().ok_or("it slices, joins or looks up values, or stores only some of their rows")?;
        ensure!(
            fusion.all_rows(&context.sizes) >= FEWEST_ROWS,
            "fewer than {FEWEST_ROWS} rows share its matrices"
        );
        Ok(fusion)
    }

    /// None unless every value that is held in fragments can be.
    fn analyse(&mut self) -> Option<()> {
        let (values, nest) = (self.values(), &self.nest);
        self.tensor_rows = values.iter().map(|&id| nest.cell[id].shape.rows()).max()?;
        let suits = |id: &NodeId| match &nest.cell[*id].kind {
            NodeKind::Read(_) => true,
            NodeKind::Op(op, _) => {
                op.is_elementwise()
                    || matches!(op, Op::Constant(..) | Op::Columns(_) | Op::MatMul | Op::Reduce(_))
            }
            NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => false,
        };
        let fills_rows = |id: NodeId| nest.cell[id].shape.rows() == self.tensor_rows;
        (values.iter().all(|id| suits(id) && self.tensor_rows.is_multiple_of(nest.cell[*id].shape.rows()))
            && nest.writes.iter().all(|write| {
                fills_rows(write.value) && write.only_at.iter().all(|(axis, _)| !self.rows.contains(axis))
            }))
        .then_some(())?;
        // A carry is whole if its next value is, and the other way round, which may take several rounds to settle.
        for _ in 0..=self.nest.carries.len() {
            for &id in values.iter().rev() {
                let needs_whole = self.is_whole[id] || nest.uses_by(id).any(|used| used.cut.is_some());
                self.needs(id).into_iter().for_each(|arg| self.is_whole[arg] |= needs_whole);
            }
            for carry in &self.nest.carries {
                let is_whole = self.is_whole[carry.read] || self.is_whole[carry.next];
                (self.is_whole[carry.read], self.is_whole[carry.next]) = (is_whole, is_whole);
            }
        }
        Some(())
    }

    /// The fragments that a value is computed from.
    pub fn needs(&self, id: NodeId) -> Vec<NodeId> {
        match (self.nest.cell[id].op(), self.nest.cell[id].args()) {
            (Some(Op::MatMul), &[left, _]) => {
                Vec::from_iter(Some(left).filter(|&left| !self.is_left_shared_tile(left)))
            }
            (_, args) => args.to_vec(),
        }
    }

    /// The shared tiles that are new at each step.
    pub fn changing(&self) -> Vec<NodeId> {
        self.shared_tiles
            .iter()
            .filter(|(_, shared_tile)| !shared_tile.is_steady)
            .map(|(&id, _)| id)
            .collect()
    }

    pub fn is_left_shared_tile(&self, id: NodeId) -> bool {
        self.shared_tiles.get(&id).is_some_and(|shared_tile| shared_tile.kind == Lines::RowsOfLeft)
    }

    /// Every value that is held in fragments, each after those that it needs.
    pub fn values(&self) -> Vec<NodeId> {
        let roots = self
            .nest
            .writes
            .iter()
            .map(|write| write.value)
            .chain(self.nest.carries.iter().flat_map(|it| [it.read, it.next]));
        let mut is_needed = self.nest.cell.map(|_| false);
        roots.for_each(|root| is_needed[root] = true);
        for id in self.nest.cell.ids().rev() {
            self.needs(id).into_iter().for_each(|arg| is_needed[arg] |= is_needed[id]);
        }
        self.nest.cell.ids().filter(|&id| is_needed[id]).collect()
    }

    pub fn extents(&self, axes: &[usize]) -> Vec<Extent> {
        axes.iter().map(|&axis| self.nest.axes[axis].extent).collect()
    }

    pub fn all_rows(&self, sizes: &Sizes) -> usize {
        points(&self.extents(&self.rows), sizes).saturating_mul(self.tensor_rows)
    }
}

/// Whether some matrix is new at each step or in each call.
pub(super) fn multiplies_data(context: &Context, nest: &Nest, time: Option<usize>) -> bool {
    let changes = |axes: BTreeSet<usize>| time.is_some_and(|time| axes.contains(&time));
    nest.matmuls().any(|(matmul, ..)| packable(context, nest, matmul).is_none_or(changes))
}

/// The constant that a source yields, if it is one that was moved out of a cell.
pub(super) fn constant(context: &Context, source: &Source) -> Option<Op> {
    let nests = &context.schedule.nests;
    let (nest, value) = nests.writers()[source.as_access()?.buffer]?;
    nests.nests[nest].cell[value].op().filter(|op| matches!(op, Op::Constant(..))).cloned()
}

impl SharedTile {
    /// None unless the matrix is read as it lies, or with its two dimensions narrowed or swapped.
    fn of_matrix(nest: &Nest, matrix: NodeId, is_steady: bool) -> Option<Self> {
        let node = &nest.cell[matrix];
        let (read, layout) = match (node.op(), node.args()) {
            (Some(Op::Rearrange(layout)), &[read]) => (read, layout.clone()),
            _ => (matrix, Layout::dense(&node.shape)),
        };
        nest.cell[read].source()?;
        let (kind, (lines, stride), width) = match layout.dimensions[..] {
            [lines, (width, 1)] => (Lines::Rows, lines, width),
            [(width, 1), lines] => (Lines::Columns, lines, width),
            _ => return None,
        };
        Some(Self { read, kind, lines, width, start: layout.start, stride, is_steady })
    }

    pub fn is_aligned(&self, nest: &Nest) -> bool {
        [self.width, self.start, self.stride, nest.cell[self.read].shape.elements()]
            .iter()
            .all(|count| count % 4 == 0)
    }
}
