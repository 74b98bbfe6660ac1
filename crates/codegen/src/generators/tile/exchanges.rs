//! Reductions and moves: in registers, by shuffles, or through shared memory.
//!
//! What goes through shared memory is sent at once and taken only when it is needed, so that several share a barrier.

use wavefold_ir::{Binary, Number, Op, Reduction};

use super::layout::{Exchange, WARP};
use super::placement::exchange_shape;
use super::shared::Dimension;
use super::thread::{Indices, digits_of};
use super::values::{Held, Pending, Writer};
use crate::cell::lanes;
use crate::cell::scalars::{applied, loaded, number};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;
use crate::tile::{Axis, Operation, ValueId};

/// This many independent instructions hide the latency of each.
const CHAINS: usize = 4;

/// Reduces some terms of a thread, which has this many `others` to interleave with.
pub(super) fn reduced(
    code: &mut KernelBuilder,
    how: Reduction,
    [count, others]: [usize; 2],
    hint: &str,
    term: impl FnOnce(&mut KernelBuilder, Expr) -> Expr,
) -> Expr {
    if count == 1 {
        return term(code, 0.into());
    }
    let chains = 1usize << (CHAINS / others).min(count / 2).max(1).ilog2();
    let term = code.lambda(hint, |code, index| term(code, index));
    wf("reduce").of(exprs![lanes::reduction(how), count, chains]).call(exprs![term])
}

pub(super) fn among_lanes(how: Reduction, lanes: usize, apart: usize, own: Expr) -> Expr {
    if lanes == 1 {
        own
    } else {
        wf("among_lanes").of(exprs![lanes::reduction(how), lanes, apart]).call(exprs![own])
    }
}

