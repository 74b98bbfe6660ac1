//! The adjoint of a loop: a map for a map, and for a scan one from the last element to the first.
//!
//! Before, with `w` from outside the loop:
//!
//! ```text
//! last = scan x in xs, carrying h from h0:
//!     next h = tanh(x + h @ w)
//! ```
//!
//! After, given `d_last`. The forward loop has gained results, which hold the primals that the adjoint reads:
//!
//! ```text
//! last, hs, ys = scan x in xs, carrying h from h0:
//!     y = tanh(x + h @ w)
//!     next h = y; yield h, y
//! d_h0, ds = scan y in reverse(ys), carrying d_h from d_last:
//!     d = d_h * (1 - y * y)
//!     next d_h = d @ transpose(w); yield d
//! d_xs = reverse(ds)
//! d_w = total of outer products of hs and reverse(ds)
//! ```
//!
//! So a carry's gradient is a carry, a result's is read, and an element's is a result. That of a value from outside is
//! a sum over the iterations. A large matrix's leaves the loop as factors, and any other tensor's is a further carry.

use std::collections::{BTreeMap, BTreeSet};

use super::Backward;
use super::primals::AdjointLoop;
use super::terms::{Cotangent, Level, Term, common};
use crate::program::{Carry, Elements, Loop, Statement, Summand, ValueId};
use crate::scale::{MOST_ADDED, SMALL_MATRIX_RATIO, THIN_RATIO};
use crate::{Binary, DType, Number, Op, Shape, Type};

/// An adjoint loop that is open, with what leaves it.
struct Open {
    looped: Loop,
    is_scan: bool,
    /// The carries that start from zeros, which are made once the loop has closed.
    from_zeros: Vec<[ValueId; 3]>,
    /// The gradients that are the last value of a carry.
    lasts: Vec<(ValueId, ValueId)>,
    /// The terms of each iteration, each with the value that it goes to and whether that has the loop's level.
    terms: Vec<(ValueId, Term, bool)>,
}

impl Backward {
    pub(super) fn adjoint_of_loop(&mut self, forward: &mut Loop) {
        let leaving =
            forward.results.iter().map(|it| it.list).chain(forward.carries.iter().map(|it| it.last));
        let arriving: BTreeMap<_, _> =
            leaving.filter_map(|value| Some((value, self.take_guarded(value)?))).collect();
        if arriving.is_empty() {
            return;
        }
        // Guards that hold for the whole loop wait outside it.
        let mut guards = common(arriving.values().map(|(_, guards)| guards));
        self.share_guards(forward, &mut guards);
        let arriving =
            arriving.into_iter().map(|(value, (d, own))| (value, self.out.guarded(d, &own, &guards)));
        let (arriving, outside): (BTreeMap<_, _>, _) =
            (arriving.collect(), std::mem::take(&mut self.cotangents));
        if forward.is_checkpointed {
            let gradients = self.adjoint_of_chunks(forward, &arriving);
            self.cotangents = outside;
            for mut leaving in gradients {
                leaving.guards.retain(|guard| !guards.contains(guard));
                leaving.guards.extend(&guards);
                self.contribute(leaving.value, leaving.gradient, &leaving.guards);
            }
            return;
        }
        let open = self.write_body(forward, &arriving);
        self.cotangents = outside;
        self.close(forward, open, &guards);
    }

    fn write_body(&mut self, forward: &mut Loop, arriving: &BTreeMap<ValueId, ValueId>) -> Open {
        let carries =
            Vec::from_iter(forward.carries.iter().copied().filter(|carry| self.is_active(carry.current)));
        let is_first = (forward.dilation > 1).then(|| self.mark_first_steps(forward));
        let looped = Loop { dilation: forward.dilation, ..Loop::over(forward.extent) };
        let is_scan = !carries.is_empty();
        let mut open = Open { looped, is_scan, from_zeros: Vec::new(), lasts: Vec::new(), terms: Vec::new() };
        self.out.open(is_scan);
        self.adjoint_loops.push(AdjointLoop::new(forward, self.out.depth()));
        let currents = Vec::from_iter(carries.iter().map(|carry| {
            let current = self.out.define(self.out.ty(carry.next).computed_as());
            self.contribute(carry.next, current, &[]);
            current
        }));
        for result in &forward.results {
            if let Some(&list) = arriving.get(&result.list) {
                let element = self.out.read(&mut open.looped, list);
                let guards = self.guards_of_initial_states(result.list);
                self.contribute(result.element, element, &guards);
            }
        }
        self.body(&mut forward.body);
        for (carry, current) in carries.iter().zip(currents) {
            let next = self.take_or_zeros(carry.current);
            let last = self.carry(&mut open, arriving.get(&carry.last).copied(), current, next);
            match is_first {
                None => open.lasts.push((carry.initial, last)),
                Some(is_first) => {
                    let guard = self.primal(is_first);
                    open.terms.push((carry.initial, self.out.dense(next, vec![guard]), false));
                }
            }
        }
        self.gather_terms(forward, &mut open);
        open
    }

