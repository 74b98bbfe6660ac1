//! Counts what one thread does in a step, for the cost model.

use wavefold_ir::{Arena, Binary, Op};

use super::layout::{Exchange, Layout, WARP};
use super::operands::Product;
use super::placement::Placement;
use crate::cell::scalars::instructions;
use crate::cuda::Format;
use crate::hardware::costs::tile as costs;
use crate::tile::{Operation, Target, Tile, Value, ValueId};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    pub instructions: f64,
    pub special_functions: f64,
    /// Those among them that are for the tensor cores.
    pub matrix_instructions: f64,
    /// For which its warp occupies the path to shared memory, which shuffles and stores take too.
    pub path_clocks: f64,
    /// From the states to their next values, and from anything to anything.
    pub recurrent_clocks: f64,
    pub longest_clocks: f64,
    /// The most that are in use at once, beside those that last from step to step.
    pub registers: usize,
}

/// What counting needs of a tile, whatever its layout.
pub(super) struct Facts {
    pub users: Arena<ValueId, Vec<ValueId>>,
    /// Whether each value follows from indices alone.
    pub is_static: Arena<ValueId, bool>,
}

impl Facts {
    pub fn new(tile: &Tile) -> Self {
        let is_data =
            tile.body.downstream_of(|it| matches!(it.op, Operation::Load(..) | Operation::Lookup(..)));
        Self { users: tile.body.users(), is_static: is_data.map(|is| !is) }
    }
}

pub(super) struct Counter<'a> {
    pub tile: &'a Tile,
    pub facts: &'a Facts,
    pub layout: &'a Layout,
    pub placement: &'a Placement,
}

