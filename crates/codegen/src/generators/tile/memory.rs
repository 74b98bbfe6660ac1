//! A thread's own loads and stores.

use wavefold_ir::nests::Nests;

use super::shared::Dimension;
use super::thread::{Indices, Row};
use super::values::{Cursor, Held, Moment, Writer};
use crate::cell::faults;
use crate::cell::scalars::loaded;
use crate::cuda::{Expr, exprs, pointer, wf};
use crate::emit::KernelBuilder;
use crate::plan::{Formula, Scratch};
use crate::tile::{Checkpoint, Operation, Origin, Position, Target, ValueId};

/// The numbers of a whole tensor that a load reads a part of.
pub(super) fn tensor_elements(nests: &Nests, origin: &Origin) -> usize {
    match origin {
        Origin::Source(source) => {
            source.accesses().last().map_or(1, |access| nests.buffers[access.buffer].ty.shape.elements())
        }
        Origin::Checkpoint(Checkpoint { nest, read }) => nests.nests[*nest].cell[*read].shape.elements(),
    }
}

/// A tensor that a store writes, and whether it does.
pub(super) struct Destination {
    pub tensor: Expr,
    pub is_wanted: Expr,
}

impl<'a> Writer<'a> {
    /// How far a load moves in each step, if that is always the same.
    pub fn pitch(&self, code: &mut KernelBuilder, origin: &Origin) -> Option<Expr> {
        let Origin::Source(source) = origin else { return None };
        code.pitch(source.as_access()?, self.thread.tile.step.member.sweep?)
    }

    /// Keeps a store's address in a variable, which is cheaper to advance than to work out.
    pub fn start_cursor(&mut self, code: &mut KernelBuilder, id: ValueId) -> Option<()> {
        let (value, thread) = (self.value(id), &self.thread);
        let Operation::Store(store, position) = &value.op else { return None };
        let Target::Buffer { access, only_at } = &thread.tile.step.stores[*store].target else { return None };
        only_at.is_empty().then_some(())?;
        let pitch = self
            .block_parts
            .pitch(thread, id)
            .or_else(|| code.pitch(access, thread.tile.step.member.sweep?))?;
        let tensor = self.destination(code, id, &thread.row, &Moment::outside()).tensor;
        let first =
            thread.position(position, &value.axes, &thread.locals(&value.axes, &Indices::default()), false);
        let name = format!("{} out", code.context.schedule.nests.buffers[access.buffer].name);
        self.cursors.insert(id, Cursor { address: code.variable(&name, tensor + first), pitch });
        Some(())
    }

    /// The address of the tensor that a load reads in a row and a step.
    pub fn origin(&self, code: &mut KernelBuilder, origin: &Origin, row: &Row, t: &Expr) -> Expr {
        match origin {
            Origin::Source(source) => {
                let point = self.thread.point(code, row, t);
                code.source(source, &point)
            }
            Origin::Checkpoint(checkpoint) => {
                let forward_t = self.thread.length(code) - t - self.thread.layout.choice.interval;
                let forward_layer = self.thread.layers(code) - 1 - self.thread.layer(code);
                self.checkpoint(code, *checkpoint, row, [forward_layer, forward_t])
            }
        }
    }

    /// The address of the last checkpoint at or before a step of the forward pass, in one of its layers.
    fn checkpoint(
        &self,
        code: &mut KernelBuilder,
        Checkpoint { nest, read }: Checkpoint,
        row: &Row,
        [layer, t]: [Expr; 2],
    ) -> Expr {
        let (member, interval) = (&self.thread.tile.step.member, self.thread.layout.choice.interval);
        let (state, extent) = (&code.context.schedule.nests.nests[nest].cell[read], |axis: usize| {
            self.thread.nest.axes[axis].extent
        });
        let count = Formula::product(member.sweep.map(extent)).div_ceil(interval)
            * Formula::product(member.free_axes().chain(member.bound.iter().copied()).map(extent));
        let bytes = count * (state.shape.elements() * state.dtype.held_as().bytes());
        let scratch = code.plan.checkpoints(
            nest,
            read,
            Scratch::overwritten("checkpoints", pointer(state.dtype), bytes),
        );
        let slot = t / interval * self.thread.layers(code) + layer;
        code.storage(scratch) + (slot * &self.thread.rows + &row.global) * state.shape.elements()
    }

    /// One element of a load that has no tile.
    pub fn read_memory(&self, code: &mut KernelBuilder, id: ValueId, row: &Row, locals: &Indices) -> Expr {
        let value = self.value(id);
        let Operation::Load(origin, position) = &value.op else { unreachable!("it is a load") };
        let tensor = if self.thread.tile.order.varies[id] {
            let run = self.thread.layout.run(value, tensor_elements(&code.context.schedule.nests, origin));
            wf("aligned").of(exprs![run]).call(exprs![self.origin(code, origin, row, &self.now.t())])
        } else {
            self.origin(code, origin, row, &0.into())
        };
        loaded(tensor.at(self.thread.position(position, &value.axes, locals, true)), value.dtype)
    }

