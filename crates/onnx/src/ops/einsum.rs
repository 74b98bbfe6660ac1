//! Einsum, as matrix products of its operands in a cheap order. Unlike the language's, it takes run-time sizes.

use std::collections::BTreeSet;

use wavefold_dsl::raw::{self, Label, Outcome};
use wavefold_ir::Binary;

use crate::call::Call;
use crate::context::Context;
use crate::limits::MOST_RANK;
use crate::size::show;
use crate::value::{Value, common_dtype};

pub(super) fn einsum(call: &Call) -> Outcome<Value> {
    let (operands, equation) = (call.inputs_from(0)?, call.text_or("equation", "")?.replace(' ', ""));
    common_dtype(&operands)?;
    let (inputs, output) = equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    if inputs.split(',').count() != operands.len() {
        return Err(format!("its equation does not have one term for each of its {} inputs", operands.len()));
    }
    let terms = inputs.split(',').zip(&operands).map(|(term, operand)| {
        raw::parse_term(term, |named| operand.rank().saturating_sub(named))
            .filter(|labels| labels.len() == operand.rank())
            .ok_or_else(|| format!("the term `{term}` does not name each axis of {}", show(&operand.shape())))
    });
    let terms: Vec<_> = terms.collect::<Outcome<_>>()?;
    let mut rest = BTreeSet::from_iter(terms.concat());
    if rest.len() > MOST_RANK {
        return Err(format!("its equation is beyond the limit of {MOST_RANK} different axes"));
    }
    let mut labels = raw::result_labels(output, &terms)
        .ok_or("its result needs different letters that its inputs have")?;
    rest.retain(|label| !labels.contains(label));
    let summed = labels.len()..labels.len() + rest.len();
    labels.extend(rest);

    // From here on, every operand has one axis for each label.
    let aligned = operands.iter().zip(&terms).map(|(operand, term)| call.aligned(operand, term, &labels));
    let mut aligned: Vec<_> = aligned.collect::<Outcome<_>>()?;
    call.broadcast(&Vec::from_iter(aligned.iter().map(Value::shape)))?;
    let mut result = aligned.remove(0);
    while let Some(next) = (0..aligned.len()).min_by_key(|&at| work(&result, &aligned[at])) {
        let operand = aligned.remove(next);
        let is_done = |&axis: &usize| aligned.iter().all(|later| later.size(axis).is(1));
        result = call.contracted(&result, &operand, &Vec::from_iter(summed.clone().filter(is_done)))?;
    }
    let result = call.reduced(&result, &Vec::from_iter(summed.clone()), Binary::Add)?;
    summed.into_iter().try_rfold(result, |result, axis| call.squeezed(&result, axis))
}

/// How many multiplications two aligned operands take.
fn work(a: &Value, b: &Value) -> usize {
    const TYPICAL_SIZE: usize = 64;
    let length = |value: &Value, axis| value.size(axis).length().unwrap_or(TYPICAL_SIZE);
    (0..a.rank()).map(|axis| length(a, axis).max(length(b, axis))).fold(1, usize::saturating_mul)
}

impl Context<'_> {
    /// An operand with the axes `wanted`. It has a length of 1 along those that it lacks, and its diagonal along those
    /// that it names twice.
    fn aligned(&self, operand: &Value, own: &[Label], wanted: &[Label]) -> Outcome<Value> {
        let (mut value, mut own) = (operand.clone(), own.to_vec());
        for axis in (0..own.len()).rev() {
            if let Some(first) = own[..axis].iter().position(|&label| label == own[axis]) {
                self.agree(&value.size(first), &value.size(axis))?;
                value =
                    self.squeezed(&self.along(&value, axis, &self.positions_in(&value, first)?)?, axis)?;
                own.remove(axis);
            }
        }
        for &label in wanted {
            if !own.contains(&label) {
                value = value.unsqueezed(own.len());
                own.push(label);
            }
        }
        let order = wanted.iter().filter_map(|label| own.iter().position(|other| other == label));
        self.transposed(&value, &Vec::from_iter(order))
    }

    /// The product of two values of one rank, summed along some axes, which stay with a length of 1.
    fn contracted(&self, a: &Value, b: &Value, axes: &[usize]) -> Outcome<Value> {
        // A constant belongs on the right, as the matrix.
        let (a, b) = if a.as_known().is_some() && b.as_known().is_none() { (b, a) } else { (a, b) };
        let (inner, own): (Vec<_>, Vec<_>) =
            axes.iter().partition(|&&axis| !a.size(axis).is(1) && !b.size(axis).is(1));
        let (a, b) = (self.reduced(a, &own, Binary::Add)?, self.reduced(b, &own, Binary::Add)?);
        if inner.is_empty() {
            return self.zipped(&a, &b, |a, b| a * b);
        }
        let others = (0..a.rank()).filter(|axis| !inner.contains(axis));
        let (columns, outer): (Vec<_>, Vec<_>) =
            others.partition(|&axis| a.size(axis).is(1) && b.size(axis).fixed().is_some());
        let as_matrices = |value: &Value, rows: &[usize], columns: &[usize]| {
            let value = self.transposed(value, &[&outer, rows, columns].concat())?;
            let border = outer.len() + rows.len();
            self.flattened(&self.flattened(&value, border..value.rank())?, outer.len()..border)
        };
        let product =
            self.product(&as_matrices(&a, &columns, &inner)?, &as_matrices(&b, &inner, &columns)?)?;

        let mut shape = product.shape()[..outer.len()].to_vec();
        shape.extend(inner.iter().map(|_| 1.into()).chain(columns.iter().map(|&axis| b.size(axis))));
        let order = [outer, inner, columns].concat();
        let back = (0..order.len()).filter_map(|axis| order.iter().position(|&other| other == axis));
        self.transposed(&self.reshaped(&product, &shape, None)?, &Vec::from_iter(back))
    }
}