impl Counter<'_> {
    pub fn count(&self, order: &[ValueId]) -> Work {
        let (values, mut work) = (&self.tile.body.values, Work::default());
        let (mut ready, mut last_use) = (values.map(|_| [0f64; 2]), values.map(|_| None));
        order.iter().for_each(|&id| values[id].arguments().for_each(|arg| last_use[arg] = Some(id)));
        let (mut held, mut live) = (values.map(|_| 0), 0);
        for &id in order {
            let value = &values[id];
            let clocks = self.add(id, &mut work);
            let start = |kind: usize| value.arguments().map(|arg| ready[arg][kind]).fold(0.0, f64::max);
            ready[id] =
                [if self.tile.order.is_recurrent[id] { start(0) + clocks } else { 0.0 }, start(1) + clocks];
            if let Operation::Next(_) = value.op {
                work.recurrent_clocks = work.recurrent_clocks.max(ready[id][0]);
            }
            work.longest_clocks = work.longest_clocks.max(ready[id][1]);

            for arg in value.arguments().filter(|&arg| last_use[arg] == Some(id)) {
                live -= std::mem::take(&mut held[arg]);
            }
            if last_use[id].is_some() && !self.is_in_place(id) {
                held[id] = self.registers(id);
                live += held[id];
            }
            work.registers = work.registers.max(live);
        }
        work
    }

    /// None for what the compiler works out.
    pub fn registers(&self, id: ValueId) -> usize {
        let value = &self.tile.body.values[id];
        if self.is_known(id) {
            0
        } else {
            self.layout.registers(&value.axes).saturating_mul(value.dtype.words())
        }
    }

    fn is_known(&self, id: ValueId) -> bool {
        self.facts.is_static[id]
            && self.tile.body.values[id].axes.iter().all(|&it| self.layout.is_uniform(it))
    }

    /// Whether each element is used up as it is made, or takes the place of a state's.
    fn is_in_place(&self, id: ValueId) -> bool {
        let (values, users) = (&self.tile.body.values, &self.facts.users[id]);
        let is_alike = |user: ValueId| values[user].loop_axes().len() == values[id].axes.len();
        matches!(values[id].op, Operation::Map(_)) && matches!(users[..], [user] if is_alike(user))
            || users.iter().any(|&user| matches!(values[user].op, Operation::Next(_)))
    }

    /// Returns the clocks until its first element is ready.
    fn add(&self, id: ValueId, work: &mut Work) -> f64 {
        let (layout, value) = (self.layout, &self.tile.body.values[id]);
        let registers = layout.registers(&value.axes) as f64;
        match &value.op {
            _ if self.placement.is_tiled[id] => {
                self.through_shared_memory(value, 1.0, work);
                0.0
            }
            Operation::Map(Op::Select) if self.is_known(value.args[0].value) => 0.0,
            Operation::Map(Op::Binary(Binary::Mul)) if self.is_fused(id) => 0.0,
            Operation::Map(op) => {
                let (all, special) = instructions(op, value.dtype);
                work.instructions += registers * all;
                work.special_functions += registers * special;
                all.powf(0.85) * costs::ARITHMETIC_CLOCKS + special * costs::SPECIAL_FUNCTION_CLOCKS
            }
            Operation::Reduce(_) | Operation::Move { .. } => self.mix(id, work),
            Operation::MatMul(_) => self.multiply(id, work),
            Operation::Lookup(..) => {
                work.instructions += registers + costs::FETCH_INSTRUCTIONS;
                costs::LATENCY_CLOCKS / 3.0
            }
            Operation::Load(..) => {
                let run = value.axes.last().map_or(1, |&axis| layout.of(axis).run);
                work.instructions += 2.0 * registers;
                work.path_clocks += costs::SECTOR_CLOCKS * registers * self.sectors(value, run) as f64 / 4.0;
                if self.tile.order.varies[id] { costs::LATENCY_CLOCKS / 3.0 } else { 0.0 }
            }
            Operation::Store(store, _) => {
                self.store(id, *store, work);
                0.0
            }
            _ => 0.0,
        }
    }

    /// Whether a product is the one that its sum takes into one instruction.
    fn is_fused(&self, id: ValueId) -> bool {
        let (values, &[user]) = (&self.tile.body.values, &self.facts.users[id][..]) else { return false };
        let is_product =
            |arg: &ValueId| values[*arg].op == values[id].op && self.facts.users[*arg].len() == 1;
        matches!(values[user].op, Operation::Map(Op::Binary(Binary::Add | Binary::Sub)))
            && values[user].axes.len() == values[id].axes.len()
            && values[user].arguments().filter(is_product).last() == Some(id)
    }

    /// Loads or stores a thread's part of a value some times.
    fn through_shared_memory(&self, value: &Value, times: f64, work: &mut Work) {
        let words = times * (self.layout.registers(&value.axes) * value.dtype.words()) as f64;
        let run = value.axes.last().map_or(1, |&axis| self.layout.of(axis).run);
        let lanes = self.layout.product(&value.axes, |split| split.lanes())
            * (WARP / self.layout.owner_threads()).max(1);
        work.instructions += words / run as f64;
        // Lanes that read the same run share a turn.
        work.path_clocks +=
            costs::SHARED_WORD_CLOCKS * words * if run > 1 && lanes < WARP { 0.5 } else { 1.0 };
    }

    fn mix(&self, id: ValueId, work: &mut Work) -> f64 {
        let (layout, value) = (self.layout, &self.tile.body.values[id]);
        let (registers, exchanged) =
            (layout.registers(&value.axes) as f64, layout.exchanged_axes(self.tile, id));
        let (mut clocks, mut shuffles, mut loads) = (0.0, 0.0, 1.0);
        if let Operation::Reduce(_) = value.op {
            let mixed = value.mixed_axes();
            let (terms, lanes) =
                (layout.registers(&mixed) as f64, layout.product(&exchanged, |it| it.lanes()));
            let masks = mixed.iter().filter(|&&axis| layout.of(axis).is_padded).count() as f64;
            shuffles = f64::from(lanes.ilog2());
            loads = (layout.product(&exchanged, |it| it.threads) / lanes) as f64;
            work.instructions += registers * (terms + masks + shuffles + loads - 1.0);
            clocks += costs::ARITHMETIC_CLOCKS * (terms.min(4.0) + loads.log2() + terms.log2() / 2.0);
        }
        match layout.exchange(self.tile, id) {
            Exchange::None => {}
            Exchange::Shuffles => shuffles = shuffles.max(1.0),
            Exchange::SharedMemory => {
                self.through_shared_memory(value, 1.0 + loads, work);
                let warps = if layout.owner_threads() > WARP { layout.threads() / WARP } else { 0 };
                work.instructions += 2.0;
                clocks += costs::EXCHANGE_CLOCKS + costs::MEETING_WARP_CLOCKS * warps as f64;
            }
        }
        work.instructions += registers * shuffles;
        work.path_clocks += costs::SHARED_WORD_CLOCKS * registers * shuffles;
        clocks + shuffles * costs::SHUFFLE_CLOCKS
    }

    fn multiply(&self, id: ValueId, work: &mut Work) -> f64 {
        let (tile, layout) = (self.tile, self.layout);
        let product = Product::new(tile, layout, id).expect("it is one");
        let Product { operands, ref batch, format, steps, terms } = product;
        let (passes, conversions, additions) = match format {
            Format::SplitTf32 => (3.0, 3.0, 4.0),
            Format::PlainTf32 => (1.0, 1.0, 0.0),
            _ => (1.0, 0.5, 0.0),
        };
        let repeats = (layout.registers(batch) * steps) as f64;
        let fragments = repeats * (operands[0].count / 2 * operands[1].count) as f64;
        work.matrix_instructions += repeats * product.instructions() as f64;
        work.instructions += repeats * product.instructions() as f64 + additions * fragments;
        for operand in operands {
            let numbers = repeats * (operand.count * terms) as f64;
            work.instructions += conversions * numbers;
            if !operand.is_fragment || self.placement.is_tiled[operand.value] {
                work.instructions += 0.75 * numbers;
                work.path_clocks += costs::SHARED_WORD_CLOCKS * numbers;
            }
        }
        let mut clocks = costs::MATRIX_LATENCY_CLOCKS * (passes + 1.0) + costs::MATRIX_CLOCKS * steps as f64;
        let staged = self.placement.staged(tile, layout, &[id]);
        for &operand in staged.iter().filter(|&&it| tile.order.varies[it] == tile.order.varies[id]) {
            self.through_shared_memory(&tile.body.values[operand], 1.0, work);
            clocks += costs::EXCHANGE_CLOCKS;
        }
        clocks
    }

    fn store(&self, id: ValueId, store: usize, work: &mut Work) {
        let (layout, value) = (self.layout, &self.tile.body.values[id]);
        let (registers, store) = (layout.registers(&value.axes) as f64, &self.tile.step.stores[store]);
        let elements = self.tile.step.cell[store.value].shape.elements();
        if layout.has_parts(self.tile, id) {
            let parts = layout.product(&layout.holders(self.tile, id), |it| it.threads);
            let share =
                (layout.product(&value.axes, |it| it.threads) * parts) as f64 / layout.owner_threads() as f64;
            let (run, block_run) =
                (layout.run(value, elements) as f64, layout.block_run(value, elements) as f64);
            let storing = (1.0 + 4.0 * costs::STORE_INSTRUCTIONS / parts as f64) / block_run;
            work.instructions += registers * (1.0 / run + share * (1.0 + storing));
            work.path_clocks += costs::SHARED_WORD_CLOCKS * registers * (1.0 + share);
            return;
        }
        let times =
            if let Target::Checkpoint(_) = store.target { 1.0 / layout.choice.interval as f64 } else { 1.0 };
        let run = layout.run(value, elements);
        work.instructions += times * (registers / run as f64 + costs::STORE_INSTRUCTIONS);
        work.path_clocks +=
            times * costs::SECTOR_CLOCKS * registers / run as f64 * self.sectors(value, run) as f64;
    }

    /// The pieces of 32 bytes that a warp touches in memory, if each lane has a run of a value.
    fn sectors(&self, value: &Value, run: usize) -> usize {
        let layout = self.layout;
        let lanes = layout.product(&value.axes, |it| it.lanes()) * (WARP / layout.owner_threads()).max(1);
        let adjacent = value.axes.last().map_or(1, |&axis| layout.of(axis).lanes());
        lanes / adjacent * (adjacent * run * value.dtype.words()).div_ceil(8)
    }
}