    /// Gives a dilated scan a carry that is 1 in the steps which start from the initial values, and returns it.
    fn mark_first_steps(&mut self, forward: &mut Loop) -> ValueId {
        let [initial, current, next, last] =
            [(); 4].map(|()| self.out.define(Type::tensor(Shape::default(), DType::F32)));
        let set = |result, value| Statement::Tensor {
            result,
            op: Op::Constant(Number::new(value), Shape::default()),
            args: Vec::new(),
        };
        forward.body.push(set(next, 0.0));
        forward.carries.push(Carry { initial, current, next, last });
        self.ahead.push(set(initial, 1.0));
        current
    }

    /// Adds a carry to the open loop, and returns its last value.
    fn carry(
        &mut self,
        open: &mut Open,
        initial: Option<ValueId>,
        current: ValueId,
        next: ValueId,
    ) -> ValueId {
        let last = self.out.define_at(self.out.depth() - 1, self.out.ty(current).clone());
        match initial {
            Some(initial) => open.looped.carries.push(Carry { initial, current, next, last }),
            None => open.from_zeros.push([current, next, last]),
        }
        last
    }

    /// Takes what one iteration contributes to its elements, and to values from outside the loop.
    fn gather_terms(&mut self, forward: &Loop, open: &mut Open) {
        let cotangents = std::mem::take(&mut self.cotangents);
        let outer =
            cotangents.values().flat_map(|it| &it.terms).filter(|it| matches!(it.summand, Summand::Outer(_)));
        let can_carry = open.is_scan && forward.dilation == 1;
        let adds_matrices = can_carry && self.has_small_matrices(forward, &cotangents);
        let stored = outer.filter(|term| !(adds_matrices || can_carry && self.is_vector_of_many_rows(term)));
        let stored: BTreeSet<_> = stored.map(|term| term.factors[1]).collect();
        for (value, Cotangent { terms, pieces }) in cotangents {
            let list = forward.reads.iter().find(|read| read.element == value).map(|read| read.list);
            let is_added = |term: &Term| {
                let is_outer = matches!(term.summand, Summand::Outer(_)) && term.levels.is_empty();
                let is_small = adds_matrices || can_carry && self.is_vector_of_many_rows(term);
                term.is_dense() || is_small && is_outer && list.is_none()
            };
            let (dense, mut terms): (Vec<_>, Vec<_>) = terms.into_iter().partition(is_added);
            if !dense.is_empty() || !pieces.is_empty() {
                let ty = self.out.ty(value).computed_as();
                let (sum, guards) = self.out.sum(Cotangent { terms: dense, pieces }, &ty);
                let is_stored = list.is_none() && stored.contains(&sum);
                // A running sum stays in registers, where its terms would have to be stored for every step.
                if list.is_none() && !is_stored && can_carry && ty.lists.is_empty() {
                    let (term, current) = (self.out.guarded(sum, &guards, &[]), self.out.define(ty));
                    let next = self.out.binary(Binary::Add, current, term);
                    let last = self.carry(open, None, current, next);
                    open.lasts.push((value, last));
                } else {
                    let pending = Vec::from_iter(
                        guards.iter().copied().filter(|&it| is_stored || !self.out.is_local(it)),
                    );
                    let sum = self.out.guarded(sum, &guards, &pending);
                    terms.push(self.out.dense(sum, pending));
                }
            }
            open.terms.extend(terms.into_iter().map(|term| (list.unwrap_or(value), term, list.is_some())));
        }
    }

