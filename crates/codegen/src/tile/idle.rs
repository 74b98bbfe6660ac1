//! Finds the scalar, if there is one, without which a step does nothing: it keeps its states, stores zeros
//! and cannot fail.
//!
//! That is so beyond the end of a ragged row, after a loop has stopped early, and in the backward passes of both.

use wavefold_ir::{Arena, Binary, DType, Op, Unary};

use super::body::{Body, Operation, ValueId};
use super::step::{Step, Target};

/// How many masks are tried.
const MOST_MASKS: usize = 4;

pub(crate) struct Idle {
    /// The step is idle where this is 0.
    pub mask: ValueId,
    /// The scalars that it is computed from, and last itself.
    pub test: Vec<ValueId>,
}

/// What a value is while the mask is 0.
#[derive(Clone, Copy, PartialEq)]
enum Known {
    Zero,
    One,
    SameAs(ValueId),
}

impl Idle {
    pub fn new(step: &Step, body: &Body, varies: &Arena<ValueId, bool>) -> Option<Self> {
        let is_complex = body.downstream_of(|value| {
            let is_simple = matches!(
                value.op,
                Operation::Constant(_) | Operation::Load(..) | Operation::Map(_) | Operation::State(_)
            );
            let is_replayed = matches!(value.op, Operation::State(state) if step.states[state].is_replayed());
            !is_simple || is_replayed || value.has_effect() || !value.axes.is_empty()
        });
        let selects = body.values.values().filter(|value| value.op == Operation::Map(Op::Select));
        let mut masks = Vec::from_iter(selects.map(|value| value.args[0].value));
        masks.retain(|&mask| varies[mask] && !is_complex[mask]);
        masks.sort();
        masks.dedup();
        let mask = masks.into_iter().take(MOST_MASKS).find(|&mask| idles(step, body, varies, mask))?;

        let mut test = vec![mask];
        for (id, value) in body.values.iter().rev() {
            if test.contains(&id) && !matches!(value.op, Operation::State(_)) {
                test.extend(value.arguments());
            }
        }
        test.retain(|&id| varies[id]);
        test.sort();
        test.dedup();
        Some(Self { mask, test })
    }
}

fn idles(step: &Step, body: &Body, varies: &Arena<ValueId, bool>, mask: ValueId) -> bool {
    use Known::{One, SameAs, Zero};
    let mut known = Arena::<ValueId, Known>::default();
    for (id, value) in body.values.iter() {
        let args = Vec::from_iter(value.arguments().map(|arg| known[arg]));
        known.push(match (&value.op, &args[..]) {
            _ if id == mask => Zero,
            (Operation::Constant(number), _) if number.get() == 0.0 => Zero,
            (Operation::Constant(number), _) if number.get() == 1.0 => One,
            (Operation::Map(Op::Select), &[Zero, _, chosen] | &[One, chosen, _]) => chosen,
            (Operation::Map(Op::Select), &[_, Zero, Zero]) => Zero,
            (Operation::Map(Op::Binary(Binary::Equal)), [Zero, Zero]) => One,
            (Operation::Map(Op::Binary(Binary::Equal)), [Zero, One] | [One, Zero]) => Zero,
            (Operation::Map(Op::Binary(Binary::Add)), &[Zero, other] | &[other, Zero]) => other,
            (Operation::Map(Op::Unary(Unary::Neg)) | Operation::Move { .. }, [Zero]) => Zero,
            (Operation::Map(Op::Cast(DType::Bool)), &[flag @ (Zero | One)]) => flag,
            (Operation::Reduce(_), [Zero]) => Zero,
            (Operation::Map(Op::Check(_)), [One]) => One,
            (Operation::Lookup(..), [Zero]) => SameAs(id),
            (Operation::Map(Op::Check(_)) | Operation::Lookup(..), _) if varies[id] => return false,
            (Operation::Next(state), [old, new]) if old != new && !step.states[*state].is_replayed() => {
                return false;
            }
            (Operation::Store(store, _), [SameAs(_) | One]) => {
                let store = &step.stores[*store];
                if !store.is_final && matches!(store.target, Target::Buffer { .. }) {
                    return false;
                }
                SameAs(id)
            }
            _ => SameAs(id),
        });
    }
    true
}
