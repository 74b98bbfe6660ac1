//! Writes values as arrays in a thread's registers. One that is used once becomes part of its user's expression.

use std::collections::HashMap;

use wavefold_ir::{Number, Op};

use super::cost::Pace;
use super::matmuls::Staging;
use super::parts::BlockParts;
use super::placement::Placement;
use super::shared::{Allocator, Dimension, SharedTile};
use super::thread::{Indices, Thread};
use super::work::Facts;
use crate::cell::faults;
use crate::cell::scalars::{applied, number};
use crate::cuda::{Expr, exprs, identifier, number_type, wf};
use crate::emit::KernelBuilder;
use crate::tile::{Axis, Operation, Origin, Value, ValueId};

/// An expression holds at most this many operations, so that it can be read.
const LONGEST_EXPRESSION: usize = 5;

/// A value that has been computed.
#[derive(Clone)]
pub(super) struct Held {
    pub array: Expr,
    /// Those of the array, in its order.
    pub axes: Vec<Axis>,
}

/// When some values are computed.
#[derive(Clone)]
pub(super) struct Moment {
    /// The side of the tiles that is read, and the chunk's first step.
    pub side: Expr,
    pub first: Expr,
    /// Within the chunk. None outside the loop.
    pub step: Option<Expr>,
}

/// An exchange through shared memory that has begun.
#[derive(Clone)]
pub(super) struct Pending {
    pub tile: SharedTile,
    pub has_arrived: bool,
}

/// Where the thread's first register goes in this step.
pub(super) struct Cursor {
    pub address: Expr,
    pub pitch: Expr,
}

/// What a kernel has so far. Its methods are in the files for each kind of value.
pub(super) struct Writer<'a> {
    pub thread: Thread<'a>,
    pub facts: &'a Facts,
    pub placement: &'a Placement,
    pub pace: Pace,
    pub allocator: Allocator,
    /// The tiles of inputs, and of the stores that have parts.
    pub tiles: HashMap<ValueId, SharedTile>,
    pub block_parts: &'a BlockParts,
    pub held: HashMap<ValueId, Held>,
    /// The values that are written where they are used, each with its number of operations.
    pub inlined: HashMap<ValueId, usize>,
    /// The exchanges whose values have been sent, and not yet taken.
    pub pending: HashMap<ValueId, Pending>,
    pub staging: Staging,
    /// For the stores that move by the same distance in each step.
    pub cursors: HashMap<ValueId, Cursor>,
    pub now: Moment,
}

impl Held {
    pub fn at(&self, registers: &Indices) -> Expr {
        self.axes.iter().fold(self.array.clone(), |array, &axis| array.at(registers.of(axis)))
    }
}

impl Moment {
    pub fn outside() -> Self {
        Self { side: 0.into(), first: 0.into(), step: None }
    }

    pub fn t(&self) -> Expr {
        &self.first + self.along(Dimension::Step)
    }

    /// Its index along a dimension of time.
    pub fn along(&self, dimension: Dimension) -> Expr {
        if dimension == Dimension::Side {
            self.side.clone()
        } else {
            self.step.clone().unwrap_or(Expr::Int(0))
        }
    }
}

