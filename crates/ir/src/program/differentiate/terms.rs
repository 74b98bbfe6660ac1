//! The gradient of a value as a sum that is not yet written down.
//!
//! A *guard* is a scalar that makes a term 0 where it is 0. Applying guards as late as possible keeps what an unchosen
//! branch computed, such as NaN from padding, out of every result.

use super::Backward;
use super::writer::Writer;
use crate::program::{ListReduction, Statement, Summand, ValueId, View};
use crate::{Binary, Extent, Op, Type};

/// A list with more elements than this for each piece is not stacked from them, which would name every zero.
const SPARSEST_STACK: usize = 32;

/// The contributions to one gradient.
#[derive(Default)]
pub(super) struct Cotangent {
    pub terms: Vec<Term>,
    pub pieces: Vec<Piece>,
}

/// A summand for each point of some list levels.
#[derive(Clone)]
pub(super) struct Term {
    pub summand: Summand,
    /// The levels of every factor.
    pub levels: Vec<Level>,
    pub factors: Vec<ValueId>,
    /// Each is one scalar, or has the levels too.
    pub guards: Vec<ValueId>,
}

#[derive(Clone, Copy)]
pub(super) struct Level {
    pub extent: Extent,
    /// Whether the gradient has this level too, rather than the sum over it.
    pub is_kept: bool,
}

/// A contribution to some columns of a tensor, or to one element of a list of fixed length.
pub(super) struct Piece {
    pub start: usize,
    pub value: ValueId,
    pub guards: Vec<ValueId>,
}

impl Term {
    /// Whether its factor is its value, guards aside.
    pub fn is_dense(&self) -> bool {
        self.summand == Summand::Plain && self.levels.iter().all(|level| level.is_kept)
    }
}

/// The guards that are in every one of some sets.
pub(super) fn common<'a>(mut sets: impl Iterator<Item = &'a Vec<ValueId>>) -> Vec<ValueId> {
    let mut shared = sets.next().cloned().unwrap_or_default();
    sets.for_each(|set| shared.retain(|guard| set.contains(guard)));
    shared
}

impl Backward {
    pub(super) fn add_term(&mut self, value: ValueId, term: Term) {
        if self.is_active(value) {
            self.cotangents.entry(value).or_default().terms.push(term);
        }
    }

    pub(super) fn add_piece(&mut self, value: ValueId, start: usize, piece: ValueId, guards: &[ValueId]) {
        let piece = Piece { start, value: piece, guards: guards.to_vec() };
        self.cotangents.entry(value).or_default().pieces.push(piece);
    }

    pub(super) fn contribute(&mut self, value: ValueId, gradient: ValueId, guards: &[ValueId]) {
        let term = self.out.dense(gradient, guards.to_vec());
        self.add_term(value, term);
    }

    /// The gradient of a value, if anything has contributed to it, with the guards that are still to be applied.
    pub(super) fn take_guarded(&mut self, value: ValueId) -> Option<(ValueId, Vec<ValueId>)> {
        let cotangent = self.cotangents.remove(&value)?;
        let (gradient, guards) = self.out.sum(cotangent, &self.out.ty(value).clone());
        let values = &mut self.out.program.values;
        if values[gradient].label.name.is_none() {
            values[gradient].label.name =
                values[value].label.name.as_ref().map(|name| format!("{name} grad"));
        }
        Some((gradient, guards))
    }

    pub(super) fn take_or_zeros(&mut self, value: ValueId) -> ValueId {
        match self.take_guarded(value) {
            Some((gradient, guards)) => self.out.guarded(gradient, &guards, &[]),
            None => self.out.filled(0.0, &self.out.ty(value).clone()),
        }
    }
}

impl Writer {
    pub fn dense(&self, gradient: ValueId, guards: Vec<ValueId>) -> Term {
        let levels = self.ty(gradient).lists.iter().map(|&extent| Level { extent, is_kept: true });
        Term { summand: Summand::Plain, levels: levels.collect(), factors: vec![gradient], guards }
    }

    /// Applies the guards that are not `pending`.
    pub fn guarded(&mut self, gradient: ValueId, guards: &[ValueId], pending: &[ValueId]) -> ValueId {
        let mut term = self.dense(gradient, guards.to_vec());
        term.guards.retain(|guard| !pending.contains(guard));
        self.evaluate(term)
    }

    /// The sum of some contributions, without the guards that all of them share.
    pub fn sum(&mut self, Cotangent { terms, pieces }: Cotangent, ty: &Type) -> (ValueId, Vec<ValueId>) {
        let mut shared =
            common(terms.iter().map(|term| &term.guards).chain(pieces.iter().map(|piece| &piece.guards)));
        shared.retain(|&guard| self.ty(guard).lists.is_empty());
        let mut parts = self.assemble(pieces, ty, &shared);
        for mut term in terms {
            term.guards.retain(|guard| !shared.contains(guard));
            parts.push(self.evaluate(term));
        }
        let mut add = |out: &mut Self, parts: &[ValueId]| {
            parts[1..].iter().fold(parts[0], |sum, &part| out.binary(Binary::Add, sum, part))
        };
        (self.map(if parts.len() > 1 { ty.lists.len() } else { 0 }, &parts, &mut add), shared)
    }

