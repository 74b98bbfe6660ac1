//! What a nest with a matrix step reads and stores.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Access, Nest, NestId, Nests, NodeId, Source, Write};
use wavefold_ir::schedule::Member;
use wavefold_ir::{Affine, DType, Feedback, MatrixOperand, MatrixResult, MatrixStep, Op, Precision, ensure, replacing};

use super::values::fetched_read;
use crate::context::{Context, points};
use crate::matrix::rows::{Need, Rows, Side, Work, arguments};

/// The side of a square, and the steps of a chunk.
pub(super) const SQUARE: usize = 16;
/// The steps between two checkpoints.
pub(super) const SPAN: usize = 4 * SQUARE;

pub(super) struct Scan {
    pub member: Member,
    pub step: MatrixStep,
    /// F16 or Bf16.
    pub element: DType,
    /// All but the state.
    pub operands: BTreeMap<MatrixOperand, NodeId>,
    /// The gradient of the readings, if it runs backwards.
    pub seed: Option<NodeId>,
    /// Of the state, or backwards of its gradient.
    pub initial: Source,
    pub lasts: Vec<Write>,
    /// The buffer of all states, which a forward pass would fill and its adjoint read. Checkpoints take its place.
    pub states: Option<Access>,
    pub stores: Vec<Store>,
    /// The sides on which some work sums a row.
    pub sums: BTreeSet<Side>,
    /// Those of all work on rows, for a row of each operand and store.
    pub operations: usize,
    /// Whether a decay for each key lies in shared memory in 16 bits, as it was given.
    pub has_narrow_decays: bool,
}

/// A write of what is made of the step's results.
pub(super) struct Store {
    pub write: Write,
    pub side: Side,
    pub need: Need,
}

impl Scan {
    /// Fails in words that follow "because".
    pub fn new(context: &Context, member: &Member) -> Result<Self, String> {
        let (nests, nest) = (&context.schedule.nests, &context.schedule.nests.nests[member.nest]);
        let time = nest.axes.len().saturating_sub(1);
        let is_straight = member.sweep == Some(time) && member.free_axes().all(|axis| member.normal[axis] == 0);
        let carries = Vec::from_iter(nest.carries.iter().filter(|it| it.axis == time && it.distance == 1));
        let (Some(&step), Some(mut arguments), [carry], true) =
            (nest.matrix_step(), arguments(&nest.cell), &carries[..], is_straight)
        else {
            return Err("it is no plain scan of a matrix state".into());
        };
        let seed = arguments.split_off(step.operands().len()).pop().map(|(_, seed)| seed);
        let is_bf16 = context.request.precision == Precision::Bf16;
        let mut scan = Self {
            member: member.clone(),
            step,
            element: if is_bf16 { DType::Bf16 } else { DType::F16 },
            operands: arguments[1..].iter().copied().collect(),
            seed,
            initial: carry.initial.clone(),
            lasts: Vec::new(),
            states: None,
            stores: Vec::new(),
            sums: BTreeSet::new(),
            operations: 0,
            has_narrow_decays: false,
        };
        for (operand, node) in arguments[1..].iter().copied().chain(seed.map(|it| (MatrixOperand::Value, it))) {
            let side = Side::of(&step, operand).expect("it is not the state");
            let rows = scan.rows(nest, side);
            scan.count(side, &rows.work(rows.whole(node)).ok_or("it cannot compute an operand as it loads")?);
        }
        if seed.is_some() {
            let states = nest.cell[arguments[0].1].source().and_then(Source::as_access);
            let backwards = Affine::from(nest.axes[time].extent) - 1 - Affine::axis(time);
            scan.states = states.filter(|it| it.index.last() == Some(&backwards)).cloned();
            ensure!(scan.states.is_some(), "it does not find the states of its forward pass");
        }
        for write in nest.writes.iter().filter(|write| is_used(nests, member.nest, write, carry.read)) {
            scan.add_write(nest, write, carry.next)?;
        }
        let decays = scan.operands.get(&MatrixOperand::Decay).filter(|_| step.is_logarithm);
        let decays = decays.and_then(|&node| fetched_read(context, &scan, scan.rows(nest, Side::Keys), node));
        scan.has_narrow_decays = step.width(MatrixOperand::Decay) > 1 && decays == Some(scan.element);
        Ok(scan)
    }

