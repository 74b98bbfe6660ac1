//! The fused generator: a reduce and the maps around it in one kernel, when the cell multiplies by matrices that are
//! new at each step or for each group of rows. Everything between the inputs and the results stays on chip.

mod kernel;
mod patterns;
mod shape;

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Carry, Enclosure, Nest, NestId, NodeId, NodeKind, Source};
use wavefold_ir::schedule::{Stage, Wavefront};
use wavefold_ir::{Arena, Extent, Layout, Op, Precision, Sizes};

pub(crate) use self::shape::Shape;
use crate::Kernel;
use crate::plan::{Draft, KernelId, Launch, Strategy, points};
use crate::products::packable;

/// A strip has 64 rows, and with fewer than this it would be nearly all padding.
const FEWEST_ROWS: usize = 8;

/// A cell that the generator can run.
#[derive(Clone, Debug)]
pub(crate) struct Fusion {
    nest: Nest,
    /// The nests of other stages that it does too.
    pub neighbours: Vec<NestId>,
    carries: Vec<Carry>,
    time: Option<usize>,
    /// Points that differ only in these axes share their matrices. Each has `tensor_rows` rows.
    rows: Vec<usize>,
    tensor_rows: usize,
    cells: Vec<usize>,
    panels: BTreeMap<NodeId, Panel>,
    /// The values that some warpgroup needs every column of.
    is_whole: Arena<NodeId, bool>,
}

/// A value that is converted into shared memory: a matrix, or a left side that is the same at every step.
#[derive(Clone, Copy, Debug)]
struct Panel {
    read: NodeId,
    kind: Lines,
    /// Of a matrix; a left side has the block's rows.
    lines: usize,
    width: usize,
    start: usize,
    stride: usize,
    is_steady: bool,
}

/// What lies side by side in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lines {
    RowsOfLeft,
    Rows,
    Columns,
}

#[derive(Clone, Debug)]
pub(crate) struct Fused {
    kernel: KernelId,
    shape: Shape,
    rows: Vec<Extent>,
    cells: Vec<Extent>,
}

impl Fusion {
    pub fn find(draft: &Draft, wavefront: &Wavefront) -> Option<Self> {
        let (request, [member]) = (draft.request, &wavefront.members[..]) else { return None };
        let is_half = matches!(request.precision, Precision::F16 | Precision::Bf16);
        let is_plain = member.bound.is_empty() && member.normal.iter().sum::<i64>() <= 1;
        (is_half && is_plain && request.strategy == Strategy::Auto && request.target.has_warpgroups())
            .then_some(())?;
        let parallel = draft.schedule.run.iter().filter_map(|stage| match stage {
            Stage::Wavefront(Wavefront { members }) if members.len() == 1 && members[0].sweep.is_none() => {
                Some(members[0].nest)
            }
            _ => None,
        });
        let enclose = |parallel: &[NestId]| draft.schedule.nests.enclose(member.nest, member.sweep, parallel);
        let all = enclose(&Vec::from_iter(parallel))
            .filter(|all| multiplies_data(draft, &all.nest, member.sweep))?;
        // A neighbour that does not suit is better left outside than the whole given up.
        let neighbours = all.neighbours.clone();
        let but =
            |unwanted: &NestId| Vec::from_iter(neighbours.iter().copied().filter(|nest| nest != unwanted));
        let fewer = neighbours.iter().map(but).chain([Vec::new()]).filter_map(|kept| enclose(&kept));
        [all].into_iter().chain(fewer).find_map(|enclosure| Self::new(draft, enclosure, member.sweep))
    }

    fn new(draft: &Draft, enclosure: Enclosure, time: Option<usize>) -> Option<Self> {
        let Enclosure { mut nest, neighbours, carries } = enclosure;
        multiplies_data(draft, &nest, time).then_some(())?;
        for node in nest.cell.values_mut() {
            if let Some(constant) = node.source().and_then(|source| constant(draft, source)) {
                node.kind = NodeKind::Op(constant, Vec::new());
            }
        }
        let varying = nest.varying_axes();
        let is_steady = |node: NodeId| time.is_none_or(|time| !varying[node].contains(&time));

        let mut panels = BTreeMap::new();
        for (product, left, matrix) in nest.products() {
            let earlier = panels.insert(matrix, Panel::of_matrix(&nest, matrix, is_steady(matrix))?);
            // A carried matrix is not in memory, and one value has one panel.
            let is_carried = carries.iter().any(|carry| carry.read == panels[&matrix].read);
            (!is_carried && earlier.is_none_or(|it: Panel| it.kind != Lines::RowsOfLeft)).then_some(())?;
            let width = nest.cell[left].shape.width();
            (width > 1 && nest.cell[product].shape.width() > 1).then_some(())?;
            if nest.cell[left].source().is_some() && is_steady(left) {
                let panel = Panel {
                    read: left,
                    kind: Lines::RowsOfLeft,
                    lines: 0,
                    width,
                    start: 0,
                    stride: width,
                    is_steady: true,
                };
                (panels.entry(left).or_insert(panel).kind == Lines::RowsOfLeft).then_some(())?;
            }
        }
        let free = (0..nest.axes.len()).filter(|&axis| Some(axis) != time);
        let (rows, cells) =
            free.partition(|axis| nest.products().all(|(_, _, matrix)| !varying[matrix].contains(axis)));
        let is_whole = nest.cell.map(|_| false);
        let mut fusion =
            Self { nest, neighbours, carries, time, rows, tensor_rows: 1, cells, panels, is_whole };
        fusion.analyse()?;
        (fusion.all_rows(&draft.sizes) >= FEWEST_ROWS && !fusion.shapes(draft).is_empty()).then_some(fusion)
    }

