//! What a nest with a matrix step reads and stores.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Access, Nest, NestId, Nests, NodeId, Source, Write};
use wavefold_ir::schedule::Member;
use wavefold_ir::{
    Affine, DType, Decay, Feedback, MatrixOperand, MatrixResult, MatrixStep, Op, Precision, ensure, replacing,
};

use super::values::fetched_read;
use crate::context::{Context, points};
use crate::matrix::rows::{Need, Rows, Side, Work, arguments};

/// The side of a square, and the steps of a chunk.
pub(super) const SQUARE: usize = 16;
/// The steps between two checkpoints.
pub(super) const SPAN: usize = 4 * SQUARE;

pub(super) struct Scan {
    pub member: Member,
    /// With its time counted forwards, even if it runs backwards.
    pub nest: Nest,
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
    /// The sides on which some work reduces a row.
    pub reduced: BTreeSet<Side>,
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
        let is_straight =
            member.sweep == Some(time) && member.free_axes().all(|axis| member.normal[axis] == 0);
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
            nest: if seed.is_some() { mirrored(nest) } else { nest.clone() },
            step,
            element: if is_bf16 { DType::Bf16 } else { DType::F16 },
            operands: arguments[1..].iter().copied().collect(),
            seed,
            initial: carry.initial.clone(),
            lasts: Vec::new(),
            states: None,
            stores: Vec::new(),
            reduced: BTreeSet::new(),
            operations: 0,
            has_narrow_decays: false,
        };
        for (operand, node) in arguments[1..].iter().copied().chain(seed.map(|it| (MatrixOperand::Value, it)))
        {
            let side = Side::of(&step, operand).expect("it is not the state");
            let rows = scan.rows(side);
            let work = rows.work(rows.whole(node)).ok_or("it cannot compute an operand as it loads")?;
            scan.count(side, &work);
        }
        if seed.is_some() {
            let states = scan.nest.cell[arguments[0].1].source().and_then(Source::as_access);
            scan.states = states.filter(|it| it.index.last() == Some(&Affine::axis(time))).cloned();
            ensure!(scan.states.is_some(), "it does not find the states of its forward pass");
        }
        for write in scan.nest.writes.clone().iter().filter(|it| is_used(nests, member.nest, it, carry.read))
        {
            scan.add_write(write, carry.next)?;
        }
        let decays = scan.operands.get(&MatrixOperand::Decay).filter(|_| step.is_logarithm);
        let decays = decays.and_then(|&node| fetched_read(context, &scan, scan.rows(Side::Keys), node));
        scan.has_narrow_decays = step.width(MatrixOperand::Decay) > 1 && decays == Some(scan.element);
        Ok(scan)
    }

    fn count(&mut self, side: Side, work: &Work) {
        self.reduced.extend(work.has_reductions.then_some(side));
        self.operations += if side == Side::Scalars { 0 } else { work.operations };
    }

    fn add_write(&mut self, write: &Write, next: NodeId) -> Result<(), String> {
        let (time, nest) = (self.time(), &self.nest);
        if write.value == next {
            let last =
                (time, if self.is_adjoint() { 0.into() } else { Affine::from(nest.axes[time].extent) - 1 });
            ensure!(write.only_at.contains(&last), "its state is needed at every step");
            let only_at = write.only_at.iter().filter(|&pin| *pin != last).cloned().collect();
            self.lasts.push(Write {
                value: next,
                target: write.target.substitute(&replacing(time, last.1)),
                only_at,
            });
        } else if let Some(Op::Matrix(_, MatrixResult::Before)) = nest.cell[write.value].op() {
            let is_whole = write.only_at.is_empty() && write.target.index.last() == Some(&Affine::axis(time));
            ensure!(is_whole && self.states.is_none(), "its states are needed in parts");
            self.states = Some(write.target.clone());
        } else {
            let (side, need, work) = Rows::of_stored(&nest.cell, &self.step, write.value)
                .ok_or("it cannot compute a result as it stores")?;
            self.count(side, &work);
            self.stores.push(Store { write: write.clone(), side, need });
        }
        Ok(())
    }

    pub fn rows(&self, side: Side) -> Rows<'_> {
        Rows { cell: &self.nest.cell, width: side.width(&self.step) }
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

    /// Whether the keys kernel can do without the tree of steps, as the prelude's `MatrixForm` says too.
    pub fn sums_decay_gradients(&self) -> bool {
        let MatrixStep { decay, is_logarithm, reads_first, feedback, .. } = self.step;
        decay == Decay::PerHead && is_logarithm && !reads_first && feedback != Feedback::LowRank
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
        let axes = &self.nest.axes;
        points(self.member.free_axes().map(|axis| &axes[axis].extent), &context.sizes)
            .saturating_mul(self.step.heads)
    }

    /// Sub-steps count as steps.
    pub fn steps(&self, context: &Context) -> usize {
        self.nest.axes[self.time()].extent.get(&context.sizes) * self.step.sub_steps
    }
}

/// The nest with its last axis reversed in all that it reads and writes.
fn mirrored(nest: &Nest) -> Nest {
    let (mut nest, time) = (nest.clone(), nest.axes.len() - 1);
    let last = Affine::from(nest.axes[time].extent) - 1;
    let mirror = replacing(time, last.clone() - Affine::axis(time));
    nest.map_sources(|source| source.substitute(&mirror));
    for write in &mut nest.writes {
        write.target = write.target.substitute(&mirror);
        write
            .only_at
            .iter_mut()
            .filter(|(axis, _)| *axis == time)
            .for_each(|(_, at)| *at = last.clone() - at.clone());
    }
    nest
}

/// Whether anything but the nest's own carry reads what it writes.
fn is_used(nests: &Nests, nest: NestId, write: &Write, carry: NodeId) -> bool {
    let buffer = write.target.buffer;
    !nests.is_temporary(buffer)
        || nests.readers()[buffer].iter().any(|it| (it.nest, it.node) != (nest, carry))
}
