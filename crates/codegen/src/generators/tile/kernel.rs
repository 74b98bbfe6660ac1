//! The frame of a kernel: what comes before the loop, the loop over chunks and their steps, and what comes after.

use std::collections::{BTreeSet, HashMap};

use wavefold_ir::{Number, join};

use super::chunks::Chunk;
use super::cost::Pace;
use super::layout::Layout;
use super::matmuls::Staging;
use super::parts::BlockParts;
use super::placement::{Placement, input_shape, parts_shape};
use super::shared::{Allocator, SHORTEST_PADDED_CHUNK};
use super::thread::{Indices, Thread, least};
use super::values::{Held, Moment, Writer};
use super::work::Facts;
use crate::cell::scalars::number;
use crate::cuda::{Blocks, Expr, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::Formula;
use crate::tile::{Idle, Operation, Tile, ValueId};

/// `ownership` says what the layout is.
pub(super) fn emit(
    plan: &mut PlanBuilder,
    tile: &Tile,
    facts: &Facts,
    layout: &Layout,
    pace: Pace,
    ownership: &str,
) {
    let (placement, block_parts) = (Placement::new(tile, layout), BlockParts::new(plan, tile, layout));
    let spare_bytes = pace.shared_bytes - placement.footprint(tile, layout).bytes(pace.chunk);
    let mut code = KernelBuilder::new(plan);
    let mut writer = Writer {
        thread: Thread::new(&mut code, tile, layout),
        facts,
        placement: &placement,
        pace,
        allocator: Allocator { used_bytes: 0, spare_bytes },
        tiles: HashMap::new(),
        block_parts: &block_parts,
        held: HashMap::new(),
        inlined: HashMap::new(),
        pending: HashMap::new(),
        staging: Staging::default(),
        cursors: HashMap::new(),
        now: Moment::outside(),
    };
    writer.once(&mut code, &tile.order.before);
    if tile.step.member.sweep.is_some() {
        writer.chunks(&mut code);
        writer.once(&mut code, &tile.order.after);
    }

    let states = tile.body.values.iter().filter(|(_, value)| matches!(value.op, Operation::State(_)));
    let about = match join(BTreeSet::from_iter(states.map(|(id, _)| writer.name(&code, id))), ", ") {
        states if states.is_empty() => "Computes a whole cell.".into(),
        states => format!("Takes all steps, holding {states} in registers."),
    };
    code.describe_ownership(&format!("Of its largest value, {ownership}."));
    let blocks = Blocks {
        shared_bytes: writer.allocator.used_bytes,
        together: pace.together,
        ..Blocks::of(layout.threads())
    };
    let axes = &writer.thread.nest.axes;
    let rows = Formula::product(tile.step.member.free_axes().map(|axis| axes[axis].extent));
    let kernel = code.finish("tile", about, Role::Elementwise, blocks);
    plan.launch(kernel, rows.div_ceil(layout.choice.rows) * layout.owner_blocks(), plan.loop_indices());
    plan.list_kernel(kernel);
    block_parts.add(plan, tile);
}

fn barrier(code: &mut KernelBuilder) {
    code.run(Expr::from("__syncthreads").call(Vec::new()));
}

impl Held {
    /// One entry of a history.
    fn entry(&self, index: impl Into<Expr>) -> Self {
        Self { array: self.array.at(index), axes: self.axes.clone() }
    }
}

impl Writer<'_> {
    fn those(&self, order: &[ValueId], passes: impl Fn(&Operation) -> bool) -> Vec<ValueId> {
        order.iter().copied().filter(|&id| passes(&self.value(id).op)).collect()
    }

    fn stores_with_parts(&self, order: &[ValueId]) -> Vec<ValueId> {
        let mut stores = self.those(order, |op| matches!(op, Operation::Store(..)));
        stores.retain(|&id| self.thread.layout.has_parts(self.thread.tile, id));
        stores
    }

    fn place_parts(&mut self, code: &mut KernelBuilder, stores: &[ValueId], is_repeated: bool) {
        let (tile, layout) = (self.thread.tile, self.thread.layout);
        for &id in stores {
            let shape = parts_shape(tile, layout, id, is_repeated);
            self.tiles.insert(id, self.allocator.place(code, "parts", &shape, layout, self.pace.chunk));
        }
    }

    fn leave_parts(&self, code: &mut KernelBuilder, stores: &[ValueId]) {
        stores.iter().for_each(|&id| self.leave_part(code, id, &|code, at| self.argument(code, id, 0, at)));
    }

    /// Writes some values, and takes those that are still on their way.
    fn write_all(&mut self, code: &mut KernelBuilder, order: &[ValueId]) {
        self.write(code, order);
        order.iter().for_each(|&id| self.receive(code, id));
    }

    /// Values outside the loop.
    fn once(&mut self, code: &mut KernelBuilder, order: &[ValueId]) {
        self.now = Moment::outside();
        self.write_all(code, order);
        let stores = self.stores_with_parts(order);
        self.place_parts(code, &stores, false);
        self.leave_parts(code, &stores);
        if !stores.is_empty() {
            barrier(code);
        }
        stores.iter().for_each(|&id| self.add_parts(code, id, None));
    }

    /// Each turn fetches the next chunk and runs this one, so the first turn only fetches.
    fn chunks(&mut self, code: &mut KernelBuilder) {
        let (tile, layout, chunk) = (self.thread.tile, self.thread.layout, self.pace.chunk);
        self.stage_constant_operands(code);
        code.comment(format!(
            "Steps come in chunks of {chunk}. One side of the inputs' tiles fills while the other is read."
        ));
        for &id in self.placement.fetched.iter().chain(&self.placement.prepared) {
            let name = self.name(code, id);
            self.tiles
                .insert(id, self.allocator.place(code, &name, &input_shape(tile, layout, id), layout, chunk));
        }
        let stores = self.stores_with_parts(&self.placement.step);
        self.place_parts(code, &stores, true);

        for &id in self.placement.step.iter().filter(|id| !stores.contains(id)) {
            self.start_cursor(code, id);
        }

        // Checkpoints count from the last step, so where there are any it is the first chunk that may be short.
        let (length, replays) = (self.thread.length(code), !tile.order.replay.is_empty());
        let start = if replays { code.index("start", (&length - 1) % chunk + 1 - chunk) } else { 0.into() };
        let chunk_at = |code: &mut KernelBuilder, first: Expr, side: Expr| {
            let border = if replays {
                code.typed("int", "skipped", Expr::Int(0) - least(first.clone(), 0, wf("Index")))
            } else {
                code.typed("int", "steps", least(&length - &first, chunk, wf("Index")))
            };
            Chunk { start: Moment { side, first, step: None }, border, is_padded_in_front: replays }
        };
        let side = code.variable("side", 1.into());
        code.repeat(wf("Index"), "first", [&start - chunk, length.clone(), chunk.into()], |code, first| {
            code.run(wf("await_fetches").call(Vec::new()));
            code.when((&first + chunk).less(&length), |code| {
                let next = code.index("next", &first + chunk);
                let next = chunk_at(code, next, Expr::Int(1) - &side);
                self.fetch(code, &next);
            });
            code.when(first.at_least(&start), |code| {
                let own = chunk_at(code, first, side.clone());
                self.scoped(|writer| writer.chunk(code, &own, &stores));
            });
            code.assign(&side, Expr::Int(1) - &side);
        });
    }

    /// What is held within a block of code is not known after it.
    fn scoped(&mut self, write: impl FnOnce(&mut Self)) {
        let outer = (self.held.clone(), self.inlined.clone(), self.staging.clone(), self.now.clone());
        write(self);
        (self.held, self.inlined, self.staging, self.now) = outer;
    }

    fn chunk(&mut self, code: &mut KernelBuilder, steps: &Chunk, stores: &[ValueId]) {
        self.now = steps.start.clone();
        if !self.placement.prepared.is_empty() {
            code.comment("What many threads would repeat is computed once.");
            self.prepare(code);
            barrier(code);
        }
        if let Some(idle) = &self.thread.tile.idle {
            let is_live = self.has_live_step(code, idle, steps);
            code.cases(vec![is_live, true.into()], |code, case| {
                self.scoped(|writer| match case {
                    0 => writer.steps(code, steps, stores),
                    _ => writer.idle_steps(code, steps, stores),
                });
            });
        } else {
            self.steps(code, steps, stores);
        }
        if !stores.is_empty() {
            code.comment("The threads' parts of each sum are added, and stored in whole lines.");
            barrier(code);
            stores.iter().for_each(|&id| self.add_parts(code, id, Some(steps)));
        }
    }

    /// Whether any row of the block has work in a chunk. Until one has, the states stay as they are now.
    fn has_live_step(&mut self, code: &mut KernelBuilder, idle: &Idle, steps: &Chunk) -> Expr {
        code.comment("Rows that have ended, or not yet begun, keep their states and store zeros.");
        let is_live = code.variable("is live", false.into());
        code.looped("WF_IN_FLIGHT", "n", exprs![self.pace.chunk], |code, n| {
            self.scoped(|writer| {
                writer.now.step = Some(n.clone());
                writer.write(code, &idle.test);
                let is_set = writer.element(code, idle.mask, &Indices::default()).equals(0).equals(false);
                code.assign(&is_live, is_live.clone().or(steps.has(&n).and(is_set)));
            });
        });
        Expr::from("__syncthreads_or").call(exprs![is_live])
    }

    fn idle_steps(&mut self, code: &mut KernelBuilder, steps: &Chunk, with_parts: &[ValueId]) {
        let stores = self.those(&self.placement.step, |op| matches!(op, Operation::Store(..)));
        for arg in Vec::from_iter(stores.iter().map(|&id| self.value(id).args[0].value)) {
            if !matches!(self.value(arg).op, Operation::State(_)) {
                self.held.insert(
                    arg,
                    Held { array: number(Number::of(0.0, self.value(arg).dtype)), axes: Vec::new() },
                );
            }
        }
        code.looped("WF_ROLLED", "n", exprs![self.pace.chunk], |code, n| {
            self.now.step = Some(n.clone());
            code.when(steps.has(&n), |code| {
                self.write(code, &stores);
                self.leave_parts(code, with_parts);
            });
        });
    }

    /// `stores` are those with parts.
    fn steps(&mut self, code: &mut KernelBuilder, steps: &Chunk, stores: &[ValueId]) {
        let histories = self.replay(code, steps);
        code.comment("The steps.");
        let mut early = self.placement.step.clone();
        early.retain(|&id| self.pace.loads_early && self.placement.is_tiled[id]);
        for &id in &early {
            self.held.insert(id, self.declare(code, id, &[]));
        }
        self.load_early(code, &early, if steps.is_padded_in_front { steps.border.clone() } else { 0.into() });
        let Pace { chunk, group, .. } = self.pace;
        let mut take_step = |code: &mut KernelBuilder, n: Expr| {
            self.now.step = Some(n.clone());
            for (id, history, ahead) in &histories {
                self.held.insert(*id, history.entry(&n + *ahead));
            }
            self.write_all(code, &self.placement.step);
            self.end_step(code);
            // Loads come before the stores to shared memory, which the compiler would not let them pass.
            let (late, at_once): (Vec<_>, Vec<_>) = stores.iter().partition(|&&id| {
                let arg = self.value(id).args[0].value;
                !early.contains(&arg) && !matches!(self.value(arg).op, Operation::State(_))
            });
            self.leave_parts(code, &at_once);
            for id in self.those(&self.placement.step, |op| matches!(op, Operation::Next(_))) {
                let state = &self.held[&self.value(id).args[0].value];
                self.fill(code, state, |code, registers| self.element(code, id, registers));
            }
            self.load_early(
                code,
                &early,
                if chunk < SHORTEST_PADDED_CHUNK { (n + 1) % chunk } else { n + 1 },
            );
            self.leave_parts(code, &late);
        };
        if histories.is_empty() {
            code.callback(wf("each_step").of(exprs![group]), exprs![&steps.border], "n", |code, n| {
                take_step(code, n)
            });
        } else {
            code.looped("WF_UNROLLED", "n", exprs![chunk], |code, n| {
                code.when(steps.has(&n), |code| take_step(code, n))
            });
        }
    }

    fn load_early(&self, code: &mut KernelBuilder, inputs: &[ValueId], step: Expr) {
        let moment = Moment { step: Some(step), ..self.now.clone() };
        for &id in inputs {
            self.fill(code, &self.held[&id], |_, registers| self.read_tile(id, &moment, registers));
        }
    }

    /// Takes the chunk's steps of the forward pass. Returns each value that step `n` finds in a history, at `n` plus what.
    fn replay(&mut self, code: &mut KernelBuilder, steps: &Chunk) -> Vec<(ValueId, Held, usize)> {
        let (tile, chunk) = (self.thread.tile, self.pace.chunk);
        let nexts = self.those(&self.placement.replay, |op| matches!(op, Operation::Next(_)));
        if nexts.is_empty() {
            return Vec::new();
        }
        code.comment("The forward pass again, from its checkpoint. Its steps run the other way.");
        let states = Vec::from_iter(nexts.iter().map(|&next| {
            let state = self.value(next).args[0].value;
            let history = self.declare(code, state, &[chunk + 1]);
            self.fill(code, &history.entry(chunk), |code, registers| {
                self.argument(code, state, 0, registers)
            });
            (state, history)
        }));
        let sums =
            Vec::from_iter(tile.order.remembered.iter().map(|&id| (id, self.declare(code, id, &[chunk]))));
        // Steps that do not exist come last here, and do no harm unless they can fail.
        let can_fail = self.placement.replay.iter().any(|id| {
            self.placement.streamed.contains(id) || matches!(self.value(*id).op, Operation::Lookup(..))
        });
        code.looped("WF_UNROLLED", "done", exprs![chunk], |code, done| {
            let n = code.typed("int", "n", Expr::from(chunk - 1) - done);
            code.when(if can_fail { steps.has(&n) } else { true.into() }, |code| {
                self.scoped(|writer| {
                    writer.now.step = Some(n.clone());
                    writer.held.extend(states.iter().map(|(id, history)| (*id, history.entry(&n + 1))));
                    writer.write_all(code, &writer.placement.replay);
                    writer.end_step(code);
                    for (id, history) in nexts
                        .iter()
                        .zip(states.iter().map(|it| &it.1))
                        .chain(sums.iter().map(|(id, it)| (id, it)))
                    {
                        writer.fill(code, &history.entry(&n), |code, registers| {
                            writer.element(code, *id, registers)
                        });
                    }
                });
            });
        });
        let results = nexts.iter().zip(&states).filter_map(|(&next, (_, history))| {
            Some((tile.order.replayed_value(&tile.body, next)?, history.clone(), 0))
        });
        let mut histories = Vec::from_iter(results);
        histories.extend(states.into_iter().map(|(id, history)| (id, history, 1)));
        histories.extend(sums.into_iter().map(|(id, history)| (id, history, 0)));
        histories
    }
}
