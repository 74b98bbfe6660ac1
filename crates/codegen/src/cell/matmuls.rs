//! Matmuls on packed weights: their layout, and the kernels that pack.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::schedule::Member;
use wavefold_ir::{Binary, DType, Extent, Op};

use super::lanes::{self, Lane, Uses, Values};
use crate::context::Context;
use crate::cuda::{Blocks, Engine, Expr, Format, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::Scratch;
use crate::storage::ScratchId;

/// More gates than this in one matmul would not leave registers for their sums.
const MOST_GATES: usize = 8;
/// The warps that pack the weights of one.
const MOST_PACKERS: usize = 16;

/// How the weights of a matmul are laid out: the prelude's type of the same name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub format: Format,
    pub engine: Engine,
    pub gates: usize,
    /// The length of the sums, padding included.
    pub depth: usize,
    /// Whether the last of an odd number of gates takes one fragment in each step, rather than two that are half zeros.
    pub is_folded: bool,
}

impl Packing {
    pub fn steps(self) -> usize {
        self.format.steps(self.depth)
    }

    /// One matrix instruction serves two gates.
    pub fn pairs(self) -> usize {
        self.gates.div_ceil(2)
    }

    /// The 16-byte fragments of weights that each thread of a unit multiplies by.
    pub fn fragments(self) -> usize {
        self.steps() * (2 * self.pairs() - usize::from(self.is_folded))
    }

    /// Whether the prelude's `multiply` adds odd and even steps apart, for a tile of these rows in a block of these warps.
    pub fn alternates(self, rows: usize, warps: usize) -> bool {
        (self.format, self.engine) == (Format::SplitF16, Engine::Warp)
            && rows.div_ceil(8) * self.pairs() * warps.div_ceil(4) <= 2
    }

    pub fn ty(self) -> Expr {
        wf("Packing").of(exprs![
            self.format.ty(),
            self.gates,
            self.depth,
            self.engine.warps(),
            self.is_folded
        ])
    }
}

/// The matmuls of one operand, as the columns that each thread needs.
#[derive(Clone, Debug)]
pub(crate) struct Matmul {
    pub operand: NodeId,
    pub depth: usize,
    pub gates: Vec<Lane>,
    /// The axes along which the weights differ.
    pub axes: Vec<usize>,
}

/// Whose weights a thread packs.
#[derive(Clone, Copy)]
pub(crate) struct Packer<'a> {
    pub point: &'a [Expr],
    pub head: &'a Expr,
    pub unit: &'a Expr,
}

/// The axes along which a matmul's matrix differs, if it is made of f32 weights that can be packed ahead.
pub(crate) fn packable(context: &Context, nest: &Nest, matmul: NodeId) -> Option<BTreeSet<usize>> {
    let node = &nest.cell[matmul];
    (node.op() == Some(&Op::MatMul) && node.dtype == DType::F32 && context.weights_are_ready).then_some(())?;
    let matrix = nest.cell[node.args()[1]].source()?;
    let is_fixed = matrix.axes().iter().all(|&axis| matches!(nest.axes[axis].extent, Extent::Fixed(_)));
    (is_fixed && matrix.accesses().all(|access| context.constant[access.buffer])).then(|| matrix.axes())
}

/// The packed weights of one of a member's cells.
pub(crate) fn packed_weights(context: &Context, member: &Member) -> usize {
    let nest = &context.schedule.nests.nests[member.nest];
    let packed = nest.matmuls().filter(|&(matmul, ..)| packable(context, nest, matmul).is_some());
    packed.map(|(matmul, left, _)| nest.cell[left].shape.width() * nest.cell[matmul].shape.width()).sum()
}

impl Matmul {
    /// Groups the packable matmuls among some lanes by their operand.
    pub fn among(context: &Context, nest: &Nest, lanes: impl IntoIterator<Item = Lane>) -> Vec<Self> {
        let mut matmuls: Vec<Self> = Vec::new();
        for lane in lanes {
            let Some(axes) = packable(context, nest, lane.node) else { continue };
            let (operand, axes) = (nest.cell[lane.node].args()[0], Vec::from_iter(axes));
            let has_room = |other: &&mut Self| {
                (other.operand, &other.axes) == (operand, &axes) && other.gates.len() < MOST_GATES
            };
            match matmuls.iter_mut().find(has_room) {
                Some(matmul) => matmul.gates.push(lane),
                None => matmuls.push(Self {
                    operand,
                    depth: nest.cell[operand].shape.width(),
                    gates: vec![lane],
                    axes,
                }),
            }
        }
        matmuls
    }

    /// The matrix of its first gate, which it is named after.
    pub fn matrix(&self, nest: &Nest) -> NodeId {
        nest.cell[self.gates[0].node].args()[1]
    }

    /// Its packing, with the steps of each sum a multiple of these.
    pub fn packing(&self, format: Format, engine: Engine, steps: usize) -> Packing {
        Packing {
            format,
            engine,
            gates: self.gates.len(),
            depth: format.padded(self.depth, steps),
            is_folded: false,
        }
    }