impl Writer<'_> {
    /// None if it has only been sent.
    pub fn exchange(&mut self, code: &mut KernelBuilder, id: ValueId) -> Option<Held> {
        let (tile, layout, value) = (self.thread.tile, self.thread.layout, self.value(id));
        let is_shared = layout.exchange(tile, id) == Exchange::SharedMemory;
        let held = match value.op {
            Operation::Reduce(how) => {
                Some(self.define(code, id, |code, at| self.within_warp(code, id, how, at)))
            }
            _ if !is_shared => return Some(self.define(code, id, |code, at| self.shuffled(code, id, at))),
            _ => None,
        };
        if !is_shared {
            return held;
        }
        let sent = if held.is_some() { id } else { value.args[0].value };
        let (name, shape) = (self.name(code, id), exchange_shape(tile, layout, id, self.now.step.is_some()));
        let shared = self.allocator.place(code, &name, &shape, layout, 1);
        let reduced = if sent == id { layout.exchanged_axes(tile, id) } else { Vec::new() };
        let distinct = [&self.value(sent).axes[..], &tile.partials.over[id], &reduced].concat();
        let leads = reduced.iter().map(|&axis| (self.thread.digit(axis) % layout.of(axis).lanes()).equals(0));
        code.when(self.thread.is_first_thread_beside(&distinct).and(Expr::all(leads)), |code| {
            self.thread.each_register(
                code,
                &self.value(sent).axes,
                &Indices::default(),
                &mut |code, registers| {
                    let number = held
                        .as_ref()
                        .map_or_else(|| self.element(code, sent, registers), |it| it.at(registers));
                    code.assign(&shared.at(|dimension| self.in_exchange(dimension, registers)), number);
                },
            );
        });
        self.pending.insert(id, Pending { tile: shared, has_arrived: false });
        None
    }

    /// Takes a value from shared memory, if it is waiting there.
    pub fn receive(&mut self, code: &mut KernelBuilder, id: ValueId) {
        self.finish_matmul(code, id);
        let Some(Pending { tile, has_arrived }) = self.pending.remove(&id) else { return };
        let (layout, value) = (self.thread.layout, self.value(id));
        if !has_arrived {
            self.meet(code);
        }
        let held = self.define(code, id, |code, registers| {
            let read = |replaced: &[(Dimension, Expr)]| {
                let index = |dimension| match replaced.iter().find(|(own, _)| *own == dimension) {
                    Some((_, index)) => index.clone(),
                    None => self.in_exchange(dimension, registers),
                };
                loaded(tile.at(index), value.dtype)
            };
            let Operation::Reduce(how) = value.op else {
                let taken = self.taken(code, id, registers).into_iter();
                return read(&Vec::from_iter(taken.map(|(axis, index)| (Dimension::Element(axis), index))));
            };
            let warps = Vec::from_iter(tile.dimensions().filter(|it| matches!(it, Dimension::Warp(_))));
            let lengths = Vec::from_iter(warps.iter().map(|it| it.length(layout, 1)));
            reduced(
                code,
                how,
                [lengths.iter().product(), layout.registers(&value.axes)],
                "warp",
                |_, warp| read(&Vec::from_iter(warps.iter().copied().zip(digits_of(&warp, &lengths)))),
            )
        });
        self.held.insert(id, held);
    }

    /// A barrier among the threads of a row, after which all that they have sent has arrived.
    pub fn meet(&mut self, code: &mut KernelBuilder) {
        let barrier = if self.thread.layout.owner_threads() > WARP { "__syncthreads" } else { "__syncwarp" };
        code.run(Expr::from(barrier).call(Vec::new()));
        let sent = self.pending.values_mut().chain(self.staging.operands.values_mut());
        sent.for_each(|it| it.has_arrived = true);
    }

    pub fn in_exchange(&self, dimension: Dimension, registers: &Indices) -> Expr {
        self.thread.own(dimension, registers).unwrap_or_else(|| self.now.along(Dimension::Step) % 2)
    }

    /// One element of a reduction, over the thread's own terms and those of its warp.
    fn within_warp(
        &self,
        code: &mut KernelBuilder,
        id: ValueId,
        how: Reduction,
        registers: &Indices,
    ) -> Expr {
        let (layout, value) = (self.thread.layout, self.value(id));
        let mixed = value.mixed_axes();
        let lengths = Vec::from_iter(mixed.iter().map(|&axis| layout.of(axis).registers));
        let counts = [lengths.iter().product(), layout.registers(&value.axes)];
        let own = reduced(code, how, counts, registers.next_name(), |code, term| {
            let digits = mixed.iter().zip(digits_of(&term, &lengths));
            let registers = digits.fold(registers.clone(), |all, (&axis, index)| all.with(axis, index));
            let mut factors =
                Vec::from_iter(value.arguments().map(|arg| self.element(code, arg, &registers)));
            let product = match factors.len() {
                1 => factors.swap_remove(0),
                _ => applied(code, &Op::Binary(Binary::Mul), value.dtype, factors),
            };
            let nothing = number(Number { scalar: how.identity(value.dtype), dtype: value.dtype });
            self.thread.is_inside(&mixed, &self.thread.locals(&mixed, &registers)).select(product, nothing)
        });
        let splits = layout.exchanged_axes(self.thread.tile, id).into_iter().map(|axis| layout.of(axis));
        splits.fold(own, |own, split| among_lanes(how, split.lanes(), split.apart, own))
    }

    /// The index that one element of a move takes along each axis of its argument that it does not keep.
    fn taken(&self, code: &mut KernelBuilder, id: ValueId, registers: &Indices) -> Vec<(Axis, Expr)> {
        let value = self.value(id);
        let Operation::Move { position, units } = &value.op else { unreachable!("it is a move") };
        let locals = self.thread.locals(&value.axes, registers);
        let fixed = self.thread.position(position, &value.axes, &locals, false);
        let position =
            value.arguments().skip(1).fold(fixed, |sum, it| sum + self.element(code, it, registers));
        // Unsigned, so that the compiler can see through the division.
        let position = wf("u32").call(exprs![position]);
        let each = value.args[0].axes.iter().zip(units).filter_map(|(&axis, &unit)| {
            // Past the end of an axis any index will do, and its padding keeps runs together.
            let length =
                if self.renames(id, axis) { self.thread.layout.of(axis).span() } else { axis.length };
            Some((axis, &position / unit? % length))
        });
        each.collect()
    }

    /// Whether a move only takes this one axis of its argument under another name.
    fn renames(&self, id: ValueId, taken: Axis) -> bool {
        let value = self.value(id);
        let Operation::Move { position, units } = &value.op else { return false };
        let moving = value.axes.iter().zip(&position.strides).filter(|&(_, &stride)| stride > 0);
        position.start == 0
            && Vec::from_iter(units.iter().flatten()) == [&1]
            && Vec::from_iter(moving.map(|(axis, &stride)| (axis.length, stride))) == [(taken.length, 1)]
    }

    /// One element of a move that needs no shared memory.
    fn shuffled(&self, code: &mut KernelBuilder, id: ValueId, registers: &Indices) -> Expr {
        let (mut source, mut lane) = (registers.clone(), self.thread.lane());
        for (axis, index) in self.taken(code, id, registers) {
            let split = self.thread.layout.of(axis);
            let register = &index / (split.threads * split.run) * split.run + &index % split.run;
            source = source.with(axis, if split.threads == 1 { index.clone() } else { register });
            if split.threads > 1 {
                lane = lane + (index / split.run % split.threads - self.thread.digit(axis)) * split.apart;
            }
        }
        let own = self.element(code, self.value(id).args[0].value, &source);
        if lane == self.thread.lane() { own } else { wf("from_lane").call(exprs![own, lane]) }
    }
}
