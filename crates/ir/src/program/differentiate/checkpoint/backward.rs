//! The adjoint of the scan over chunks: from the last to the first, each runs forward again and then backward.

use std::collections::{BTreeMap, HashMap};

use crate::Binary;
use crate::program::differentiate::Backward;
use crate::program::differentiate::writer::Writer;
use crate::program::{Carry, Elements, Loop, Statement, ValueId};

impl Backward {
    /// Takes the gradients of what leaves the loop. Returns those of values before it.
    pub(in crate::program::differentiate) fn adjoint_of_chunks(
        &mut self,
        forward: &mut Loop,
        arriving: &BTreeMap<ValueId, ValueId>,
    ) -> Vec<(ValueId, ValueId)> {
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

        // Its sums over steps are whole, and so may be totals.
        self.out.open(false);
        let mut again = self.out.copy(&forward.body, &mut names);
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

        // Each is a value before the loop, the gradient that its carry starts from, and that carry's two faces inside.
        let mut carried = Vec::new();
        for (carry, current) in carries.into_iter().zip(currents) {
            let next = self.take_or_zeros(own(carry.current));
            carried.push((carry.initial, arriving.get(&carry.last).copied(), current, next));
        }
        let mut collected = Vec::new();
        for read in &forward.reads {
            if self.cotangents.contains_key(&own(read.element)) {
                collected.push((read.list, self.take_or_zeros(own(read.element))));
            }
        }
        for value in Vec::from_iter(self.cotangents.keys().copied()) {
            let (ty, term) = (self.out.ty(value).clone(), self.take_or_zeros(value));
            let (levels, sum) = (ty.lists.len(), self.out.define(ty));
            let next =
                self.out.map(levels, &[sum, term], &mut |out, two| out.binary(Binary::Add, two[0], two[1]));
            carried.push((value, None, sum, next));
        }
        looped.body = [again, self.out.close()].concat();

        let (out, mut gradients) = (&mut self.out, Vec::new());
        for (value, initial, current, next) in carried {
            let ty = out.ty(next).clone();
            let (initial, last) = (initial.unwrap_or_else(|| out.filled(0.0, &ty)), out.define(ty));
            looped.carries.push(Carry { initial, current, next, last });
            gradients.push((value, last));
        }
        for (value, element) in &mut collected {
            let list = out.define(out.ty(*value).clone());
            looped.results.push(Elements { list, element: std::mem::replace(element, list) });
        }
        out.push(Statement::Loop(looped));
        gradients.extend(collected.into_iter().map(|(value, list)| (value, out.reverse(list))));
        gradients
    }
}
