//! Scan and If.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::DType;

use crate::call::{self, Call};
use crate::context::Context;
use crate::data::{Axis, Data, Frame};
use crate::item::{Item, tensors};
use crate::value::{Value, common_dtype};

/// The states, and then the elements or sequences.
pub(super) type Parts = (Vec<Value>, Vec<Value>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// Every step counts.
    Counted,
    /// The first state is a boolean scalar. Once it is false, steps keep the states and cannot fail the call.
    Early,
}

pub(super) fn scan(call: &Call) -> Outcome<Vec<Value>> {
    // Opset 8 puts the sequence lengths first, and a batch axis in front of everything.
    let is_batched = call.opset < 9;
    let (mut states, body) = (call.inputs_from(is_batched.into())?, call.graph("body")?);
    let count = usize::try_from(call.required_int("num_scan_inputs")?)
        .ok()
        .filter(|count| (1..=states.len()).contains(count));
    let sequences = states.split_off(states.len() - count.ok_or("its `num_scan_inputs` is out of range")?);
    let results = body
        .output
        .len()
        .checked_sub(states.len())
        .ok_or("its body returns fewer values than it has states")?;
    let setting = |name: &str, count: usize| match call.ints(name)?.filter(|given| !given.is_empty()) {
        Some(given) if given.len() != count => Err(format!("its `{name}` must have {count} elements")),
        given => Ok(given.map_or(vec![0; count], <[_]>::to_vec)),
    };
    let turned =
        |value: Value, direction: i64| if direction == 0 { Ok(value) } else { call.reversed(&value, 0) };
    let step = |states: Vec<Value>, elements: Vec<Value>| {
        let count = states.len();
        let inputs = states.into_iter().chain(elements).map(Item::from).collect();
        let mut next = tensors(&call.scope.enter(body, inputs)?)?;
        let results = next.split_off(count);
        Ok((next, results))
    };
    if is_batched {
        return batched(call, (states, sequences), &setting("directions", count.unwrap_or(0))?, &step);
    }

    let (axes, directions) =
        (setting("scan_input_axes", sequences.len())?, setting("scan_input_directions", sequences.len())?);
    let sequences = sequences.iter().enumerate().map(|(at, sequence)| {
        let axis = call::axis(axes[at], sequence.rank())?;
        turned(
            call.with_axis_moved(&call.listed(sequence, axis)?.unpacked(axis)?.into(), axis, 0)?,
            directions[at],
        )
    });
    let (ends, collected) =
        call.looped((states, sequences.collect::<Outcome<_>>()?), Ending::Counted, step)?;
    let (axes, directions) =
        (setting("scan_output_axes", results)?, setting("scan_output_directions", results)?);
    let collected = collected.into_iter().enumerate().map(|(at, sequence)| {
        let axis = call::axis(axes[at], sequence.rank())?;
        call.with_axis_moved(&turned(sequence, directions[at])?, 0, axis)
    });
    ends.into_iter().map(Ok).chain(collected).collect()
}

/// The scan of opset 8. Beyond a sequence's length, its state is kept and its results are zeros.
fn batched(
    call: &Call,
    (states, sequences): Parts,
    directions: &[i64],
    step: &dyn Fn(Vec<Value>, Vec<Value>) -> Outcome<Parts>,
) -> Outcome<Vec<Value>> {
    if states.iter().any(|state| state.rank() < 1) || sequences.iter().any(|sequence| sequence.rank() < 2) {
        return Err("its states need a batch axis, and its sequences a batch axis and a time axis".into());
    }
    let (count, batch, time) = (states.len(), sequences[0].size(0), sequences[0].size(1));
    let lengths = call.optional(0).map(|lengths| {
        call.expect_shape("`sequence_lens`", lengths, &[batch])?;
        call.checked_lengths(lengths, &time)
    });
    let lengths = lengths.transpose()?.flatten();
    let is_ragged = lengths.is_some();
    let rows = states.into_iter().chain(sequences).chain(lengths).collect();
    let one_row = |_, mut states: Vec<Value>| {
        let length = if is_ragged { states.pop() } else { None };
        let (mut sequences, positions) = (states.split_off(count), call.positions(&time, 0, 1)?);
        for (sequence, _) in sequences.iter_mut().zip(directions).filter(|(_, direction)| **direction != 0) {
            *sequence = match &length {
                None => call.reversed(sequence, 0)?,
                Some(length) => {
                    let indices = call.zipped(&call.positions_in(sequence, 0)?, length, |at, length| {
                        (length - 1.0 - at).max(0.0)
                    })?;
                    call.along(sequence, 0, &indices)?
                }
            };
        }
        sequences.extend(
            length
                .map(|length| call.elementwise(&[&positions, &length], DType::Bool, |x| x[0].less(x[1])))
                .transpose()?,
        );
        let (ends, results) = call.looped((states, sequences), Ending::Counted, |states, mut elements| {
            let Some(is_live) = is_ragged.then(|| elements.pop()).flatten() else {
                return step(states, elements);
            };
            let (next, results) = step(states.clone(), elements)?;
            let choose = |yes: &Value, no: &Value| {
                call.elementwise(&[&is_live, yes, no], common_dtype([yes, no])?, |x| x[0].select(x[1], x[2]))
            };
            let next = next.iter().zip(&states).map(|(next, state)| choose(next, state));
            let results = results.iter().map(|result| choose(result, &Value::scalar(result.dtype(), 0.0)));
            Ok((next.collect::<Outcome<_>>()?, results.collect::<Outcome<_>>()?))
        })?;
        Ok((Vec::new(), [ends, results].concat()))
    };
    Ok(call.looped((Vec::new(), rows), Ending::Counted, one_row)?.1)
}