    pub fn read_tile(&self, id: ValueId, moment: &Moment, registers: &Indices) -> Expr {
        let index =
            |dimension| self.thread.own(dimension, registers).unwrap_or_else(|| moment.along(dimension));
        loaded(self.tiles[&id].at(index), self.value(id).dtype)
    }

    pub fn look_up(&self, code: &mut KernelBuilder, id: ValueId) -> Held {
        let (value, thread) = (self.value(id), &self.thread);
        let Operation::Lookup(lookup, position) = &value.op else { unreachable!("it is a look-up") };
        let index = self.element(code, value.args[0].value, &Indices::default());
        let index = faults::checked_index(code, lookup, index);
        // A variable stays even if nothing reads it, and so the check does.
        let index = code.variable("index", index);
        let point = [thread.point(code, &thread.row, &self.now.t()), vec![index]].concat();
        let tensor = code.source(&lookup.source, &point);
        self.define(code, id, |_, registers| {
            let locals = thread.locals(&value.axes, registers);
            loaded(tensor.at(thread.position(position, &value.axes, &locals, true)), value.dtype)
        })
    }

    /// Where a store's elements lie in its tensor, and how many that has.
    pub fn stored(&self, id: ValueId) -> (&'a Position, usize) {
        let (Operation::Store(store, position), step) = (&self.value(id).op, &self.thread.tile.step) else {
            unreachable!("it is a store")
        };
        (position, step.cell[step.stores[*store].value].shape.elements())
    }

    /// Of the blocks that have the same numbers, only the first wants to store them.
    pub fn destination(
        &self,
        code: &mut KernelBuilder,
        id: ValueId,
        row: &Row,
        moment: &Moment,
    ) -> Destination {
        let (value, thread, t) = (self.value(id), &self.thread, moment.t());
        let Operation::Store(store, _) = value.op else { unreachable!("it is a store") };
        let point = thread.point(code, row, &t);
        let (tensor, is_due) = match &thread.tile.step.stores[store].target {
            Target::Buffer { access, only_at } => {
                let part = self.block_parts.address(code, thread, id, row, &t);
                (part.unwrap_or_else(|| code.address(access, &point)), code.pins_hold(only_at, &point))
            }
            Target::Checkpoint(checkpoint) => {
                let interval = thread.layout.choice.interval;
                let step =
                    if self.pace.chunk >= interval { moment.along(Dimension::Step) } else { t.clone() };
                let layer = thread.layer(code);
                (self.checkpoint(code, *checkpoint, row, [layer, t]), (step % interval).equals(0))
            }
        };
        let is_first =
            thread.is_first_block_beside(&[&value.axes[..], &thread.tile.partials.over[id]].concat());
        Destination { tensor, is_wanted: is_due.and(row.exists.clone()).and(is_first) }
    }

    /// A store straight from registers.
    pub fn store(&self, code: &mut KernelBuilder, id: ValueId) {
        let (value, thread, (position, elements)) = (self.value(id), &self.thread, self.stored(id));
        let Destination { tensor, is_wanted } = self.destination(code, id, &thread.row, &self.now);
        let run = thread.layout.run(value, elements);
        let store = |code: &mut KernelBuilder,
                     first: &Indices,
                     element: &dyn Fn(&mut KernelBuilder, Expr) -> Expr| {
            let locals = thread.locals(&value.axes, first);
            let (base, position) = match self.cursors.get(&id) {
                Some(cursor) => (&cursor.address, thread.offset(&value.axes, &position.strides, first)),
                None => (&tensor, thread.position(position, &value.axes, &locals, false)),
            };
            code.when(thread.is_inside(&value.axes, &locals), |code| {
                store_run(code, base, position, run, element)
            });
        };
        code.when(is_wanted.and(thread.is_first_thread_beside(&value.axes)), |code| {
            let Some((&last, outer)) = value.axes.split_last() else {
                return store(code, &Indices::default(), &|code, _| {
                    self.argument(code, id, 0, &Indices::default())
                });
            };
            thread.each_register(code, outer, &Indices::default(), &mut |code, registers| {
                let from = |code: &mut KernelBuilder, first: Expr| {
                    let element = |code: &mut KernelBuilder, within: Expr| {
                        self.argument(code, id, 0, &registers.with(last, &first + within))
                    };
                    store(code, &registers.with(last, first.clone()), &element);
                };
                match thread.layout.of(last).registers / run {
                    1 => from(code, 0.into()),
                    runs => {
                        code.looped("WF_UNROLLED", "run", exprs![runs], |code, index| from(code, index * run))
                    }
                }
            });
        });
        if let Some(Cursor { address, pitch }) = self.cursors.get(&id) {
            code.assign(address, address + pitch);
        }
    }
}

/// Stores some neighbours by one instruction.
pub(super) fn store_run(
    code: &mut KernelBuilder,
    tensor: &Expr,
    position: Expr,
    run: usize,
    element: &dyn Fn(&mut KernelBuilder, Expr) -> Expr,
) {
    if run == 1 {
        let only = element(code, 0.into());
        code.assign(&tensor.at(position), only);
    } else {
        let elements = code.lambda("e", |code, within| element(code, within));
        code.run(wf("store_run").of(exprs![run]).call(exprs![tensor + position, elements]));
    }
}
