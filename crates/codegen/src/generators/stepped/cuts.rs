//! Cuts a cell wherever one thread needs what others computed. Cut values pass through memory to a later launch.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Cut, Nest, NodeId, Use};
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Arena, Binary, Extent, Op, Reduction};

use super::library::{Call, Staging};
use super::operands::Operands;
use super::slices::sliced;
use super::variant::Variant;
use super::{hyperplane, limits};
use crate::cell::lanes;
use crate::cell::matmuls::packable;
use crate::cell::pre_tiled::PreTiledOperands;
use crate::cuda::pointer;
use crate::emit::PlanBuilder;
use crate::storage::ScratchId;

pub(super) struct Cuts<'a> {
    pub nest: &'a Nest,
    pub member: Member,
    pub variant: Variant,
    pub rows: Vec<usize>,
    pub cells: Vec<usize>,
    /// The cut values of one hyperplane, as `[cell][row][column]`.
    pub stored: BTreeMap<NodeId, ScratchId>,
    /// The first launch that can compute each value.
    pub level: Arena<NodeId, usize>,
    pub calls: Vec<Call>,
    pub staged: BTreeMap<NodeId, Staging>,
    /// The operands of warpgroups that are gathered at each hyperplane, pre-tiled for each cell.
    pub gathered: BTreeMap<NodeId, PreTiledOperands>,
}

impl<'a> Cuts<'a> {
    pub fn new(
        plan: &mut PlanBuilder<'a>,
        wavefront: &Wavefront,
        member: &Member,
        variant: Variant,
        operands: &Operands,
    ) -> Self {
        let nest = &plan.context.schedule.nests.nests[member.nest];
        let (rows, cells) = member.rows_and_cells(&plan.context.schedule.nests);
        let (stored, staged) = (BTreeMap::new(), BTreeMap::new());
        let mut cuts = Self {
            nest,
            member: member.clone(),
            variant,
            rows,
            cells,
            stored,
            level: Arena::default(),
            calls: Vec::new(),
            staged,
            gathered: BTreeMap::new(),
        };
        let by_library = nest.matmuls().filter(|&(matmul, ..)| {
            matches!(variant, Variant::LibraryFused | Variant::LibraryUnfused)
                && Call::is_possible(plan.context, nest, &cuts.cells, matmul)
        });
        let by_library: BTreeSet<_> = by_library.map(|(matmul, ..)| matmul).collect();

        choose(nest, variant, &by_library).into_iter().for_each(|node| cuts.store(plan, node));
        for &matmul in &by_library {
            let operand = nest.cell[matmul].args()[0];
            let staging =
                cuts.staged.entry(operand).or_insert_with(|| Staging::new(plan, wavefront, member, operand));
            let (left, result) = (staging.scratch, cuts.stored[&matmul]);
            cuts.calls.push(Call::new(plan, member, matmul, left, result));
        }
        if let Variant::Warpgroups(tiling) = variant {
            let packed =
                nest.matmuls().filter(|&(matmul, ..)| packable(plan.context, nest, matmul).is_some());
            let lefts: BTreeSet<_> = packed.map(|(_, left, _)| left).collect();
            for operand in lefts.into_iter().filter(|&left| !operands.is_direct(member.nest, left)) {
                let (shape, name) = (&nest.cell[operand].shape, lanes::name(plan.context, nest, operand));
                let extents =
                    |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| nest.axes[axis].extent));
                let rows = [extents(&cuts.rows), vec![Extent::Fixed(shape.rows())]].concat();
                let pre_tiled = PreTiledOperands::new(
                    plan,
                    &name,
                    tiling.form(plan.context, shape.width()),
                    extents(&cuts.cells),
                    rows,
                );
                cuts.gathered.insert(operand, pre_tiled);
            }
        }
        cuts.level = nest.phases(|Use { user, value, cut }| {
            let is_operand = cut == Some(Cut::Operand);
            if is_operand && by_library.contains(&user) {
                let is_forwarded = cuts.staged[&value].forwarded.is_some();
                return if is_forwarded { 0 } else { usize::from(cuts.is_collective(value)) + 1 };
            }
            let is_gathered = is_operand
                && packable(plan.context, nest, user).is_some()
                && cuts.gathered.contains_key(&value);
            usize::from(cuts.stored.contains_key(&value)) + usize::from(is_gathered)
        });
        // Users in the same launch still compute these themselves, so no level changes.
        for node in limits::too_long_to_redo(nest, &cuts.level, |node| cuts.stored.contains_key(&node)) {
            cuts.store(plan, node);
        }
        cuts
    }

    fn store(&mut self, plan: &mut PlanBuilder, node: NodeId) {
        let dtype = self.nest.cell[node].dtype;
        let element = (pointer(dtype), dtype.held_as().bytes());
        self.stored.insert(node, hyperplane::scratch(plan, &self.member, node, "all", element));
    }

    /// Whether a value exists only in memory, because no thread computes a column of it on its own.
    pub fn is_collective(&self, node: NodeId) -> bool {
        self.stored.contains_key(&node)
            && matches!(
                self.nest.cell[node].op(),
                Some(Op::Reduce(_) | Op::Concat | Op::RunningSum { .. } | Op::Scatter { .. } | Op::ArgSort)
            )
            || self.calls.iter().any(|call| call.matmul == node)
    }

    /// The first launch that can use a value.
    pub fn loaded_at(&self, node: NodeId) -> usize {
        self.level[node] + usize::from(self.stored.contains_key(&node))
    }

    /// The first launch whose threads can hold a value.
    pub fn stored_at(&self, node: NodeId) -> usize {
        self.level[node] + usize::from(self.is_collective(node))
    }
}

