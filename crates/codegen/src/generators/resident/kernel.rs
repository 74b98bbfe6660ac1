//! The outline of a resident kernel: finds the block's layer and tile, then splits its warps by role.

use std::collections::BTreeMap;

use wavefold_ir::nests::NodeId;

use super::frame::{Frame, Memory};
use super::group::{Group, MOVED_REGISTERS};
use super::layout::{Layout, RING};
use super::recurrence::Recurrence;
use super::{compute, exchanges, producer};
use crate::cell::pre_tiled::Conversion;
use crate::cuda::{Blocks, Engine, Expr, KernelId, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::Scope;

pub(super) fn write(
    plan: &mut PlanBuilder,
    resident: &Recurrence,
    layout: &Layout,
    conversions: &BTreeMap<(usize, NodeId), Conversion>,
) -> KernelId {
    let (group, target, memory) =
        (layout.group, &plan.context.request.target, Memory::new(plan, resident, layout));
    let mut code = KernelBuilder::new(plan);
    code.describe_ownership(&ownership(layout, resident.chain.heads));
    // The launches pass the integers in this order.
    let [tiles, first_tile, first_step, steps] =
        ["tiles", "first tile", "first step", "steps"].map(|hint| code.integer(hint));
    let loops = resident.chain.cells[0].member.bound.iter().map(|_| code.integer("loop index")).collect();
    let Group { blocks, octets, k_slices, rows, subtiles, inbox, engine, .. } = group;
    let shape = exprs![
        blocks,
        octets,
        k_slices,
        rows,
        subtiles,
        inbox,
        layout.producer_set,
        exchanges::scope(group.scope),
        engine != Engine::Fma,
        resident.chain.heads
    ];
    let ty = code.alias("Block", wf("Block").of(shape));
    code.alias("Value", wf("Lanes").of(exprs![group.lanes()]));
    code.alias("Link", wf("Link").of(exprs![&ty, layout.layers, RING, memory.link_bytes]));
    let rows = resident.chain.batch.iter().fold(Expr::Int(1), |rows, &extent| rows * code.extent(extent));
    let (counters, spin_limit) =
        (code.storage(memory.counters), Expr::List(exprs![code.storage(memory.gave_up), code.error_flag()]));
    let block =
        code.variable("block", ty.call(exprs![tiles, first_tile, &rows, &steps, counters, spin_limit]));
    let layer = block.dot("position");
    let frame = Frame { resident, layout, conversions, block, layer, first_step, steps, rows, loops, memory };
    code.cases(exprs![frame.block.dot("loads").call(Vec::new()), true], |code, role| {
        if group.moves_registers(target) {
            let function = wf(["give_registers", "take_registers"][role]);
            code.run(function.of(exprs![MOVED_REGISTERS[role]]).call(Vec::new()));
        }
        if role == 0 { frame.write_producers(code) } else { frame.write_compute_warps(code) }
    });
    // Blocks that hold whole heads exchange nothing within a pass, but the next pass reads what all of them wrote.
    let heads_hand_over = frame.is_chunked() && group.blocks > 1 && group.scope == Scope::OneBlock;
    let blocks = Blocks {
        threads: group.threads(target),
        shared_bytes: layout.placements.iter().map(|placement| placement.end).max().unwrap_or(0),
        together: 1,
        cluster: if group.scope == Scope::Cluster { group.blocks } else { 1 },
        cooperative: layout.layers > 1 || memory.exchanged.is_some() || heads_hand_over,
        overlaps: false,
    };
    code.finish(
        "resident",
        "Runs every step of its layers, with their weights on chip.".into(),
        Role::Fused,
        blocks,
    )
}

fn ownership(layout: &Layout, heads: usize) -> String {
    let Group { blocks, octets, k_slices, rows, subtiles, scope, .. } = layout.group;
    let turns = if subtiles > 1 {
        format!(", of which it takes {rows} through a step in each iteration")
    } else {
        String::new()
    };
    let (owner, all_rows) = (
        if blocks == 1 { "Each block".into() } else { format!("Each group of {blocks} blocks") },
        rows * subtiles,
    );
    let exchange = match scope {
        Scope::OneBlock => "Warps exchange values through shared memory.",
        Scope::Cluster => "A group is a cluster, whose blocks store into each other's shared memory.",
        Scope::ThroughL2 => "The blocks of a group exchange values through L2, which they poll.",
        Scope::Copied => {
            "The blocks of a group exchange values through L2, from which all-gather warps copy them."
        }
    };
    let warps = if k_slices == 1 {
        "one compute warp".into()
    } else {
        format!("{k_slices} compute warps, which split each sum,")
    };
    let head = if heads > 1 { "one head of " } else { "" };
    format!(
        "{owner} owns {head}one layer and {all_rows} rows of the batch{turns}. \
         A block owns {} units, with {warps} for every 8. A thread holds all the gates of one unit, in {} rows. \
         Producer warps bring each iteration's input into the block's inbox. {exchange}",
        8 * octets,
        layout.group.lanes()
    )
}

/// The roles.
impl Frame<'_> {
    fn write_producers(&self, code: &mut KernelBuilder) {
        let (chain, block) = (&self.resident.chain, &self.block);
        self.each_pass(code, |code, frame| {
            let is_all_gather_warp = block.dot("all_gather_warp").call(Vec::new()).at_least(0);
            let roles = [true.into()]
                .into_iter()
                .chain((self.group().scope == Scope::Copied).then_some(is_all_gather_warp));
            let roles: Vec<_> = roles.rev().collect();
            let inbox_producer = roles.len() - 1;
            code.cases(roles, |code, role| {
                if role == inbox_producer {
                    let runs = chain.runs.iter().map(|run| frame.layer.less(run.layers.end));
                    code.cases(runs.collect(), |code, run| producer::write(code, frame, &chain.runs[run]));
                } else {
                    frame.each_cell(code, exchanges::write_all_gather_warps);
                }
            });
        });
        code.run(block.dot("end_launch").call(exprs![self.resident.passes(self.layout)]));
    }

    fn write_compute_warps(&self, code: &mut KernelBuilder) {
        code.return_if(self.block.dot("warp").at_least(self.group().warps()));
        self.each_pass(code, |code, frame| frame.each_cell(code, compute::write));
    }

    fn each_cell(&self, code: &mut KernelBuilder, write: fn(&mut KernelBuilder, &Frame, usize)) {
        let cells = self.resident.chain.cells.iter().map(|cell| self.layer.less(cell.layers.end));
        code.cases(cells.collect(), |code, cell| write(code, self, cell));
    }

    fn each_pass(&self, code: &mut KernelBuilder, body: impl Fn(&mut KernelBuilder, &Frame)) {
        let Self { resident, layout, block, .. } = self;
        let pass = |code: &mut KernelBuilder, layer| {
            let memory = exprs![
                self.group().barriers(&resident.iterations),
                layout.placements[0].inbox.at,
                layout.tiles_end()
            ];
            code.run(block.dot("begin_pass").of(memory).call(Vec::new()));
            body(code, &Frame { layer, ..self.clone() });
            code.run(block.dot("end_pass").call(Vec::new()));
        };
        code.when(block.dot("first_row").less(&self.rows), |code| {
            if self.is_chunked() {
                let layers = [self.layer.clone(), resident.chain.layers().into(), layout.layers.into()];
                code.repeat("int".into(), "layer", layers, pass);
            } else {
                let layer = code.typed("int", "layer", self.layer.clone());
                pass(code, layer);
            }
        });
    }
}
