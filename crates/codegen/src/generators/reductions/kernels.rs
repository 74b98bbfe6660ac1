//! The kernel that sums the terms of some list reductions, and the one that adds up their K slices.

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::program::Summand;
use wavefold_ir::{DType, Precision, join};

use super::products::Share;
use super::sum::{Sum, THREADS, TOGETHER, factor, summand, tile_height};
use crate::context::Context;
use crate::cuda::{Blocks, Expr, Format, KernelId, Role, exprs, identifier, number_type, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};

/// Two of the prelude's largest `FactorTile`s.
const SLOT_BYTES: usize = 2 * 128 * (128 + 8);

fn slots(context: &Context) -> usize {
    (context.request.target.shared_bytes / TOGETHER / SLOT_BYTES).clamp(2, 3)
}

pub(super) fn sum(plan: &mut PlanBuilder, sums: &[Sum]) -> KernelId {
    let nests = &plan.context.schedule.nests;
    let names =
        sums.iter().map(|sum| identifier(&nests.buffers[nests.nests[sum.nest].writes[0].target.buffer].name));
    let about = format!("Sums the terms of {}.", join(names, ", "));
    let multiplies = sums.iter().any(|sum| matches!(summand(&nests.nests[sum.nest]), Summand::Outer(_)));
    let mapped = sums.iter().filter_map(|sum| Some(sum.products.as_ref()?.workload.blocks(plan.context)));
    let blocks = mapped.reduce(Blocks::serving_both).unwrap_or(Blocks {
        shared_bytes: if multiplies { slots(plan.context) * SLOT_BYTES } else { 32 * 64 * size_of::<f32>() },
        together: TOGETHER,
        ..blocks(plan.context)
    });
    let role = if multiplies { Role::Product } else { Role::Elementwise };
    let mut code = each_sum(plan, sums, |code, writer, block| writer.sum(code, block));
    code.describe_ownership("A block owns one tile of one sum, and one slice of its terms.");
    code.finish("sum", about, role, blocks)
}

pub(super) fn add_k_slices(plan: &mut PlanBuilder, sums: &[Sum]) -> KernelId {
    let (about, blocks) = ("Adds up the K slices of those sums, in order.".into(), blocks(plan.context));
    each_sum(plan, sums, |code, writer, block| writer.add_k_slices(code, block)).finish(
        "add",
        about,
        Role::Elementwise,
        blocks,
    )
}

pub(super) fn round(plan: &mut PlanBuilder, sums: &[Sum], side: usize) -> KernelId {
    let (about, blocks) = ("Rounds factors that many tiles of those sums read.".into(), blocks(plan.context));
    let mut code = each_sum(plan, sums, |code, writer, block| writer.round(code, block, side));
    code.describe_ownership("A thread owns eight numbers of one term.");
    code.finish("round", about, Role::Gather, blocks)
}

fn blocks(context: &Context) -> Blocks {
    Blocks { overlaps: context.request.target.overlaps_launches(), ..Blocks::of(THREADS) }
}

/// Divides a kernel's blocks among the sums. `write` gets the block's number among those of its sum.
fn each_sum<'d, 'a>(
    plan: &'d mut PlanBuilder<'a>,
    sums: &[Sum],
    write: impl Fn(&mut KernelBuilder, Writer, Expr),
) -> KernelBuilder<'d, 'a> {
    let (nests, mut code) = (&plan.context.schedule.nests.nests, KernelBuilder::new(plan));
    code.run(wf("await_previous_launch").call(Vec::new()));
    // The launches pass the integers in this order.
    let loops = Vec::from_iter(sums[0].bound.iter().map(|_| code.integer("loop index")));
    let integers =
        Vec::from_iter(sums.iter().map(|_| ["k_slices", "end block"].map(|hint| code.integer(hint))));
    code.divide_blocks(integers.iter().map(|[_, end]| end), |code, index, block| {
        let sum = &sums[index];
        let mut point = vec![Expr::Int(0); nests[sum.nest].axes.len()];
        sum.bound.iter().zip(&loops).for_each(|(&axis, index)| point[axis] = index.clone());
        let own = code.index("own block", block);
        write(code, Writer { sum, nest: &nests[sum.nest], point, k_slices: integers[index][0].clone() }, own);
    });
    code
}

struct Writer<'w> {
    sum: &'w Sum,
    nest: &'w Nest,
    /// Its summed axes are in terms of [`Expr::row`], which counts the terms.
    point: Vec<Expr>,
    k_slices: Expr,
}