    /// Whether it is the gradient of a vector that multiplies many rows in each step, as the scores of attention have.
    fn is_vector_of_many_rows(&self, term: &Term) -> bool {
        let Summand::Outer(shape) = &term.summand else { return false };
        shape.as_matrix().is_some_and(|[_, k, n]| k.min(n) == 1)
            && self.out.shape(term.factors[0]).rows() >= THIN_RATIO
    }

    /// Whether a loop's matrices are hardly larger than the factors that each step would store for their gradients.
    /// A cell of plain rows with a squarish matrix stores those all the same, since tensor cores run both its passes.
    fn has_small_matrices(&self, forward: &Loop, cotangents: &BTreeMap<ValueId, Cotangent>) -> bool {
        let (mut matrices, mut held, mut factors, mut are_thin) = (0, 0, 0, true);
        for (&value, cotangent) in cotangents {
            let outer = cotangent.terms.iter().filter(|term| matches!(term.summand, Summand::Outer(_)));
            let own: usize =
                outer.flat_map(|term| &term.factors).map(|&it| self.out.shape(it).elements()).sum();
            if let Some([blocks, k, n]) = self.out.shape(value).as_matrix().filter(|_| own > 0) {
                (matrices, factors) = (matrices + blocks * k * n, factors + own);
                // With factors of many rows, each head's matrix stays with that head's part of the state.
                held += if own >= blocks * k * n { k * n } else { blocks * k * n };
                are_thin &= k.max(n) >= THIN_RATIO * k.min(n);
            }
        }
        let rearranges =
            forward.body.iter().any(|it| matches!(it, Statement::Tensor { op: Op::Rearrange(_), .. }));
        (rearranges || are_thin) && held <= MOST_ADDED && matrices <= SMALL_MATRIX_RATIO * factors
    }

    /// Closes the adjoint loop, and hands on what leaves it.
    fn close(&mut self, forward: &mut Loop, mut open: Open, guards: &[ValueId]) {
        let mut collected =
            BTreeSet::from_iter(open.terms.iter().flat_map(|(_, term, _)| &term.factors).copied());
        for (_, term, _) in &mut open.terms {
            for guard in &mut term.guards {
                if self.out.is_local(*guard)
                    || !self.out.ty(*guard).lists.is_empty()
                    || collected.contains(guard)
                {
                    *guard = self.out.spread(*guard, &term.levels);
                    collected.insert(*guard);
                }
            }
        }
        collected.extend(self.shared.saved.values().filter(|&&guard| self.out.is_local(guard)));
        let (Open { mut looped, is_scan, from_zeros, lasts, terms }, body) = (open, self.out.close());
        let (again, reads) = self.define_primals(forward);
        looped.body = [again, body].concat();
        looped.reads.extend(reads);
        let in_order = |pass: &mut Self, list| if is_scan { pass.out.reverse(list) } else { list };
        looped.reads.iter_mut().for_each(|read| read.list = in_order(self, read.list));
        for [current, next, last] in from_zeros {
            let initial = self.out.filled(0.0, &self.out.ty(current).clone());
            looped.carries.push(Carry { initial, current, next, last });
        }
        for element in collected {
            looped
                .results
                .push(Elements { list: self.out.define(self.out.ty(element).list(forward.extent)), element });
        }
        let results = looped.results.clone();
        self.out.push(Statement::Loop(looped));
        let lists: BTreeMap<_, _> =
            results.iter().map(|result| (result.element, in_order(self, result.list))).collect();
        let depth = self.out.depth();
        for guard in self.shared.saved.values_mut().filter(|guard| self.out.depth_of(**guard) > depth) {
            *guard = lists[guard];
        }
        for (value, last) in lasts {
            self.contribute(value, last, guards);
        }
        for (value, mut term, is_kept) in terms {
            term.levels.insert(0, Level { extent: forward.extent, is_kept });
            term.factors
                .iter_mut()
                .chain(&mut term.guards)
                .for_each(|it| *it = lists.get(it).copied().unwrap_or(*it));
            term.guards.extend(guards);
            self.add_term(value, term);
        }
    }
}