    /// None unless every value that is held in strips can be.
    fn analyse(&mut self) -> Option<()> {
        let (values, nest) = (self.values(), &self.nest);
        self.tensor_rows = values.iter().map(|&id| nest.cell[id].shape.rows()).max()?;
        let suits = |id: &NodeId| match &nest.cell[*id].kind {
            NodeKind::Read(_) => true,
            NodeKind::Op(op, _) => {
                op.is_elementwise()
                    || matches!(op, Op::Constant(..) | Op::Columns(_) | Op::MatMul | Op::Reduce(_))
            }
            NodeKind::Lookup(_) | NodeKind::Total(..) | NodeKind::Position => false,
        };
        let fills_rows = |id: NodeId| nest.cell[id].shape.rows() == self.tensor_rows;
        (values.iter().all(|id| suits(id) && self.tensor_rows.is_multiple_of(nest.cell[*id].shape.rows()))
            && nest.writes.iter().all(|write| {
                fills_rows(write.value) && write.only_at.iter().all(|(axis, _)| !self.rows.contains(axis))
            }))
        .then_some(())?;
        // A carry is whole if its next value is, and the other way round, which may take several rounds to settle.
        for _ in 0..=self.carries.len() {
            for &id in values.iter().rev() {
                let needs_whole =
                    self.is_whole[id] || matches!(nest.cell[id].op(), Some(Op::MatMul | Op::Reduce(_)));
                self.needs(id).into_iter().for_each(|arg| self.is_whole[arg] |= needs_whole);
            }
            for carry in &self.carries {
                let is_whole = self.is_whole[carry.read] || self.is_whole[carry.next];
                (self.is_whole[carry.read], self.is_whole[carry.next]) = (is_whole, is_whole);
            }
        }
        Some(())
    }

    /// The strips that a value is computed from.
    fn needs(&self, id: NodeId) -> Vec<NodeId> {
        match (self.nest.cell[id].op(), self.nest.cell[id].args()) {
            (Some(Op::MatMul), &[left, _]) => {
                Vec::from_iter(Some(left).filter(|&left| !self.is_left_panel(left)))
            }
            (_, args) => args.to_vec(),
        }
    }

    /// The panels that are new at each step.
    fn changing(&self) -> Vec<NodeId> {
        self.panels.iter().filter(|(_, panel)| !panel.is_steady).map(|(&id, _)| id).collect()
    }

    fn is_left_panel(&self, id: NodeId) -> bool {
        self.panels.get(&id).is_some_and(|panel| panel.kind == Lines::RowsOfLeft)
    }

    /// Every value that is held in strips, each after those that it needs.
    fn values(&self) -> Vec<NodeId> {
        let roots = self
            .nest
            .writes
            .iter()
            .map(|write| write.value)
            .chain(self.carries.iter().flat_map(|it| [it.read, it.next]));
        let mut is_needed = self.nest.cell.map(|_| false);
        roots.for_each(|root| is_needed[root] = true);
        for id in self.nest.cell.ids().rev() {
            self.needs(id).into_iter().for_each(|arg| is_needed[arg] |= is_needed[id]);
        }
        self.nest.cell.ids().filter(|&id| is_needed[id]).collect()
    }

    fn extents(&self, axes: &[usize]) -> Vec<Extent> {
        axes.iter().map(|&axis| self.nest.axes[axis].extent).collect()
    }

    fn all_rows(&self, sizes: &Sizes) -> usize {
        points(&self.extents(&self.rows), sizes).saturating_mul(self.tensor_rows)
    }
}

/// Whether some matrix is new at each step or in each call.
fn multiplies_data(draft: &Draft, nest: &Nest, time: Option<usize>) -> bool {
    let changes = |axes: BTreeSet<usize>| time.is_some_and(|time| axes.contains(&time));
    nest.products().any(|(product, ..)| packable(draft, nest, product).is_none_or(changes))
}

/// The constant that a source yields, if it is one that was moved out of a cell.
fn constant(draft: &Draft, source: &Source) -> Option<Op> {
    let nests = &draft.schedule.nests;
    let (nest, value) = nests.writers()[source.as_access()?.buffer]?;
    nests.nests[nest].cell[value].op().filter(|op| matches!(op, Op::Constant(..))).cloned()
}

impl Panel {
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

    fn is_aligned(&self, nest: &Nest) -> bool {
        [self.width, self.start, self.stride, nest.cell[self.read].shape.elements()]
            .iter()
            .all(|count| count % 4 == 0)
    }
}

pub(crate) fn generate(draft: &mut Draft, fusion: &Fusion, shape: Shape) -> Fused {
    let rows = [fusion.extents(&fusion.rows), vec![Extent::Fixed(fusion.tensor_rows)]].concat();

    Fused { kernel: kernel::write(draft, fusion, shape), shape, rows, cells: fusion.extents(&fusion.cells) }
}

impl Fused {
    pub fn launch(&self, sizes: &Sizes) -> Launch {
        let per_cell = points(&self.rows, sizes).div_ceil(self.shape.rows() * self.shape.turns);
        let blocks = per_cell.saturating_mul(points(&self.cells, sizes));
        Launch { kernel: self.kernel, blocks, integers: vec![per_cell as i64] }
    }

    pub fn describe(&self, kernels: &Arena<KernelId, Kernel>) -> Vec<String> {
        vec![
            "fused with the maps around it:".into(),
            format!("  {}", kernels[self.kernel].summary()),
            format!("  in {}", self.shape),
        ]
    }
}