impl Writer<'_> {
    fn sum(mut self, code: &mut KernelBuilder, block: Expr) {
        let Self { sum, nest, .. } = self;
        let (reduction, args) = nest.list_reduction().expect("a stage of list reductions has nothing else");
        let warp = if sum.tiles_per_block > 1 { Expr::from("threadIdx.x") / 32 } else { Expr::Int(0) };
        let job = code.index("job", block * sum.tiles_per_block + warp);
        let (tile, slot) = (&job % sum.tiles, code.index("slot", job / sum.tiles));
        let (position, results) = (self.place(code, &slot / &self.k_slices), self.results(code));
        code.return_if(position.at_least(results));
        let k_slice = &slot % &self.k_slices;
        let partial = sum.partial.map(|partial| code.storage(partial) + slot * sum.elements);
        let partial = self.k_slices.equals(1).select("nullptr".into(), partial.unwrap_or("nullptr".into()));
        if let Some(products) = &sum.products {
            let targets = self.targets(code, &self.point, partial);
            let targets = code.constant("targets", targets);
            return products
                .write(code, Share { point: &self.point, tile, k_slice, k_slices: &self.k_slices, targets });
        }
        split_index(code, nest, &sum.summed, Expr::row() / sum.rows, &mut self.point);
        let terms = wf("Terms").call(exprs![self.terms(code), k_slice, &self.k_slices]);
        let (factors, guards) = args.split_at(reduction.summand.factors());
        let counts = Expr::all(guards.iter().map(|&guard| self.scalar(code, guard).equals(0).equals(false)));
        let precision = code.context.request.precision;
        let function = match &reduction.summand {
            Summand::Scatter(_) => return self.scatter(code, [tile, terms], factors, counts),
            Summand::Plain if sum.dtype == DType::F64 => wf("sum_doubles").of(exprs![sum.elements]),
            Summand::Plain => {
                let narrow = wf(if precision == Precision::Bf16 { "Bf16" } else { "F16" });
                wf("sum_rows").of(exprs![narrow, sum.elements])
            }
            Summand::Outer(shape) => {
                let [blocks, k, n] = shape.as_matrix().expect("verified");
                if sum.dtype == DType::F64 {
                    wf("sum_products_of_doubles").of(exprs![blocks, k, n])
                } else {
                    let (format, height) = (Format::new(precision, false), tile_height(code.context, k));
                    wf("sum_outer_products").of(exprs![format.ty(), height, slots(code.context), k, n])
                }
            }
        };
        let targets = self.targets(code, &self.point, partial);
        let mut args = exprs![tile, terms, code.constant("targets", targets), counts.of_row()];
        args.extend(factors.iter().enumerate().map(
            |(side, &factor)| match self.rounded(code, side, &position) {
                Some(start) => wf("Row").call(exprs![start]).of_row(),
                None => self.row(code, factor),
            },
        ));
        code.run(function.call(args));
    }

    fn round(mut self, code: &mut KernelBuilder, block: Expr, side: usize) {
        let Self { sum, nest, .. } = self;
        let factor = nest.list_reduction().expect("a stage of list reductions has nothing else").1[side];
        let (width, terms) = (nest.cell[factor].shape.width(), self.terms(code));
        let job = code.index("job", block * THREADS + "threadIdx.x");
        let term = code.index("term", &job / width.div_ceil(8));
        let (position, results) = (self.place(code, &term / &terms), self.results(code));
        code.return_if(position.at_least(results));
        split_index(code, nest, &sum.summed, Expr::row() / sum.rows, &mut self.point);
        let target = self.rounded(code, side, &position).expect("the factor is rounded ahead").of_row();
        let format = Format::new(code.context.request.precision, false).ty();
        let args = exprs![term % terms, job % width.div_ceil(8), target, self.row(code, factor)];
        code.run(wf("round_octet").of(exprs![format, width]).call(args));
    }

    /// Those of each result.
    fn terms(&self, code: &mut KernelBuilder) -> Expr {
        code.points(self.nest, &self.sum.summed) * self.sum.rows
    }

    /// Where a term's factor starts, if it is rounded ahead.
    fn rounded(&self, code: &mut KernelBuilder, side: usize, position: &Expr) -> Option<Expr> {
        let (start, width) = (code.storage(self.sum.rounded[side]?), factor(self.nest, side).shape.width());
        Some(start + (position * self.terms(code) + Expr::row()) * width.next_multiple_of(8))
    }

    /// The warp owns a run of results along the last index, and one along each of the others.
    fn scatter(
        &self,
        code: &mut KernelBuilder,
        [tile, terms]: [Expr; 2],
        factors: &[NodeId],
        mut counts: Expr,
    ) {
        let (levels, indices) = (self.nest.levels(), &factors[1..]);
        let (&last, outer) = indices.split_last().expect("a scatter has an index");
        for (&index, at) in outer.iter().zip(&self.point[levels - indices.len()..]) {
            counts = counts.and(self.scalar(code, index).equals(at));
        }
        let (first, length) = (&self.point[levels - 1], code.extent(self.nest.axes[levels - 1].extent));
        let end = wf("least").of(exprs![wf("Index")]).call(exprs![first + self.sum.run, length]);
        let mut result = self.point.clone();
        result[levels - 1] = Expr::row();
        let targets = self.targets(code, &result, "nullptr".into()).of_row();
        let (index, term) = (self.scalar(code, last), self.address(code, factors[0]));
        let args = exprs![tile, terms, first, end, targets, counts.of_row(), index.of_row(), term.of_row()];
        code.run(wf("sum_scattered_rows").of(exprs![self.sum.elements]).call(args));
    }

    fn address(&self, code: &mut KernelBuilder, read: NodeId) -> Expr {
        code.source(self.nest.cell[read].source().expect("a list reduction sums reads"), &self.point)
    }

    fn scalar(&self, code: &mut KernelBuilder, read: NodeId) -> Expr {
        self.address(code, read).at(0)
    }

    /// As [`Sum::results`].
    fn results(&self, code: &mut KernelBuilder) -> Expr {
        let outer = &self.sum.kept[..self.sum.kept.len().saturating_sub(1)];
        code.points(self.nest, outer) * self.runs(code)
    }

    /// Along the last kept axis.
    fn runs(&self, code: &mut KernelBuilder) -> Expr {
        let last = &self.sum.kept[self.sum.kept.len().saturating_sub(1)..];
        (code.points(self.nest, last) + (self.sum.run - 1)) / self.sum.run
    }

    fn add_k_slices(mut self, code: &mut KernelBuilder, block: Expr) {
        let Self { sum: &Sum { elements, partial: Some(partial), .. }, .. } = self else { return };
        let position = self.place(code, &block / elements.div_ceil(THREADS));
        let first = code.storage(partial) + position * &self.k_slices * elements;
        let element = block % elements.div_ceil(THREADS) * THREADS + "threadIdx.x";
        let targets = self.targets(code, &self.point, "nullptr".into());
        let targets = code.constant("targets", targets);
        code.run(targets.dot("add_k_slices").call(exprs![first, element, elements, &self.k_slices]));
    }

    /// Sets the kept axes to the result at this position, or to the first of that run.
    fn place(&mut self, code: &mut KernelBuilder, position: Expr) -> Expr {
        let position = code.index("position", position);
        match self.sum.kept.split_last().filter(|_| self.sum.run > 1) {
            Some((&last, outer)) => {
                let runs = self.runs(code);
                split_index(code, self.nest, outer, &position / &runs, &mut self.point);
                self.point[last] = &position % runs * self.sum.run;
            }
            None => split_index(code, self.nest, &self.sum.kept, position.clone(), &mut self.point),
        }
        self.sum
            .kept
            .iter()
            .for_each(|&axis| self.point[axis] = code.index("index", self.point[axis].clone()));
        position
    }

    fn targets(&self, code: &mut KernelBuilder, point: &[Expr], partial: Expr) -> Expr {
        let places = self.nest.writes.iter().map(|write| {
            code.pins_hold(&write.only_at, point).select(code.address(&write.target, point), "nullptr".into())
        });
        let ty = wf("Targets").of(exprs![self.nest.writes.len(), number_type(self.sum.dtype)]);
        ty.call(exprs![Expr::List(places.collect()), partial])
    }

    /// The function that gives a factor of each term.
    fn row(&self, code: &mut KernelBuilder, factor: NodeId) -> Expr {
        let node = &self.nest.cell[factor];
        let within = Expr::row() % self.sum.rows * node.shape.width();
        let row = |code: &mut KernelBuilder, access: &_| {
            let start = code.address(access, &self.point) + &within;
            if node.dtype == DType::F32 { wf("Row").call(exprs![start]) } else { start }
        };
        code.choose(node.source().expect("a list reduction sums reads"), &self.point, &row).of_row()
    }
}
