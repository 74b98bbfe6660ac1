//! Computes the operands of the matrix step, and from its readings the values that the cell wanted.

use std::collections::HashMap;

use wavefold_ir::program::ValueId;
use wavefold_ir::{Binary, DType, Decay, Feedback, Layout, MatrixOperand, MatrixStep, Op, Shape, Type};

use super::algebra::Term;
use super::editor::Editor;
use super::products::{Along, Product};
use super::rows::OCTET;
use super::sub_steps::{SubStep, SubSteps, Write};
use super::update::{Roles, Update};
use crate::tile::{Axis, Operation};

/// A cell in terms of its matrix step.
pub(super) struct Separated {
    pub step: MatrixStep,
    /// All but the state, in their order.
    pub operands: Vec<ValueId>,
    /// A value without a definition.
    pub reading: ValueId,
    /// What takes the place of each value that was read off the state.
    pub replacements: HashMap<ValueId, ValueId>,
    /// The scalars without which a step's results are not used.
    pub guards: Vec<ValueId>,
    /// None if the user's state lies as the step wants it.
    pub reordering: Option<Reordering>,
}

/// Between the user's state and the step's, whose sides may be padded with zeros.
pub(super) struct Reordering {
    /// Of heads by keys by values, in the user's state.
    pub there: Layout,
    /// Their numbers before any padding.
    pub shape: Shape,
    /// Of the user's state, in the step's.
    pub back: Layout,
}

impl Separated {
    pub fn new(editor: &mut Editor, update: &Update, roles: &Roles, steps: &SubSteps) -> Self {
        let mut step = form(steps);
        let mut operands = Vec::new();
        for operand in step.operands().into_iter().skip(1) {
            let mut value = joined(editor, steps, &step, operand);
            if let Some(logarithm) =
                (operand == MatrixOperand::Decay).then(|| editor.logarithm(value)).flatten()
            {
                (value, step.is_logarithm) = (logarithm, true);
            }
            operands.push(editor.unshaped(value));
        }
        let like = operands[step.position(MatrixOperand::Value).expect("every step has one") - 1];
        let reading = editor.define(Type::tensor(editor.shape(like).clone(), DType::F32));

        let mut replacements = HashMap::new();
        for store in update.body.values.values() {
            let Operation::Store(at, _) = store.op else { continue };
            let sum = sum_of(editor, steps, &step, reading, &steps.wanted[at]);
            let (wanted, order) = (update.wanted[at], [&roles.heads[..], &roles.values].concat());
            let shape = editor.shape(wanted).clone();
            replacements.insert(wanted, editor.arranged(sum, in_order(&store.axes, &order, &[]), &shape));
        }
        let is_padded = (step.keys, step.values) != (steps.sides.keys, steps.sides.values);
        let lies_as = |sides: [&[Axis]; 3]| !is_padded && update.axes == sides.concat();
        step.is_transposed = lies_as([&roles.heads, &roles.values, &roles.keys]);
        let is_usable = step.is_transposed || lies_as([&roles.heads, &roles.keys, &roles.values]);
        let reordering = (!is_usable).then(|| Reordering::new(update, roles, steps, &step));
        let guards = steps.guards.iter().filter_map(|guard| editor.single_number(guard.mask)).collect();
        Self { step, operands, reading, replacements, guards, reordering }
    }
}

impl Reordering {
    fn new(update: &Update, roles: &Roles, SubSteps { sides, .. }: &SubSteps, step: &MatrixStep) -> Self {
        let order = [&roles.heads[..], &roles.keys, &roles.values].concat();
        let (outside_keys, outside_values) = (roles.heads.len(), roles.heads.len() + roles.keys.len());
        let gaps = [(outside_values, step.values), (outside_keys, step.keys * step.values)];
        Self {
            there: in_order(&order, &update.axes, &[]),
            shape: Shape(vec![sides.heads, sides.keys, sides.values]),
            back: in_order(&update.axes, &order, &gaps),
        }
    }
}

/// The layout that takes the axes `wanted` of a tensor that has those `given`. Each gap says how many elements lie
/// within the first few of those, if that is more than the others span.
fn in_order(wanted: &[Axis], given: &[Axis], gaps: &[(usize, usize)]) -> Layout {
    let (mut strides, mut stride) = (HashMap::new(), 1);
    for (at, axis) in given.iter().enumerate().rev() {
        stride = gaps.iter().find(|(outside, _)| *outside == at + 1).map_or(stride, |&(_, padded)| padded);
        strides.insert(axis, stride);
        stride *= axis.length;
    }
    Layout { start: 0, dimensions: wanted.iter().map(|axis| (axis.length, strides[axis])).collect() }
}