/// The values that pass through memory.
fn choose(nest: &Nest, variant: Variant, by_library: &BTreeSet<NodeId>) -> BTreeSet<NodeId> {
    let mut stored = by_library.clone();
    for Use { user, value, cut } in nest.uses() {
        match cut {
            Some(Cut::Operand | Cut::Matrix) if by_library.contains(&user) => {}
            Some(Cut::Operand | Cut::Matrix | Cut::Rearrange | Cut::Index | Cut::Row) => {
                let (whole, _) = sliced(nest, value);
                stored.extend(nest.cell[whole].source().is_none().then_some(whole));
                stored.extend((cut == Some(Cut::Row)).then_some(user));
            }
            Some(Cut::Reduction) => stored.extend([user]),
            // The parts of a concatenation go straight to where it is written, unless the cell goes on to use it.
            Some(Cut::Concat) | None => {}
        }
        stored.extend((nest.cell[value].op() == Some(&Op::Concat)).then_some(value));
    }
    stored.extend(tied_with_largest(nest));
    if variant == Variant::LibraryUnfused {
        let computes = |op: &Op| !matches!(op, Op::Constant(..) | Op::Slice { .. } | Op::Concat);
        stored.extend(nest.cell.ids().filter(|&id| nest.cell[id].op().is_some_and(computes)));
    }
    // Later launches redo elementwise work, which is cheaper than a trip through memory, but never a matmul.
    if !stored.is_empty() {
        stored.extend(nest.matmuls().map(|(matmul, ..)| matmul));
    }
    limits::cut_wide_values(nest, &mut stored);
    stored
}

/// The computed floats that are tested for being their row's largest. Two kernels may round a product and a sum
/// differently, and then no column would be.
fn tied_with_largest(nest: &Nest) -> impl Iterator<Item = NodeId> {
    let tests = nest.cell.values().filter(|node| node.op() == Some(&Op::Binary(Binary::Equal)));
    let sides = tests.flat_map(|test| [[0, 1], [1, 0]].map(|order| order.map(|side| test.args()[side])));
    let tied = sides.filter(|&[row, largest]| {
        nest.cell[largest].op() == Some(&Op::Reduce(Reduction::Max)) && nest.cell[largest].args() == [row]
    });
    let wholes = tied.map(|[row, _]| sliced(nest, row).0);
    wholes.filter(|&whole| nest.cell[whole].dtype.is_float() && nest.cell[whole].source().is_none())
}
