//! Packs the weights of a division's matmuls as their spans will lie in shared memory, all in one launch.

use wavefold_ir::DType;

use super::multiply::{Columns, Factors};
use super::tasks::{THREADS, Task};
use crate::cell::lanes;
use crate::cell::matmuls::packable;
use crate::context::points;
use crate::cuda::{Blocks, Expr, Role, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index, within_limit};
use crate::mapped::{Direction, Domain, Index, Item, Printer, Terms};
use crate::plan::Scratch;
use crate::storage::ScratchId;

/// The weights of one matmul of a task, as `[point][tile of columns][span]`.
pub(super) struct Packing<'p> {
    task: &'p Task,
    factors: Factors<'p>,
    /// Those along which the weights differ.
    axes: Vec<usize>,
    /// Of all points and tiles.
    spans: usize,
    scratch: ScratchId,
}

impl<'p> Packing<'p> {
    pub fn new(plan: &mut PlanBuilder, task: &'p Task, factors: Factors<'p>) -> Self {
        let (nest, context) = (&*task.terms.nest, plan.context);
        let axes =
            Vec::from_iter(packable(context, nest, factors.matmul.node).expect("only weights are packed"));
        let spans = points(axes.iter().map(|&axis| &nest.axes[axis].extent), &context.sizes)
            * Columns::count(factors.products)
            * factors.spans;
        let name = format!("{} packed", lanes::name(context, nest, nest.cell[factors.matmul.node].args()[1]));
        let scratch = plan.scratch(Scratch::weights(name, "char*", spans * factors.tile.matrix_bytes()));
        Self { task, factors, axes, spans, scratch }
    }

    /// Those of a point and a tile of columns, from a span on. Both are variables or constants.
    pub fn at(&self, code: &mut KernelBuilder, point: &[Expr], columns: &Index, span: &Index) -> Expr {
        let tiles =
            code.flat_index(&self.task.terms.nest, &self.axes, point) * Columns::count(self.factors.products);
        self.factors.tile.packed(
            code.storage(self.scratch),
            (tiles + columns.as_name()) * self.factors.spans + span.as_name(),
        )
    }

    /// A thread has eight channels of one column.
    fn blocks_per_span(&self) -> usize {
        (self.factors.tile.columns * self.factors.tile.depth()).div_ceil(8 * THREADS)
    }

    fn write(&self, code: &mut KernelBuilder, block: Expr) {
        let (Factors { products, tile, spans, .. }, each) = (self.factors, self.blocks_per_span());
        let (mut terms, count) = (Terms::clone(&self.task.terms), Columns::count(products));
        let number = Index::named(code, "item", &block % each * THREADS + "threadIdx.x", each * THREADS);
        code.return_if(number.as_name().at_least(tile.columns * tile.depth() / 8));
        let span = Index::named(code, "span", &block / each % spans, spans);
        let columns = Index::named(code, "columns", &block / (each * spans) % count, count);
        let mut point = vec![Expr::Int(0); terms.nest.axes.len()];
        split_index(
            code,
            &terms.nest,
            &self.axes,
            wf("Index").call(vec![block / (each * spans * count)]),
            &mut point,
        );
        let mut item = Item::new(number.clone(), [tile.columns, tile.depth()], Direction::Positions);
        let place = self.factors.matrix(&mut terms, &Columns::new(products, &columns), &span, &mut item);
        let homes = |_: &mut KernelBuilder, _, _: &[Expr]| unreachable!("weights are reads");
        let lanes = Printer::new(code, &terms, &homes, Domain::at(&point, 8, item.guards)).load(
            code,
            &place,
            DType::F32,
        );
        let args = vec![number.as_name() % tile.columns, number.as_name() / tile.columns, lanes];
        let packed = self.at(code, &point, &columns, &span);
        code.run(packed.dot("pack").call(args));
    }
}

pub(super) fn write(plan: &mut PlanBuilder, packings: Vec<Packing>) {
    let parameters = |packing: &Packing| {
        let nest = &packing.task.terms.nest;
        1 + nest.cell[nest.cell[packing.factors.matmul.node].args()[1]]
            .source()
            .map_or(0, |it| it.accesses().count())
    };
    for packings in within_limit(packings, parameters) {
        let mut blocks = 0;
        let ends = Vec::from_iter(packings.iter().map(|packing| {
            blocks += packing.spans * packing.blocks_per_span();
            Expr::from(blocks)
        }));
        let mut code = KernelBuilder::new(plan);
        code.describe_ownership("A thread packs eight numbers of one column.");
        code.divide_blocks(&ends, |code, index, block| packings[index].write(code, block));
        let about = "Packs the weights of a stage as they will lie in shared memory.".into();
        let kernel = code.finish("pack", about, Role::Gather, Blocks::of(THREADS));
        plan.launch_for_weights(kernel, blocks);
    }
}
