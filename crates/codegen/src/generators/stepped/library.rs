//! Matmuls by cuBLAS, which needs the operands of a hyperplane at one stride and in its own type.

use std::fmt;

use wavefold_ir::Precision;
use wavefold_ir::nests::{Access, Dependence, Nest, Nests, NodeId};
use wavefold_ir::schedule::{Member, Wavefront};

use super::hyperplane::{self, active_cells, spanned};
use super::variant::THREADS;
use crate::cell::lanes;
use crate::cell::matmuls::{self, packable};
use crate::context::Context;
use crate::cuda::{Blocks, Expr, Role};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::{Formula, LibraryMatmul, Scratch};
use crate::storage::ScratchId;

/// The operand of library matmuls, as `[cell][row][column]`.
pub(super) struct Staging {
    pub scratch: ScratchId,
    /// If known, the previous hyperplane writes these parts here as it computes them and copies the rest in
    /// passing, so that no launch has to gather.
    pub forwarded: Option<Vec<Forward>>,
}

/// A case of a read whose value the same cell computed one hyperplane earlier.
#[derive(Clone, Debug)]
pub(super) struct Forward {
    pub access: Access,
    pub value: NodeId,
    /// From the writer's point to the reader's.
    pub vector: Vec<i64>,
}

fn element(precision: Precision) -> (&'static str, usize) {
    match precision {
        Precision::F16 => ("wf::F16*", 2),
        Precision::Bf16 => ("wf::Bf16*", 2),
        Precision::F32 | Precision::Tf32 => ("float*", 4),
    }
}

impl Staging {
    pub fn new(plan: &mut PlanBuilder, wavefront: &Wavefront, member: &Member, operand: NodeId) -> Self {
        let element = element(plan.context.request.precision);
        let forwarded = forwards(&plan.context.schedule.nests, wavefront, member, operand);
        Self { scratch: hyperplane::scratch(plan, member, operand, "operand", element), forwarded }
    }
}

fn forwards(nests: &Nests, wavefront: &Wavefront, member: &Member, operand: NodeId) -> Option<Vec<Forward>> {
    let (writers, consumer, (rows, _)) = (nests.writers(), member.nest, member.rows_and_cells(nests));
    member.sweep?;
    let mut found: Vec<Forward> = Vec::new();
    for access in nests.nests[consumer].cell[operand].source()?.accesses() {
        let Some((producer, value)) =
            writers[access.buffer].filter(|(nest, _)| wavefront.member(*nest).is_some())
        else {
            continue;
        };
        let dependence = Dependence {
            producer,
            consumer,
            buffer: access.buffer,
            point: access.index.clone(),
            pins: Vec::new(),
        };
        let vector =
            dependence.vector().filter(|_| producer == consumer && wavefront.lag(&dependence) == Some(1))?;
        let stays = rows.iter().chain(&member.bound).all(|&axis| vector[axis] == 0);
        (stays && vector.iter().all(|&distance| distance >= 0)).then_some(())?;
        if found.iter().all(|forward| forward.access != *access) {
            found.push(Forward { access: access.clone(), value, vector });
        }
    }
    Some(found)
}

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub matmul: NodeId,
    member: Member,
    /// With the rows of one point, and no batches.
    template: LibraryMatmul,
    about: String,
}

impl Call {
    /// Whether the matrices of a hyperplane are weights at one stride.
    pub fn is_possible(context: &Context, nest: &Nest, cells: &[usize], matmul: NodeId) -> bool {
        packable(context, nest, matmul).is_some_and(|axes| axes.is_empty() || axes.iter().eq(cells))
    }

    /// `left` and `result` hold the operand and the matmul at every point of a hyperplane.
    pub fn new(
        plan: &mut PlanBuilder,
        member: &Member,
        matmul: NodeId,
        left: ScratchId,
        result: ScratchId,
    ) -> Self {
        let nest = &plan.context.schedule.nests.nests[member.nest];
        let operand = nest.cell[matmul].args()[0];
        let axes = Vec::from_iter(packable(plan.context, nest, matmul).unwrap_or_default());
        let (depth, columns) = (nest.cell[operand].shape.width(), nest.cell[matmul].shape.width());
        let [factor, matrix] =
            [0, 1].map(|side| lanes::name(plan.context, nest, nest.cell[matmul].args()[side]));

        let (pointer, bytes) = element(plan.context.request.precision);
        let elements =
            axes.iter().map(|&axis| nest.axes[axis].extent.get(&plan.context.sizes)).product::<usize>()
                * depth
                * columns;
        let right = plan.scratch(Scratch::weights(format!("{matrix} dense"), pointer, elements * bytes));
        let mut code = KernelBuilder::new(plan);
        let block = code.index("block", "blockIdx.x".into());
        let index = code.index("index", block * THREADS + "threadIdx.x");
        code.return_if(index.at_least(elements));
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        split_index(&mut code, nest, &axes, &index / (depth * columns), &mut point);
        let column = matmuls::column(&mut code, nest, matmul, &point, &index % columns, None);
        let target = code.storage(right).at(&index);
        code.assign(&target, column.at(&index / columns % depth));
        let kernel = code.finish(
            "convert",
            format!("Converts {matrix} for cuBLAS."),
            Role::Gather,
            Blocks::of(THREADS),
        );
        plan.launch_for_weights(kernel, elements.div_ceil(THREADS));

        let template = LibraryMatmul {
            precision: plan.context.request.precision,
            rows: nest.cell[operand].shape.rows(),
            depth,
            columns,
            batches: 0..0,
            left,
            right,
            shares_right: axes.is_empty(),
            result,
        };
        Self { matmul, member: member.clone(), template, about: format!("{factor} times {matrix}") }
    }

    /// The call for one hyperplane, or for any if the step is not known.
    pub fn launch(&self, plan: &mut PlanBuilder, step: Option<Formula>) {
        let (nests, member) = (&plan.context.schedule.nests, &self.member);
        let rows = spanned(nests, member, &member.rows_and_cells(nests).0) * self.template.rows;
        plan.call_library(self.template.clone(), rows, active_cells(nests, member, step));
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} by {}, strided over the cells",
            self.about, self.template.depth, self.template.columns
        )
    }
}
