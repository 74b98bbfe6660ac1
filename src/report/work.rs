//! The least that a call has to do, counted from its schedule.

use wavefold_ir::Sizes;
use wavefold_ir::nests::Nest;
use wavefold_ir::program::{ListReduction, Summand};
use wavefold_ir::schedule::{Schedule, Stage};

use crate::{Model, Precision};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Work {
    /// The multiplications and additions of its products, with the padding of ragged rows.
    pub operations: f64,
    /// Its inputs, outputs and weights, each moved once.
    pub bytes: f64,
    /// The hyperplanes, which run one after another.
    pub steps: f64,
}

impl Work {
    pub fn of(model: &Model, sizes: &Sizes, precision: Precision, array_bytes: usize) -> Self {
        let schedule = model.schedule();
        let nests =
            schedule.run.iter().flat_map(Stage::members).map(|member| &schedule.nests.nests[member.nest]);
        let weights: usize = model.program().inputs.ids().map(|input| model.weight_data(input).len()).sum();
        let weight_bytes = if matches!(precision, Precision::F16 | Precision::Bf16) { 2 } else { 4 };
        Self {
            operations: nests.fold(0.0, |sum, nest| sum + operations(nest, sizes)),
            bytes: (array_bytes + weights * weight_bytes) as f64,
            steps: steps(schedule, &schedule.run, sizes),
        }
    }
}

fn operations(nest: &Nest, sizes: &Sizes) -> f64 {
    let length = |axis: usize| nest.axes[axis].extent.get(sizes) as f64;
    if let Some((ListReduction { summand: Summand::Outer(shape), .. }, args)) = nest.list_reduction() {
        let terms: f64 = (0..nest.axes.len()).map(length).product();
        return 2.0 * terms * nest.cell[args[0]].shape.rows() as f64 * shape.elements() as f64;
    }
    let varying = nest.varying_axes();
    let of_product = |(product, _, matrix)| {
        let points: f64 = varying[product].iter().copied().map(length).product();
        let depth = nest.cell[matrix].shape.as_matrix().map_or(0, |[_, rows, _]| rows);
        2.0 * points * nest.cell[product].shape.elements() as f64 * depth as f64
    };
    nest.matmuls().map(of_product).sum()
}

fn steps(schedule: &Schedule, stages: &[Stage], sizes: &Sizes) -> f64 {
    let of_stage = |stage: &Stage| match stage {
        Stage::Wavefront(wavefront) => wavefront.steps(&schedule.nests, sizes) as f64,
        Stage::Loop { extent, body } => extent.get(sizes) as f64 * steps(schedule, body, sizes),
    };
    stages.iter().map(of_stage).sum()
}