/// The least general one that all sub-steps have.
fn form(SubSteps { sides, steps, reads_first, has_resets, .. }: &SubSteps) -> MatrixStep {
    let decay = |step: &SubStep| match step.decay.along() {
        _ if step.decay == Product::number(1.0) => Decay::None,
        Some(Along::Keys) => Decay::PerKey,
        _ => Decay::PerHead,
    };
    let is_delta = |step: &SubStep| step.delta.is_some() || step.write.is_none() && step.feedback.is_none();
    let feedback = match steps.iter().any(|step| step.feedback.is_some()) {
        false => Feedback::None,
        true if steps.iter().all(is_delta) => Feedback::Delta,
        true => Feedback::LowRank,
    };
    let is_weighted = |step: &SubStep| step.write.as_ref().is_some_and(|it| it.other.has(Along::Nothing));
    MatrixStep {
        heads: sides.heads,
        keys: sides.keys.next_multiple_of(OCTET),
        values: sides.values.next_multiple_of(OCTET),
        sub_steps: steps.len(),
        decay: steps.iter().map(decay).max().unwrap_or(Decay::None),
        is_logarithm: false,
        feedback,
        has_strength: feedback == Feedback::Delta
            || feedback == Feedback::None && steps.iter().any(is_weighted),
        reads_first: *reads_first,
        has_resets: *has_resets,
        is_transposed: false,
    }
}

/// One sub-step's part of an operand, if it has one.
fn part(sub_step: &SubStep, step: &MatrixStep, operand: MatrixOperand) -> Option<Product> {
    let (write, strength) = match (step.feedback, sub_step.write.clone()) {
        (Feedback::Delta, _) => sub_step.delta.clone().unzip(),
        (Feedback::None, Some(Write { key, other })) if step.has_strength => {
            let (value, strength) = other.split(Along::Values);
            (Some(Write { key, other: value }), Some(strength))
        }
        (_, write) => (write, None),
    };
    match operand {
        MatrixOperand::State => None,
        MatrixOperand::Query => sub_step.query.clone(),
        MatrixOperand::Key => write.map(|it| it.key),
        MatrixOperand::Value => write.map(|it| it.other),
        MatrixOperand::Decay => Some(sub_step.decay.clone()),
        MatrixOperand::Strength => strength,
        MatrixOperand::Probe => sub_step.feedback.clone().map(|it| it.other),
        MatrixOperand::FeedbackKey => sub_step.feedback.clone().map(|it| it.key),
    }
}

/// An operand for all sub-steps. Where its conditions are not met it is zeros, so that padding may hold anything.
fn joined(editor: &mut Editor, steps: &SubSteps, step: &MatrixStep, operand: MatrixOperand) -> ValueId {
    let (sides, width) = (steps.sides, step.width(operand));
    let along = match operand {
        _ if width == 1 => Along::Nothing,
        MatrixOperand::Value => Along::Values,
        _ => Along::Keys,
    };
    let parts = steps.steps.iter().map(|sub_step| {
        let conditions = match operand {
            MatrixOperand::Query => &steps.guards[..],
            MatrixOperand::Decay => &[],
            _ => &sub_step.conditions,
        };
        let part = part(sub_step, step, operand).map(|part| sides.where_met(editor, conditions, &part, 0.0));
        let is_written = !matches!(operand, MatrixOperand::Query | MatrixOperand::Decay);
        let part = part.map(|part| match sub_step.late_reset.as_ref().filter(|_| is_written) {
            Some(reset) => sides.cleared_where_met(editor, reset, &part),
            None => part,
        });
        let value = sides.compute(editor, &part.unwrap_or(Product::number(0.0)), along);
        match width - editor.shape(value).width() {
            0 => value,
            missing => {
                // The rows and columns that this adds to the state stay zeros, whatever their decay is.
                let filler = f64::from(operand == MatrixOperand::Decay);
                let padding = editor.constant(filler, &[sides.heads, missing]);
                editor.apply(Op::Concat, &[value, padding])
            }
        }
    });
    let parts = Vec::from_iter(parts);
    if let [only] = parts[..] {
        return only;
    }
    let flat = Shape(vec![sides.heads * width]);
    let parts =
        Vec::from_iter(parts.into_iter().map(|part| editor.arranged(part, Layout::dense(&flat), &flat)));
    editor.apply(Op::Concat, &parts)
}

/// A row of values for each head.
fn sum_of(
    editor: &mut Editor,
    steps: &SubSteps,
    step: &MatrixStep,
    reading: ValueId,
    terms: &[Term],
) -> ValueId {
    let (sides, mut sum) = (steps.sides, None);
    for term in terms {
        let mut product = term.product.clone();
        if let Some(sub_step) = term.reading {
            let dimensions = vec![(sides.heads, step.values), (sides.values, 1)];
            let layout = Layout { start: sub_step * step.heads * step.values, dimensions };
            let read = editor.arranged(reading, layout, &sides.shape(Along::Values));
            product = product.times(&Product::of(Along::Values, read));
        }
        let value = sides.compute(editor, &product, Along::Values);
        sum = Some(sum.map_or(value, |sum| editor.binary(Binary::Add, sum, value)));
    }
    sum.unwrap_or_else(|| sides.compute(editor, &Product::number(0.0), Along::Values))
}
