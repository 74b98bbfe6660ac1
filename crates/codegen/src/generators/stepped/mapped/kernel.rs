//! Writes the kernels of a division, and its tasks without matmuls.

use std::collections::BTreeMap;

use wavefold_ir::join;
use wavefold_ir::nests::NodeId;

use super::Division;
use super::grid::{self, Block, Share};
use super::pack::{self, Packing};
use super::pieces::{ELEMENT, Target};
use super::tasks::{Cell, Kind, LANES, THREADS, Task};
use crate::cell::{faults, lanes};
use crate::context::Context;
use crate::cuda::{Blocks, Expr, KernelId, Role, pointer};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::mapped::{Cursor, Index, Printer};
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

impl Division {
    /// The kernels of one hyperplane, in their order.
    pub fn write(&self, plan: &mut PlanBuilder, clock: Option<ScratchId>) -> Vec<(KernelId, Vec<Share>)> {
        let scratch =
            BTreeMap::from_iter(self.cells.iter().map(|cell| (cell.member.nest, scratch(plan, cell))));
        let (mut kernels, mut packings) = (Vec::new(), Vec::new());
        for tasks in self.launches() {
            let shares = tasks.iter().map(|(cell, task)| Share {
                member: cell.member.clone(),
                ahead: 0,
                blocks_per_cell: cell.blocks_per_cell(task),
            });
            let (shares, mut code) = (Vec::from_iter(shares), KernelBuilder::new(plan));
            code.describe_ownership(&grid::ownership(
                &shares,
                tasks.iter().map(|(_, task)| ownership(task)).collect(),
            ));
            // With several cells, all blocks of a launch might return before they have waited.
            let starts_early = tasks
                .iter()
                .all(|(cell, task)| cell.cells.is_empty() && matches!(task.kind, Kind::Products(_)));
            let start = if starts_early { grid::Start::Early } else { grid::Start::Following };
            grid::divide(&mut code, &shares, clock, start, |code, index, block| {
                let (cell, task) = tasks[index];
                Writer { cell, task, scratch: &scratch[&cell.member.nest], block }.write(code, &mut packings);
            });
            let ((role, about), blocks) = (describe(code.context, &tasks), blocks(code.context, &tasks));
            kernels.push((code.finish("step", about, role, blocks), shares));
        }
        pack::write(plan, packings);
        kernels
    }
}

/// For the stored values that no write holds, at every point of a hyperplane.
fn scratch(plan: &mut PlanBuilder, cell: &Cell) -> BTreeMap<NodeId, ScratchId> {
    let points = Formula::product(cell.member.free_axes().map(|axis| cell.nest.axes[axis].extent));
    let own = cell.homes.iter().filter(|(_, home)| matches!(home, Target::Scratch { .. })).map(|(&id, _)| {
        let (node, name) =
            (&cell.nest.cell[id], format!("{} all", lanes::name(plan.context, &cell.nest, id)));
        let bytes = &points * (node.shape.elements() * node.dtype.held_as().bytes());
        (id, plan.scratch(Scratch::overwritten(name, pointer(node.dtype), bytes)))
    });
    own.collect()
}

fn blocks(context: &Context, tasks: &[(&Cell, &Task)]) -> Blocks {
    let each = tasks.iter().map(|(_, task)| match &task.kind {
        Kind::Elements => Blocks::of(THREADS),
        Kind::Teams(_) => Blocks { shared_bytes: THREADS * size_of::<f64>(), ..Blocks::of(THREADS) },
        Kind::Products(products) => products.shape().workload.blocks(context),
    });
    let all = each.reduce(Blocks::serving_both);
    Blocks { overlaps: context.request.target.overlaps_launches(), ..all.expect("a launch has tasks") }
}

fn ownership(task: &Task) -> String {
    match &task.kind {
        Kind::Elements => format!("A thread computes {LANES} elements."),
        Kind::Teams(teams) => format!("{} threads reduce one row.", teams.threads),
        Kind::Products(products) => {
            format!("A block owns {} rows and {} units.", products.shape().rows(), products.shape().units)
        }
    }
}