    fn count(&mut self, side: Side, work: &Work) {
        self.sums.extend(work.has_sums.then_some(side));
        self.operations += if side == Side::Scalars { 0 } else { work.operations };
    }

    fn add_write(&mut self, nest: &Nest, write: &Write, next: NodeId) -> Result<(), String> {
        let time = self.time();
        if write.value == next {
            let last = (time, Affine::from(nest.axes[time].extent) - 1);
            ensure!(write.only_at.contains(&last), "its state is needed at every step");
            let only_at = write.only_at.iter().filter(|&pin| *pin != last).cloned().collect();
            self.lasts.push(Write { value: next, target: write.target.substitute(&replacing(time, last.1)), only_at });
        } else if let Some(Op::Matrix(_, MatrixResult::Before)) = nest.cell[write.value].op() {
            let is_whole = write.only_at.is_empty() && write.target.index.last() == Some(&Affine::axis(time));
            ensure!(is_whole && self.states.is_none(), "its states are needed in parts");
            self.states = Some(write.target.clone());
        } else {
            let (side, need, work) =
                Rows::of_stored(&nest.cell, &self.step, write.value).ok_or("it cannot compute a result as it stores")?;
            self.count(side, &work);
            self.stores.push(Store { write: write.clone(), side, need });
        }
        Ok(())
    }

    pub fn nest<'c>(&self, context: &'c Context) -> &'c Nest {
        &context.schedule.nests.nests[self.member.nest]
    }

    pub fn rows<'n>(&self, nest: &'n Nest, side: Side) -> Rows<'n> {
        Rows { cell: &nest.cell, width: side.width(&self.step) }
    }

    pub fn time(&self) -> usize {
        self.member.normal.len() - 1
    }

    pub fn is_adjoint(&self) -> bool {
        self.seed.is_some()
    }

    pub fn wants_key_rows(&self) -> bool {
        self.stores.iter().any(|store| store.side != Side::Values)
    }

    /// Whether the columns kernel stores a second row of values in each step: what was fed back, or its gradient.
    pub fn has_second_result(&self) -> bool {
        match self.step.feedback {
            Feedback::None => false,
            Feedback::Delta if self.is_adjoint() => false,
            _ if self.is_adjoint() => self.wants_key_rows(),
            _ => self.states.is_some(),
        }
    }

    pub fn readers(&self) -> usize {
        1 + usize::from(self.step.feedback != Feedback::None)
    }

    pub fn writers(&self) -> usize {
        1 + usize::from(self.step.feedback == Feedback::LowRank)
    }

    /// With the padding that gives the keys kernel an even number of warps.
    pub fn padded_keys(&self) -> usize {
        self.step.keys.next_multiple_of(2 * SQUARE)
    }

    pub fn padded_values(&self) -> usize {
        self.step.values.next_multiple_of(SQUARE)
    }

    /// Of all rows, at the context's sizes.
    pub fn all_heads(&self, context: &Context) -> usize {
        let axes = &self.nest(context).axes;
        points(self.member.free_axes().map(|axis| &axes[axis].extent), &context.sizes).saturating_mul(self.step.heads)
    }

    /// Sub-steps count as steps.
    pub fn steps(&self, context: &Context) -> usize {
        self.nest(context).axes[self.time()].extent.get(&context.sizes) * self.step.sub_steps
    }
}

/// Whether anything but the nest's own carry reads what it writes.
fn is_used(nests: &Nests, nest: NestId, write: &Write, carry: NodeId) -> bool {
    let buffer = write.target.buffer;
    !nests.is_temporary(buffer) || nests.readers()[buffer].iter().any(|it| (it.nest, it.node) != (nest, carry))
}
