//! The adjoint of the scan over chunks: from the last to the first, each runs forward again and then backward.

use std::collections::{BTreeMap, HashMap};

use crate::Binary;
use crate::program::differentiate::Backward;
use crate::program::differentiate::writer::Writer;
use crate::program::{Carry, Elements, Loop, Statement, ValueId};

/// The gradient of a value from before the scan over chunks.
pub(in crate::program::differentiate) struct Leaving {
    pub value: ValueId,
    pub gradient: ValueId,
    /// Those that hold for every chunk, and so also for what the value was computed from.
    pub guards: Vec<ValueId>,
}

/// A gradient that goes from chunk to chunk. The last of it leaves.
struct Carried {
    /// What it starts from, or else zeros.
    initial: Option<ValueId>,
    current: ValueId,
    next: Leaving,
}

impl Backward {
    /// Takes the gradients of what leaves the loop. Returns those of values before it.
    pub(in crate::program::differentiate) fn adjoint_of_chunks(
        &mut self,
        forward: &mut Loop,
        arriving: &BTreeMap<ValueId, ValueId>,
    ) -> Vec<Leaving> {
        let mut looped = Loop { is_checkpointed: true, ..Loop::over(forward.extent) };
        let mut read_back = |out: &mut Writer, list| {
            let reversed = out.reverse(list);
            out.read(&mut looped, reversed)
        };
        let results = forward.results.iter().filter_map(|result| {
            Some((result.element, read_back(&mut self.out, *arriving.get(&result.list)?)))
        });
        let (mut seeds, mut names) = (results.collect::<Vec<_>>(), HashMap::new());
        let given =
            forward.reads.iter().map(|read| read.element).chain(forward.carries.iter().map(|it| it.current));
        for value in Vec::from_iter(given) {
            let list = self.list_of(forward, value);
            names.insert(value, read_back(&mut self.out, list));
        }

        // Its sums over steps are whole, and so may be list reductions.
        self.out.open(false);
        let mut again = self.out.copy(&forward.body, &mut names);
        self.shared.note_renaming(&names);
        let active =
            Vec::from_iter(names.iter().filter(|(old, _)| self.is_active(**old)).map(|(_, &new)| new));
        self.active.extend(active);
        let own = |value: ValueId| names.get(&value).copied().unwrap_or(value);
        let carries = Vec::from_iter(forward.carries.iter().filter(|carry| self.is_active(carry.current)));
        let currents =
            Vec::from_iter(carries.iter().map(|carry| self.out.define(self.out.ty(carry.next).clone())));
        seeds.extend(carries.iter().map(|carry| carry.next).zip(currents.iter().copied()));
        seeds.into_iter().for_each(|(value, gradient)| self.contribute(own(value), gradient, &[]));
        self.body(&mut again);

        let mut carried = Vec::new();
        for (carry, current) in carries.into_iter().zip(currents) {
            let next = self.take_of_chunk(own(carry.current), carry.initial);
            carried.push(Carried { initial: arriving.get(&carry.last).copied(), current, next });
        }
        let mut collected = Vec::new();
        for read in &forward.reads {
            if self.cotangents.contains_key(&own(read.element)) {
                collected.push(self.take_of_chunk(own(read.element), read.list));
            }
        }
        for value in Vec::from_iter(self.cotangents.keys().copied()) {
            let (ty, term) = (self.out.ty(value).clone(), self.take_of_chunk(value, value));
            let (levels, sum) = (ty.lists.len(), self.out.define(ty));
            let mut add = |out: &mut Writer, two: &[ValueId]| out.binary(Binary::Add, two[0], two[1]);
            let gradient = self.out.map(levels, &[sum, term.gradient], &mut add);
            carried.push(Carried { initial: None, current: sum, next: Leaving { gradient, ..term } });
        }
        looped.body = [again, self.out.close()].concat();

        let (out, mut gradients) = (&mut self.out, Vec::new());
        for Carried { initial, current, next } in carried {
            let ty = out.ty(next.gradient).clone();
            let (initial, last) = (initial.unwrap_or_else(|| out.filled(0.0, &ty)), out.define(ty));
            looped.carries.push(Carry { initial, current, next: next.gradient, last });
            gradients.push(Leaving { gradient: last, ..next });
        }
        for Leaving { value, gradient, .. } in &mut collected {
            let list = out.define(out.ty(*value).clone());
            looped.results.push(Elements { list, element: std::mem::replace(gradient, list) });
        }
        out.push(Statement::Loop(looped));
        gradients
            .extend(collected.into_iter().map(|it| Leaving { gradient: out.reverse(it.gradient), ..it }));
        gradients
    }

    /// The gradient of a value that one chunk uses, on its way to `value` before the loop.
    fn take_of_chunk(&mut self, used: ValueId, value: ValueId) -> Leaving {
        let (gradient, mut guards) =
            self.take_guarded(used).unwrap_or_else(|| (self.take_or_zeros(used), Vec::new()));
        let gradient = self.out.guarded(gradient, &guards, &[]);
        guards.retain(|&guard| !self.out.is_local(guard));
        Leaving { value, gradient, guards }
    }
}
