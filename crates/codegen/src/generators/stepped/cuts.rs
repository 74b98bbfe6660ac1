//! Cuts a cell wherever one thread needs what others computed. Cut values pass through memory to a later launch.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Nest, NodeId, NodeKind};
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Arena, Extent, Op};

use super::hyperplane;
use super::library::{Call, Staging};
use super::operands::Operands;
use super::variant::Variant;
use crate::cell::images::Images;
use crate::cell::lanes;
use crate::cell::products::packable;
use crate::emit::PlanBuilder;
use crate::storage::ScratchId;

pub(super) struct Cuts<'a> {
    pub nest: &'a Nest,
    pub member: Member,
    pub variant: Variant,
    pub rows: Vec<usize>,
    pub cells: Vec<usize>,
    /// The cut values of one hyperplane, as `[cell][row][column]`.
    pub kept: BTreeMap<NodeId, ScratchId>,
    /// The first launch that can compute each value.
    pub level: Arena<NodeId, usize>,
    pub calls: Vec<Call>,
    pub staged: BTreeMap<NodeId, Staging>,
    /// The operands of warpgroups that are gathered at each hyperplane, with an image for each cell.
    pub gathered: BTreeMap<NodeId, Images>,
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
        let (kept, staged) = (BTreeMap::new(), BTreeMap::new());
        let mut cuts = Self {
            nest,
            member: member.clone(),
            variant,
            rows,
            cells,
            kept,
            level: Arena::default(),
            calls: Vec::new(),
            staged,
            gathered: BTreeMap::new(),
        };
        let by_library = nest.products().filter(|&(product, ..)| {
            matches!(variant, Variant::LibraryFused | Variant::LibraryUnfused)
                && Call::is_possible(plan.context, nest, &cuts.cells, product)
        });
        let by_library: BTreeSet<_> = by_library.map(|(product, ..)| product).collect();

        for node in choose(nest, variant, &by_library) {
            let scratch = hyperplane::scratch(plan, member, node, "all", ("float*", size_of::<f32>()));
            cuts.kept.insert(node, scratch);
        }
        for &product in &by_library {
            let operand = nest.cell[product].args()[0];
            let staging =
                cuts.staged.entry(operand).or_insert_with(|| Staging::new(plan, wavefront, member, operand));
            let (left, result) = (staging.scratch, cuts.kept[&product]);
            cuts.calls.push(Call::new(plan, member, product, left, result));
        }
        if let Variant::Warpgroups(tiling) = variant {
            let packed =
                nest.products().filter(|&(product, ..)| packable(plan.context, nest, product).is_some());
            let lefts: BTreeSet<_> = packed.map(|(_, left, _)| left).collect();
            for operand in lefts.into_iter().filter(|&left| !operands.is_direct(member.nest, left)) {
                let (shape, name) = (&nest.cell[operand].shape, lanes::name(plan.context, nest, operand));
                let extents =
                    |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| nest.axes[axis].extent));
                let rows = [extents(&cuts.rows), vec![Extent::Fixed(shape.rows())]].concat();
                let images = Images::new(
                    plan,
                    &name,
                    tiling.form(plan.context, shape.width()),
                    extents(&cuts.cells),
                    rows,
                );
                cuts.gathered.insert(operand, images);
            }
        }
        for (id, node) in nest.cell.iter() {
            let level = if by_library.contains(&id) {
                let operand = node.args()[0];
                if cuts.staged[&operand].forwarded.is_some() { 0 } else { cuts.stored_at(operand) + 1 }
            } else {
                let awaits_image =
                    packable(plan.context, nest, id).is_some() && cuts.gathered.contains_key(&node.args()[0]);
                node.args().iter().map(|&arg| cuts.loaded_at(arg)).max().unwrap_or(0)
                    + usize::from(awaits_image)
            };
            cuts.level.push(level);
        }
        cuts
    }

    /// Whether a value exists only in memory, because no thread computes a column of it on its own.
    pub fn is_collective(&self, node: NodeId) -> bool {
        self.kept.contains_key(&node) && matches!(self.nest.cell[node].op(), Some(Op::Reduce(_) | Op::Concat))
            || self.calls.iter().any(|call| call.product == node)
    }

    /// The first launch that can use a value.
    pub fn loaded_at(&self, node: NodeId) -> usize {
        self.level[node] + usize::from(self.kept.contains_key(&node))
    }

    /// The first launch whose threads can hold a value.
    pub fn stored_at(&self, node: NodeId) -> usize {
        self.level[node] + usize::from(self.is_collective(node))
    }
}

fn choose(nest: &Nest, variant: Variant, by_library: &BTreeSet<NodeId>) -> BTreeSet<NodeId> {
    let own_products = || nest.products().filter(|(product, ..)| !by_library.contains(product));
    let is_cut = |id: NodeId, op: &Op| match op {
        Op::Constant(..) | Op::Slice { .. } => false,
        Op::Reduce(_) => true,
        // Otherwise its parts go straight to where it is stored.
        Op::Concat => nest.cell.values().any(|user| user.args().contains(&id)),
        _ => variant == Variant::LibraryUnfused,
    };
    let mut cut: BTreeSet<_> = nest
        .cell
        .iter()
        .filter(|&(id, node)| node.op().is_some_and(|op| is_cut(id, op)))
        .map(|(id, _)| id)
        .collect();
    let addressed = nest
        .cell
        .values()
        .filter(|node| matches!(node.kind, NodeKind::Lookup(_) | NodeKind::Op(Op::Rearrange(_), _)));
    let operands = own_products().flat_map(|(_, left, matrix)| [left, matrix]);
    let operands =
        operands.chain(addressed.map(|node| node.args()[0])).map(|operand| sliced(nest, operand).0);
    cut.extend(operands.filter(|&whole| nest.cell[whole].source().is_none()));
    cut.extend(by_library);
    // Later launches redo elementwise work, which is cheaper than a trip through memory, but never a product.
    if !cut.is_empty() {
        cut.extend(own_products().map(|(product, ..)| product));
    }
    cut
}

/// The value that `node` is a slice of, or itself, and the column at which it starts there.
pub(super) fn sliced(nest: &Nest, node: NodeId) -> (NodeId, usize) {
    let Some(Op::Slice { start, .. }) = nest.cell[node].op() else { return (node, 0) };
    let (whole, offset) = sliced(nest, nest.cell[node].args()[0]);
    (whole, offset + start)
}