impl<'a> Writer<'a> {
    pub fn value(&self, id: ValueId) -> &'a Value {
        &self.thread.tile.body.values[id]
    }

    pub fn name(&self, code: &KernelBuilder, id: ValueId) -> String {
        let tile = self.thread.tile;
        identifier(&match (tile.body.names.get(&id), &self.value(id).op) {
            (Some(name), _) => name.clone(),
            (_, Operation::Load(Origin::Source(source), _)) => {
                let access = source.accesses().last().expect("a source has one");
                format!("{} in", code.context.schedule.nests.buffers[access.buffer].name)
            }
            (_, Operation::Load(..)) => "checkpoint".into(),
            (_, Operation::Map(op)) => op.name(),
            (_, Operation::Reduce(how)) => format!("{how:?}"),
            (_, Operation::MatMul(_)) => "matmul".into(),
            (_, Operation::Move { .. }) => "moved".into(),
            (_, Operation::State(_)) => "state".into(),
            (_, Operation::Next(_)) => "next".into(),
            (_, Operation::Store(..)) => "parts".into(),
            (_, Operation::Constant(_) | Operation::Index(_) | Operation::Lookup(..)) => "entry".into(),
        })
    }

    /// Registers for a value, with these dimensions before its own.
    pub fn declare(&self, code: &mut KernelBuilder, id: ValueId, outer: &[usize]) -> Held {
        let (layout, value) = (self.thread.layout, self.value(id));
        let axes = Vec::from_iter(value.axes.iter().copied().filter(|&axis| layout.of(axis).registers > 1));
        let lengths = outer.iter().copied().chain(axes.iter().map(|&axis| layout.of(axis).registers));
        Held { array: code.array(number_type(value.dtype), &self.name(code, id), lengths.collect()), axes }
    }

    pub fn fill(
        &self,
        code: &mut KernelBuilder,
        to: &Held,
        element: impl Fn(&mut KernelBuilder, &Indices) -> Expr,
    ) {
        self.thread.each_register(code, &to.axes, &Indices::default(), &mut |code, registers| {
            let value = element(code, registers);
            code.assign(&to.at(registers), value);
        });
    }

    /// Computes each element into registers of its own.
    pub fn define(
        &self,
        code: &mut KernelBuilder,
        id: ValueId,
        element: impl Fn(&mut KernelBuilder, &Indices) -> Expr,
    ) -> Held {
        let value = self.value(id);
        if self.thread.layout.registers(&value.axes) == 1 && !matches!(value.op, Operation::State(_)) {
            let only = element(code, &Indices::default());
            return Held {
                array: code.typed(number_type(value.dtype), &self.name(code, id), only),
                axes: Vec::new(),
            };
        }
        let held = self.declare(code, id, &[]);
        self.fill(code, &held, element);
        held
    }

    /// One element of a value that has been written.
    pub fn element(&self, code: &mut KernelBuilder, id: ValueId, registers: &Indices) -> Expr {
        self.held.get(&id).map_or_else(|| self.formula(code, id, registers), |held| held.at(registers))
    }

    /// An argument's element. Where it meets a partial sum, only the first holder counts it.
    pub fn argument(&self, code: &mut KernelBuilder, user: ValueId, at: usize, registers: &Indices) -> Expr {
        let (over, value) = (&self.thread.tile.partials.over, self.value(user));
        let (arg, zero) = (value.args[at].value, number(Number::of(0.0, value.dtype)));
        let lacking = over[user].iter().filter(|axis| value.is_term(at) && !over[arg].contains(axis));
        let digit = |axis: Axis| self.thread.layout.of(axis).digit;
        let is_first = lacking.map(|&axis| {
            let has_own_part = over[arg].iter().any(|&other| digit(other) == digit(axis));
            let thread = if has_own_part { Expr::Int(0) } else { self.thread.digit(axis) };
            thread.equals(0).and(self.thread.block(axis).equals(0))
        });
        Expr::all(is_first).select(self.element(code, arg, registers), zero)
    }

    /// Of a value that needs no other thread.
    fn formula(&self, code: &mut KernelBuilder, id: ValueId, registers: &Indices) -> Expr {
        let (value, thread) = (self.value(id), &self.thread);
        let locals = || thread.locals(&value.axes, registers);
        match &value.op {
            _ if self.placement.is_tiled[id] => self.read_tile(id, &self.now, registers),
            Operation::Constant(constant) => number(*constant),
            Operation::Index(position) => {
                wf("i64").call(exprs![thread.position(position, &value.axes, &locals(), false)])
            }
            Operation::Load(..) => self.read_memory(code, id, &thread.row, &locals()),
            Operation::Map(op) => {
                let args = (0..value.args.len()).map(|at| self.argument(code, id, at, registers)).collect();
                applied(code, op, value.dtype, args)
            }
            Operation::State(_) => self.argument(code, id, 0, registers),
            Operation::Next(_) => self.argument(code, id, 1, registers),
            other => unreachable!("{other:?} is never part of an expression"),
        }
    }

    /// Writes some values in order, but for those that are held already. States keep their values.
    pub fn write(&mut self, code: &mut KernelBuilder, order: &[ValueId]) {
        for &id in order {
            if self.held.contains_key(&id) {
                continue;
            }
            let value = self.value(id);
            value.arguments().for_each(|arg| self.receive(code, arg));
            if let Some(operations) = self.inlined_size(id) {
                self.inlined.insert(id, operations);
                continue;
            }
            let held = match &value.op {
                Operation::Store(..) if self.thread.layout.has_parts(self.thread.tile, id) => None,
                Operation::Store(..) => {
                    self.store(code, id);
                    None
                }
                Operation::Reduce(_) | Operation::Move { .. } => self.exchange(code, id),
                Operation::MatMul(_) => {
                    self.begin_matmul(code, id);
                    None
                }
                Operation::Lookup(..) => Some(self.look_up(code, id)),
                _ => Some(self.define(code, id, |code, registers| self.formula(code, id, registers))),
            };
            self.held.extend(held.map(|held| (id, held)));
            if let Operation::Map(Op::Check(fault)) = value.op {
                self.thread.each_register(code, &value.axes, &Indices::default(), &mut |code, registers| {
                    let is_inside =
                        self.thread.is_inside(&value.axes, &self.thread.locals(&value.axes, registers));
                    let fails = self.element(code, id, registers).equals(0);
                    code.when(is_inside.and(fails), |code| faults::raise(code, fault));
                });
            }
        }
    }

    /// The operations in a value's expression, if that is written where it is used.
    fn inlined_size(&self, id: ValueId) -> Option<usize> {
        let (tile, value) = (self.thread.tile, self.value(id));
        let is_for = |user: ValueId| match &self.value(user).op {
            Operation::State(_) => matches!(value.op, Operation::Load(..)),
            Operation::Map(_) | Operation::Reduce(_) | Operation::Store(..) => {
                // The parts of a store are written last, when the next step's inputs have replaced this one's.
                let is_late = matches!(self.value(user).op, Operation::Store(..))
                    && self.thread.layout.has_parts(tile, user);
                matches!(value.op, Operation::Map(_))
                    && !is_late
                    && !tile.body.names.contains_key(&id)
                    && tile.order.varies[user] == tile.order.varies[id]
                    && self.value(user).loop_axes().len() == value.axes.len()
            }
            _ => false,
        };
        match &value.op {
            Operation::Constant(_) | Operation::Index(_) => Some(0),
            // No state changes before the step ends, so only one that takes another's value needs a copy.
            Operation::Next(_) => {
                let next = value.args[1].value;
                let is_safe =
                    !matches!(self.value(next).op, Operation::State(_)) && !self.placement.is_tiled[next];
                is_safe.then_some(0)
            }
            _ if value.has_effect() || self.placement.is_tiled[id] => None,
            _ => {
                let operations =
                    1 + value.arguments().filter_map(|arg| self.inlined.get(&arg)).sum::<usize>();
                let is_single = matches!(self.facts.users[id][..], [user] if is_for(user));
                (is_single && operations < LONGEST_EXPRESSION).then_some(operations)
            }
        }
    }
}