fn describe(context: &Context, tasks: &[(&Cell, &Task)]) -> (Role, String) {
    let mut names = Vec::new();
    for (cell, task) in tasks {
        for name in task.outputs.iter().map(|output| lanes::name(context, &cell.nest, output.piece.node)) {
            names.extend(Some(name).filter(|name| !names.contains(name)));
        }
    }
    let (role, how) = match tasks[0].1.kind {
        Kind::Products(_) => (Role::Fused, "Multiplies, and from the matmuls computes"),
        _ => (Role::Elementwise, "Computes"),
    };
    (role, format!("{how} {}.", join(names, ", ")))
}

/// Writes what the blocks of one task do.
pub(super) struct Writer<'w> {
    pub cell: &'w Cell,
    pub task: &'w Task,
    scratch: &'w BTreeMap<NodeId, ScratchId>,
    pub block: Block,
}

impl<'w> Writer<'w> {
    fn write(&self, code: &mut KernelBuilder, packings: &mut Vec<Packing<'w>>) {
        match &self.task.kind {
            Kind::Elements => self.compute(code),
            Kind::Teams(teams) => self.reduce(code, *teams),
            Kind::Products(products) => self.multiply(code, products, packings),
        }
    }

    pub fn cursor(
        &self,
        code: &mut KernelBuilder,
        rows: [usize; 2],
        tile: Expr,
        height: usize,
    ) -> Cursor<'_> {
        let points = code.points(&self.cell.nest, &self.cell.rows);
        Cursor::new(code, (&self.block.point, &self.cell.rows, points), rows, tile, height)
    }

    /// The address of a stored value.
    pub fn home(&self, code: &mut KernelBuilder, node: NodeId, point: &[Expr]) -> Expr {
        self.address(code, node, self.cell.homes[&node], point)
    }

    fn address(&self, code: &mut KernelBuilder, node: NodeId, target: Target, point: &[Expr]) -> Expr {
        let Cell { nest, member, .. } = self.cell;
        if let Target::Write(index) = target {
            return code.address(&nest.writes[index].target, point);
        }
        let before = code.flat_index(nest, &Vec::from_iter(member.free_axes()), point);
        code.storage(self.scratch[&node]) + before * nest.cell[node].shape.elements()
    }

    /// Computes and stores all outputs, where a condition holds.
    pub fn finish(&self, code: &mut KernelBuilder, printer: &mut Printer, condition: &Expr) {
        let Task { outputs, terms, .. } = self.task;
        printer.load_for(code, outputs.iter().map(|output| output.value));
        let values = Vec::from_iter(outputs.iter().map(|output| printer.value(code, output.value)));
        for (output, value) in outputs.iter().zip(values) {
            for &target in output.piece.targets.iter() {
                let is_wanted = match target {
                    Target::Write(index) => {
                        code.pins_hold(&self.cell.nest.writes[index].only_at, &printer.point)
                    }
                    Target::Scratch { .. } => true.into(),
                    Target::Check(fault) => {
                        code.when(condition.clone().and(printer.has_zero(value.clone())), |code| {
                            faults::raise(code, fault)
                        });
                        continue;
                    }
                };
                let tensor = self.address(code, output.piece.node, target, &printer.point);
                printer.store(
                    code,
                    value.clone(),
                    tensor,
                    &output.position(terms, target),
                    condition.clone().and(is_wanted),
                );
            }
        }
    }

    fn compute(&self, code: &mut KernelBuilder) {
        let cursor = self.cursor(code, self.task.rows(), self.block.part.clone(), self.task.height());
        let thread = Index::named(code, "thread", "threadIdx.x".into(), THREADS);
        let (element, domain) = cursor.row(Index::lane(LANES) * THREADS + thread, LANES);
        let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
        let mut printer = Printer::new(code, &self.task.terms, &homes, domain);
        printer.bind(ELEMENT, element);
        self.finish(code, &mut printer, &true.into());
    }
}