pub(super) fn branch(call: &Call) -> Outcome<Vec<Item>> {
    let condition = call.reshaped(call.input(0)?, &[], None)?;
    let taken = |name| call.scope.enter(call.graph(name)?, Vec::new());
    if condition.uniform().is_some() {
        return taken(if condition.is_zero() { "else_branch" } else { "then_branch" });
    }
    // The branch that is not taken cannot fail the call.
    let guarded = |name, is_taken: &Value| {
        let (mask, mut outputs) = (raw::as_mask(call.whole(is_taken)?), Ok(Vec::new()));
        raw::step_if(mask, Vec::<Tensor>::new(), |nothing| {
            outputs = taken(name);
            (nothing, Vec::<Tensor>::new())
        });
        tensors(&outputs?)
    };
    let otherwise = call.mapped(&condition, |holds| holds.equals(0.0))?;
    let (yes, no) = (guarded("then_branch", &condition)?, guarded("else_branch", &otherwise)?);
    let chosen = yes.iter().zip(&no).map(|(yes, no)| {
        call.expect_shape(
            "its condition is not a constant, so its branches must agree; a result of one",
            no,
            &yes.shape(),
        )?;
        call.elementwise(&[&condition, yes, no], common_dtype([yes, no])?, |x| x[0].select(x[1], x[2]))
    });
    chosen.map(|value| value.map(Item::from)).collect()
}

impl Context<'_> {
    /// A scan along the first axis of the sequences. Its results get that axis first too.
    pub(super) fn looped(
        &self,
        (states, sequences): Parts,
        ending: Ending,
        step: impl FnOnce(Vec<Value>, Vec<Value>) -> Outcome<Parts>,
    ) -> Outcome<Parts> {
        let length = sequences[0].size(0);
        let (mut lists, mut elements) = (Vec::new(), Vec::new());
        for sequence in &sequences {
            self.agree(&sequence.size(0), &length).map_err(|_| "its sequences differ in length")?;
            let data = self.listed(sequence, 0)?.unpacked(0)?;
            let mut frame = data.frame.without(0, length.clone());
            lists.push(self.fitted(&data.into(), &frame.clone().with_outer_level(0)?)?);
            frame.axes.remove(0);
            elements.push((frame, sequence.dtype()));
        }
        // A carry keeps its type, so it must have room for a state that varies along every axis.
        let carries = states.iter().map(|state| {
            let shape = state.shape();
            let row = shape.last().is_some_and(|size| size.fixed().is_some());
            Ok((Frame::dense(&shape, shape.len() - usize::from(row))?, state.dtype()))
        });
        let carries: Vec<_> = carries.collect::<Outcome<_>>()?;
        let carried = |states: &[Value]| -> Outcome<Vec<Tensor>> {
            let fitted = states.iter().zip(&carries).map(|(state, (frame, dtype))| {
                if state.dtype() != *dtype {
                    return Err(format!("its body returns {} for a state of {dtype}", state.dtype()));
                }
                self.expect_shape("a state that its body returns", state, &frame.shape())?;
                self.fitted(state, frame)
            });
            fitted.collect()
        };

        let mut results = Vec::new();
        let traced = |carry, items| -> Outcome<_> {
            self.measuring.loops.update(|open| open + 1);
            let stepped = step(framed(carry, &carries), framed(items, &elements));
            self.measuring.loops.update(|open| open - 1);
            let (next, values) = stepped?;
            let mut tensors = Vec::new();
            for value in &values {
                let data = self.data(value)?;
                tensors.push(data.term.tensor());
                let mut frame = data.frame;
                frame.axes.insert(0, Axis::Repeat(length.clone()));
                results.push((frame.with_outer_level(0)?, data.dtype));
            }
            Ok((carried(&next)?, tensors))
        };
        let (last, collected) = raw::scan(&lists, carried(&states)?, |carry, items| {
            if ending == Ending::Counted {
                return traced(carry, items);
            }
            let mut outcome = Ok(());
            let stepped = raw::step_if(raw::as_mask(carry[0].reshape([])), carry, |carry| {
                traced(carry.clone(), items).unwrap_or_else(|problem| {
                    outcome = Err(problem);
                    (carry, Vec::new())
                })
            });
            outcome.map(|()| stepped)
        })?;
        Ok((framed(last, &carries), framed(collected, &results)))
    }
}

fn framed(tensors: Vec<Tensor>, frames: &[(Frame, DType)]) -> Vec<Value> {
    tensors
        .into_iter()
        .zip(frames)
        .map(|(tensor, (frame, dtype))| Data::new(tensor, frame.clone(), *dtype).into())
        .collect()
}