    /// What its sums start from: the gates that are [`chained`] to its own, which their users then go without.
    pub fn starts(&self, chained: &BTreeMap<Lane, Lane>, values: &mut Values) -> Expr {
        let start = |gate| chained.get(gate).map_or(Expr::List(Vec::new()), |&earlier| values.take(earlier));
        Expr::List(vec![Expr::List(self.gates.iter().map(start).collect())])
    }

    /// Adds the kernel that packs the weights for `warps` warps of 8 units, and returns where they go.
    pub fn pack(&self, plan: &mut PlanBuilder, nest: &Nest, packing: Packing, warps: usize) -> ScratchId {
        self.pack_columns(plan, nest, packing, [1, warps], |code, Packer { point, unit, .. }| {
            let column = |gate: &Lane| column(code, nest, gate.node, point, gate.column.index(unit), None);
            self.gates.iter().map(column).collect()
        })
    }

    /// The same for each of some heads, with the column of each gate that `columns` gives.
    pub fn pack_columns(
        &self,
        plan: &mut PlanBuilder,
        nest: &Nest,
        packing: Packing,
        [heads, warps]: [usize; 2],
        columns: impl FnOnce(&mut KernelBuilder, Packer) -> Vec<Expr>,
    ) -> ScratchId {
        let matrix = lanes::name(plan.context, nest, self.matrix(nest));
        let blocks = heads
            * warps
            * self
                .axes
                .iter()
                .map(|&axis| nest.axes[axis].extent.get(&plan.context.sizes))
                .product::<usize>();
        let bytes = blocks * (packing.fragments() + packing.pairs()) * 32 * 16;
        let packed = plan.scratch(Scratch::weights(format!("{matrix} packed"), "uint4*", bytes));

        let packers = (2 * packing.steps()).min(MOST_PACKERS);
        let mut code = KernelBuilder::new(plan);
        code.describe_ownership("A block packs two gates of 8 units, which one warp will own.");
        let block = Expr::from("blockIdx.x");
        let warp = code.index("warp", &block / packing.pairs());
        let unit = code.typed("int", "unit", &warp % warps * 8 + wf("lane").call(Vec::new()) / 4);
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        split_index(&mut code, nest, &self.axes, &warp / (heads * warps), &mut point);
        let columns =
            columns(&mut code, Packer { point: &point, head: &(&warp / warps % heads), unit: &unit });
        let columns = columns.into_iter().map(|column| code.constant("gate", column));
        let columns = Expr::List(columns.collect());
        let target = code.storage(packed);
        code.run(packing.ty().scoped("pack").of(exprs![packers]).call(exprs![
            target,
            warp,
            block % packing.pairs(),
            columns
        ]));
        let about = format!("Packs {matrix} into the fragments that each thread multiplies by.");
        let kernel = code.finish("pack", about, Role::Gather, Blocks::of(32 * packers));
        plan.launch_for_weights(kernel, blocks * packing.pairs());
        packed
    }
}

/// For the matmuls in the order in which they run: the gate of an earlier one that each gate's sum can start from,
/// because nothing uses either before they have been added.
pub(crate) fn chained<'p>(
    nest: &Nest,
    matmuls: impl IntoIterator<Item = &'p Matmul>,
    uses: &Uses,
) -> BTreeMap<Lane, Lane> {
    let (mut latest, mut chained) = (BTreeMap::new(), BTreeMap::new());
    for matmul in matmuls {
        let sums = matmul.gates.iter().map(|&gate| (sums_of(nest, gate, uses).last().unwrap_or(gate), gate));
        let sums: BTreeMap<_, _> = sums.collect();
        chained.extend(sums.into_iter().filter_map(|(sum, gate)| Some((gate, latest.insert(sum, gate)?))));
    }
    chained
}

/// The sums and slices, one after another, that are the only use of a value.
pub(crate) fn sums_of(nest: &Nest, value: Lane, uses: &Uses) -> impl Iterator<Item = Lane> {
    let is_sum =
        |lane: &Lane| matches!(nest.cell[lane.node].op(), Some(Op::Binary(Binary::Add) | Op::Slice { .. }));
    std::iter::successors(Some(value), move |&value| uses.only(value).filter(is_sum)).skip(1)
}

/// One column of a packable matmul's matrix, perhaps without its first rows.
pub(crate) fn column(
    code: &mut KernelBuilder,
    nest: &Nest,
    matmul: NodeId,
    point: &[Expr],
    index: Expr,
    skipped: Option<Expr>,
) -> Expr {
    let matrix = &nest.cell[nest.cell[matmul].args()[1]];
    let [blocks, depth, columns] = matrix.shape.as_matrix().expect("verified matmuls have a matrix");
    let address = code.source(matrix.source().expect("a packable matrix is a read"), point);
    wf("column")
        .of(exprs![blocks, depth, columns])
        .call([address, index].into_iter().chain(skipped).collect())
}