    /// Joins pieces, with zeros between them, into as few whole values as their overlaps allow.
    fn assemble(&mut self, mut pieces: Vec<Piece>, ty: &Type, pending: &[ValueId]) -> Vec<ValueId> {
        let (mut wholes, element) = (Vec::new(), ty.element());
        let length = if let Some((Extent::Fixed(length), _)) = element { length } else { ty.shape.width() };
        if element.is_some() && length > SPARSEST_STACK * pieces.len() {
            let place = |Piece { start, value, guards }| {
                let value = self.guarded(value, &guards, pending);
                let alone = self.view(View::Stack, &[value]);
                self.placed(alone, (start as i64).into(), ty)
            };
            return pieces.into_iter().map(place).collect();
        }
        let zeros = |out: &mut Self, count: usize| match &element {
            _ if count == 0 => Vec::new(),
            Some((_, element)) => vec![out.filled(0.0, element); count],
            None => vec![out.filled(0.0, &Type::tensor(ty.shape.with_width(count), ty.dtype))],
        };
        pieces.sort_by_key(|piece| piece.start);
        while !pieces.is_empty() {
            let (mut parts, mut end) = (Vec::new(), 0);
            pieces.retain(|&Piece { start, value, ref guards }| {
                let overlaps = start < end;
                if !overlaps {
                    parts.extend(zeros(self, start - end));
                    parts.push(self.guarded(value, guards, pending));
                    end = start + if element.is_some() { 1 } else { self.shape(value).width() };
                }
                overlaps
            });
            parts.extend(zeros(self, length - end));
            wholes.push(match parts[..] {
                _ if element.is_some() => self.view(View::Stack, &parts),
                [only] => only,
                _ => self.apply(Op::Concat, &parts),
            });
        }
        wholes
    }

    /// A guard, with the levels of a term.
    pub fn spread(&mut self, guard: ValueId, levels: &[Level]) -> ValueId {
        let missing = if self.ty(guard).lists.is_empty() { levels } else { &[] };
        self.reindex(guard, missing.iter().map(|level| level.extent).collect(), Vec::new())
    }

    /// Writes a term down.
    pub fn evaluate(&mut self, term: Term) -> ValueId {
        if term.is_dense() && term.guards.is_empty() {
            return term.factors[0];
        }
        let Term { summand, levels, factors: mut args, guards } = term;
        args.extend(guards.iter().map(|&guard| self.spread(guard, &levels)));
        let (kept, summed): (Vec<_>, Vec<_>) = (0..levels.len()).partition(|&at| levels[at].is_kept);
        let order = [&kept[..], &summed].concat();
        let args = Vec::from_iter(args.into_iter().map(|arg| self.permute(arg, &order)));
        // A list reduction runs by itself, which would cut a recurrence in two.
        if self.is_in_scan() || summed.is_empty() && summand.lists().is_empty() {
            let mut spell_out = |out: &mut Self, args: &[ValueId]| out.spell_out(&summand, args, &[]);
            return self.map(kept.len(), &args, &mut spell_out);
        }
        let reduction = ListReduction { summand, kept: kept.len() };
        let ty = reduction.result_type(&Vec::from_iter(args.iter().map(|&arg| self.ty(arg))));
        let result = self.define(ty.expect("terms are well typed"));
        self.push(Statement::ListReduction { result, reduction, args });
        result
    }

    /// A list reduction over all levels as plain loops. `place` has the positions that are fixed in the summand's own
    /// lists.
    fn spell_out(&mut self, summand: &Summand, args: &[ValueId], place: &[ValueId]) -> ValueId {
        if let Some(&extent) = summand.lists().get(place.len()) {
            let positions = self.positions(extent);
            return self
                .map(1, &[positions], &mut |out, at| out.spell_out(summand, args, &[place, at].concat()));
        }
        let shape = if let Summand::Outer(shape) = summand { shape.clone() } else { self.shape(args[0]) };
        let term = |out: &mut Self, args: &[ValueId]| {
            let mut guards = args[summand.factors()..].to_vec();
            guards.extend(
                args[1..].iter().zip(place).map(|(&index, &at)| out.binary(Binary::Equal, index, at)),
            );
            let value = if let Summand::Outer(shape) = summand {
                out.outer(args[0], args[1], shape)
            } else {
                args[0]
            };
            let value = guards.into_iter().fold(value, |value, guard| out.only_where(guard, value));
            out.reshape(value, &shape)
        };
        let depth = self.ty(args[0]).lists.len();
        if depth == 0 {
            return term(self, args);
        }
        let zeros = self.constant_like(args[0], 0.0, shape.clone());
        self.fold(depth, args, zeros, &mut |out, sum, args| {
            let term = term(out, args);
            out.binary(Binary::Add, sum, term)
        })
    }

    pub fn only_where(&mut self, mask: ValueId, value: ValueId) -> ValueId {
        let zero = self.number(0.0);
        self.apply(Op::Select, &[mask, value, zero])
    }
}
