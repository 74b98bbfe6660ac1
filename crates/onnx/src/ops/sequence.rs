//! The operators on sequences of tensors.

use std::rc::Rc;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::Extent;

use super::constants::scalar;
use crate::call::{self, Call};
use crate::context::Context;
use crate::item::{Earlier, Item, ONLY_THE_END, Sequence, tensors};
use crate::limits::MOST_OPERANDS;
use crate::size::Size;
use crate::value::Value;

fn of_runs(earlier: Option<Earlier>, runs: Vec<Rc<Value>>) -> Outcome<Vec<Item>> {
    if runs.len() > MOST_OPERANDS {
        return Err(format!("a sequence is beyond the limit of {MOST_OPERANDS} tensors outside a loop"));
    }
    Ok(vec![Item::Sequence(Sequence { earlier, runs })])
}

fn single(tensor: Value) -> Rc<Value> {
    Rc::new(tensor.unsqueezed(0))
}

/// Also SequenceEmpty.
pub(super) fn construct(call: &Call) -> Outcome<Vec<Item>> {
    let given = Vec::from_iter(call.items.iter().flatten().cloned());
    of_runs(None, tensors(&given)?.into_iter().map(single).collect())
}

pub(super) fn length(call: &Call) -> Outcome<Vec<Item>> {
    Ok(vec![scalar(call.item(0)?.sequence()?.length()?).into()])
}

/// The sequence with a run for each tensor, and the place in it that an input names. By default that is the last.
fn opened(call: &Call, index: usize, extra_places: usize) -> Outcome<(Vec<Rc<Value>>, usize)> {
    let sequence = call.item(0)?.sequence()?;
    let count = sequence.length()?.length().filter(|&count| count <= MOST_OPERANDS);
    let count =
        count.ok_or_else(|| format!("its sequence needs a fixed length of at most {MOST_OPERANDS}"))?;
    let given = call.constant(index, "position")?.unwrap_or(-1);
    let place = usize::try_from(if given < 0 { given + count as i64 } else { given }).ok();
    let place = place.filter(|&place| place < count + extra_places);
    let place = place.ok_or_else(|| format!("position {given} is out of range for {count} tensors"))?;
    let mut runs = Vec::new();
    for run in sequence.whole()? {
        for at in 0..run.length(0)? {
            runs.push(Rc::new(call.at(run, 0, at)?));
        }
    }
    Ok((runs, place))
}

pub(super) fn insert(call: &Call) -> Outcome<Vec<Item>> {
    let Sequence { earlier, runs } = call.item(0)?.sequence()?;
    let (mut runs, place) =
        if call.item(2).is_ok() { opened(call, 2, 1)? } else { (runs.clone(), runs.len()) };
    runs.insert(place, single(call.input(1)?.clone()));
    of_runs(earlier.clone(), runs)
}

pub(super) fn erase(call: &Call) -> Outcome<Vec<Item>> {
    let (mut runs, place) = opened(call, 1, 0)?;
    runs.remove(place);
    of_runs(None, runs)
}

pub(super) fn at(call: &Call) -> Outcome<Vec<Item>> {
    let (sequence, position) = (call.item(0)?.sequence()?, call.reshaped(call.input(1)?, &[], None)?);
    if let (Some(_), Some(back @ ..0)) = (&sequence.earlier, position.size_at(0).and_then(|it| it.fixed())) {
        return Ok(vec![call.before_end(sequence, back.unsigned_abs() as usize)?.into()]);
    }
    let runs = sequence.whole()?;
    // Only here may the tensors differ in shape.
    if position.uniform().is_some() && runs.len() > 1 && runs.iter().all(|run| run.size(0).fixed().is_some())
    {
        let (runs, place) = opened(call, 1, 0)?;
        return Ok(vec![call.squeezed(&runs[place], 0)?.into()]);
    }
    Ok(vec![call.indexed(&call.stacked(runs)?, 0, &position)?.into()])
}

pub(super) fn split(call: &Call) -> Outcome<Vec<Item>> {
    let x = call.input(0)?;
    let axis = call.axis_or(0, x.rank())?;
    let (sizes, keeps_axis) = (call.sizes(1, "split")?, call.int_or("keepdims", 1)? != 0);
    // PyTorch's `unbind` gives a `split` of 1, and relies on ONNX Runtime to drop the axis even so.
    let is_unbinding =
        call.optional(1).is_some_and(|split| split.rank() == 0) && sizes == Some(vec![1.into()]);
    let Some(sizes) = sizes.filter(|_| !is_unbinding) else {
        let run = call.with_axis_moved(x, axis, 0)?;
        let run = if keeps_axis { run.unsqueezed(axis + 1) } else { run };
        return of_runs(None, vec![Rc::new(run)]);
    };
    let mut runs = Vec::new();
    if call.input(1)?.rank() == 0 {
        let each =
            sizes[0].length().filter(|&each| each > 0).ok_or("its `split` must be fixed and positive")?;
        // Along a run-time size, a call must leave no shorter piece.
        let rest = x.size(axis).length().map_or(0, |length| length % each);
        let rest = Size::from(Extent::Fixed(rest));
        let even = &x.size(axis) - &rest;
        if !even.is(0) {
            let pieces = call.divided(&call.range(x, axis, &0.into(), &even, 1)?, axis, each)?;
            runs.push(Rc::new(call.with_axis_moved(&pieces, axis, 0)?));
        }
        if !rest.is(0) {
            runs.push(single(call.range(x, axis, &even, &rest, 1)?));
        }
    } else {
        runs.extend(call.parts(x, axis, &sizes)?.into_iter().map(single));
    }
    of_runs(None, runs)
}

pub(super) fn concat(call: &Call) -> Outcome<Vec<Item>> {
    let runs = call.item(0)?.sequence()?.whole()?;
    let (is_new, rank) = (call.flag("new_axis")?, runs.first().ok_or(EMPTY)?.rank());
    let axis = call::axis(call.required_int("axis")?, rank - usize::from(!is_new))?;
    let parts = runs.iter().map(|run| {
        if run.rank() != rank {
            return Err("the tensors of its sequence differ in rank".into());
        }
        let moved = call.with_axis_moved(run, 0, axis)?;
        if is_new { Ok(moved) } else { call.flattened(&moved, axis..axis + 2) }
    });
    Ok(vec![call.concatenated(&parts.collect::<Outcome<Vec<_>>>()?, axis)?.into()])
}

const EMPTY: &str = "its sequence is empty";

impl Context<'_> {
    /// The tensor that lies so far before the end of a sequence. The last one is at 1.
    pub fn before_end(&self, sequence: &Sequence, mut distance: usize) -> Outcome<Value> {
        let runs =
            Vec::from_iter(sequence.earlier.iter().flat_map(|it| &it.last).chain(&sequence.runs).cloned());
        for (at, run) in runs.iter().enumerate().rev() {
            match run.size(0).length() {
                Some(length) if length < distance => distance -= length,
                Some(length) => return self.squeezed(&self.at(run, 0, length - distance)?, 0),
                None => {
                    return self.indexed(
                        &self.stacked(&runs[..=at])?,
                        0,
                        &scalar((-(distance as i64)).into()),
                    );
                }
            }
        }
        Err(ONLY_THE_END.into())
    }

    /// The tensors of these runs along a first axis.
    pub fn stacked(&self, runs: &[Rc<Value>]) -> Outcome<Value> {
        runs.first().ok_or(EMPTY)?;
        self.concatenated(&Vec::from_iter(runs.iter().map(|run| Value::clone(run))), 0)
    }
}
