//! Writes the products: the kernels that pack their weights, and each block's share of them.

use super::graph::Content;
use super::layout::Layout;
use super::memory::{Frame, bound_point};
use super::shares::Spread;
use super::tiling::{Division, Tiling};
use super::values::is_below;
use crate::cell::lanes;
use crate::cell::matmuls::Packing;
use crate::cuda::{Blocks, Engine, Expr, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::Scratch;
use crate::storage::ScratchId;

/// The warps that pack one panel.
const MOST_PACKERS: usize = 8;

/// A product as a kernel has it.
pub(super) struct Share {
    product: usize,
    object: Expr,
    /// Whether the block works on it.
    is_own: Expr,
}

fn prelude_type(&Spread { tiling, streaming, .. }: &Spread) -> Expr {
    let Tiling { format, heads, rows, columns, depth, pairs, .. } = tiling;
    let packing = Packing {
        format,
        engine: Engine::Warp,
        gates: 2 * pairs,
        depth: tiling.tile_depth(),
        is_folded: false,
    };
    let divisions = [rows, columns, depth]
        .map(|Division { blocks, passes, warps }| wf("Division").of(exprs![blocks, passes, warps]));
    let parameters = exprs![
        packing.ty(),
        tiling.tile_rows(),
        tiling.filled_rows(),
        tiling.plane_padding(),
        streaming.held_steps,
        streaming.span,
        heads
    ];
    wf("SpreadProduct").of([parameters, divisions.into()].concat())
}

fn matrix_name(plan: &PlanBuilder, layout: &Layout, product: usize) -> String {
    let nest = &plan.context.schedule.nests.nests[layout.graph.step.member.nest];
    lanes::name(plan.context, nest, nest.cell[layout.graph.products[product].node].args()[1])
}

/// Adds a line on each product to the report.
pub(super) fn describe(plan: &mut PlanBuilder, layout: &Layout) {
    for (at, Spread { phase, tiling, streaming, .. }) in layout.spreads.iter().enumerate() {
        let [rows, columns, depth] = [tiling.rows, tiling.columns, tiling.depth].map(|it| it.blocks);
        let (name, held) = (matrix_name(plan, layout, at), 100 * streaming.held_steps / tiling.steps);
        let blocks =
            format!("{rows} x {} x {depth} blocks (rows, columns, K slices)", tiling.heads * columns);
        plan.note(format!("  in phase {phase}, {blocks} of {} warps hold {held}% of {name}", tiling.warps()));
    }
}

/// Adds the kernel that packs a product's matrices, and returns where they go. Those that are no weights are packed in
/// each call.
pub(super) fn pack(plan: &mut PlanBuilder, layout: &Layout, at: usize) -> ScratchId {
    let (product, spread, context) = (&layout.graph.products[at], &layout.spreads[at], plan.context);
    let are_weights = product.factors.iter().all(|it| {
        it.matrix.axes().is_empty()
            && !it.matrix.needs_sizes()
            && it.matrix.accesses().all(|it| context.constant[it.buffer])
    });
    let (name, panels) = (matrix_name(plan, layout, at), spread.tiling.panels());
    let scratch = Scratch::weights(format!("{name} packed"), "uint4*", panels * spread.tiling.panel_bytes());
    let packed = plan.scratch(Scratch { holds_weights: are_weights, ..scratch });

    let mut code = KernelBuilder::new(plan);
    code.describe_ownership("A block packs two gates of a panel, which one warp will multiply by.");
    let point = if are_weights { Vec::new() } else { bound_point(&mut code, layout) };
    let factors =
        product.factors.iter().map(|it| Expr::List(exprs![code.source(&it.matrix, &point), it.depth]));
    let (factors, packers) = (Expr::List(factors.collect()), MOST_PACKERS.min(2 * spread.tiling.steps));
    let pack_panel =
        prelude_type(spread).scoped("pack_panel").of(exprs![packers, product.columns, product.factors.len()]);
    let target = code.storage(packed);
    code.run(pack_panel.call(exprs![target, factors]));
    let about = format!("Packs {name} into the fragments that each thread multiplies by.");
    let kernel = code.finish("pack", about, Role::Gather, Blocks::of(32 * packers));
    if are_weights {
        plan.launch_for_weights(kernel, panels * spread.tiling.pairs);
    } else {
        plan.launch(kernel, panels * spread.tiling.pairs, plan.loop_indices());
        plan.list_kernel(kernel);
    }
    packed
}

impl Share {
    /// Starts copying the weights that stay on chip.
    pub fn new(code: &mut KernelBuilder, frame: &Frame, product: usize, packed: ScratchId) -> Self {
        let (layout, spread) = (frame.layout, &frame.layout.spreads[product]);
        let block = Expr::from("int").call(exprs!["blockIdx.x"]) - spread.first_block;
        let held = frame.tile("uint4".into(), layout.weights_offsets[spread.phase]);
        let fields = Expr::List(exprs![code.storage(packed), held, block]);
        let object = code.typed(prelude_type(spread), "product", fields);
        let is_own = is_below(&object.dot("block"), spread.tiling.blocks());
        code.when(is_own.clone(), |code| code.run(object.dot("fetch_weights").call(Vec::new())));
        Self { product, object, is_own }
    }

    /// Sends for the first of the other weights.
    pub fn start_streaming(&self, code: &mut KernelBuilder, thread: &Expr, streamed: &Expr) {
        code.when(self.is_own.clone(), |code| {
            code.run(self.object.dot("start_streaming").call(exprs![thread, streamed]));
        });
    }

    pub fn multiply(
        &self,
        code: &mut KernelBuilder,
        frame: &Frame,
        t: &Expr,
        thread: &Expr,
        streamed: &Expr,
    ) {
        let (graph, product) = (&frame.layout.graph, &frame.layout.graph.products[self.product]);
        let [operand, result] =
            [Content::Operand(self.product), Content::Result(self.product)].map(|content| {
                let array = graph.arrays.ids().find(|&array| graph.arrays[array].content == content);
                array.and_then(|array| frame.marked_slot(array, t)).expect("a product has both")
            });
        let spare = &frame.shared + frame.layout.passing_offset;
        let matmul = self.object.dot("spread_matmul").of(exprs![product.terms(), product.depth()]);
        code.when(self.is_own.clone().and(is_below(t, &frame.steps)), |code| {
            code.run(matmul.call(exprs![
                operand,
                &frame.rows * product.rows,
                result,
                spare,
                thread,
                streamed,
                frame.limit()
            ]));
        });
    }
}
