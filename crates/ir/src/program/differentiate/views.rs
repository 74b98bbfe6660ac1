//! Sends the elements of a list's gradient back to where a view took them from. Most are views again.

use super::Backward;
use super::terms::{Level, Term};
use super::writer::Writer;
use crate::program::{Summand, ValueId, View};
use crate::{Affine, Extent, Type};

impl Backward {
    pub(super) fn view(&mut self, view: &View, args: &[ValueId], d: ValueId, guards: &[ValueId]) {
        for (position, &arg) in args.iter().enumerate() {
            if !self.is_active(arg) {
                continue;
            }
            let length = |arg: ValueId| self.out.ty(arg).lists[0];
            let (extents, index) = match view {
                View::Reindex { extents, index } => return self.reindexed(arg, extents, index, d, guards),
                View::Stack => (Vec::new(), Affine::from(position as i64)),
                View::Join(_) => {
                    (vec![length(arg)], Affine::axis(0) + Affine::from(length(args[0])) * position as i64)
                }
                View::Positions(_) => unreachable!("it has no arguments"),
            };
            let gradient = self.out.reindex(d, extents, vec![index]);
            self.contribute(arg, gradient, guards);
        }
    }

    fn reindexed(
        &mut self,
        list: ValueId,
        extents: &[Extent],
        index: &[Affine],
        d: ValueId,
        guards: &[ValueId],
    ) {
        let ty = self.out.ty(list).clone();
        // The axis of the view that each level of the list follows from end to end, one way or the other.
        let followed = index.iter().zip(&ty.lists).map(|(own, &length)| {
            let axis = own.as_axis().or((Affine::from(length) - 1 - own.clone()).as_axis())?;
            let users = index.iter().filter(|other| other.axes().any(|used| used == axis));
            (extents[axis] == length && users.count() == 1).then_some(axis)
        });
        let followed: Vec<_> = followed.collect();
        let gradient = match (extents, index, ty.lists.first()) {
            ([], [at], Some(Extent::Fixed(_))) if let Some(at) = at.as_constant() => {
                return self.add_piece(list, at as usize, d, guards);
            }
            ([_], [index], _) if followed[0].is_none() && (index.clone() - Affine::axis(0)).is_uniform() => {
                self.out.placed(d, index.clone() - Affine::axis(0), &ty)
            }
            (&[count, length], [index], Some(&all))
                if *index == Affine::axis(0).times(length) + Affine::axis(1)
                    && self.out.product(count, length) == all =>
            {
                self.out.flatten(d)
            }
            (&[all], [outer, inner], Some(&count))
                if (outer.clone(), inner.clone()) == Affine::axis(0).divided(ty.lists[1])
                    && self.out.product(count, ty.lists[1]) == all =>
            {
                self.out.split(d, count, ty.lists[1])
            }
            _ => {
                let term = self.out.gathered_back(d, extents, index, &followed, &ty);
                let term = Term { guards: guards.to_vec(), ..term };
                if term.summand == Summand::Plain {
                    return self.add_term(list, term);
                }
                // The scattered levels come last.
                let is_scattered = |&level: &usize| followed.get(level) == Some(&None);
                let (scattered, kept): (Vec<_>, Vec<_>) = (0..ty.lists.len()).partition(is_scattered);
                let mut order = Vec::from_iter(0..ty.lists.len());
                order
                    .sort_by_key(|&at| *kept.iter().chain(&scattered).nth(at).expect("each level is in one"));
                let reduction = self.out.evaluate(term);
                self.out.permute(reduction, &order)
            }
        };
        self.contribute(list, gradient, guards);
    }
}

impl Writer {
    /// A list of this type with some elements from `start` on, and zeros around them.
    pub fn placed(&mut self, mut items: ValueId, start: Affine, ty: &Type) -> ValueId {
        let (length, element) = ty.element().expect("it is a list");
        for (count, is_before) in [(self.extent(start), true), (length, false)] {
            if count != Extent::Fixed(0) {
                let zeros = self.filled(0.0, &element.list(count));
                let joined = self.extent(Affine::from(count) + self.ty(items).lists[0]);
                items =
                    self.view(View::Join(joined), &if is_before { [zeros, items] } else { [items, zeros] });
            }
        }
        self.reindex(items, vec![length], Affine::identity(1))
    }

    /// The term that keeps the followed levels, in the list's order, and sums over the view's other axes.
    fn gathered_back(
        &mut self,
        d: ValueId,
        extents: &[Extent],
        index: &[Affine],
        followed: &[Option<usize>],
        ty: &Type,
    ) -> Term {
        let (mut levels, mut back) = (Vec::new(), vec![Affine::default(); extents.len()]);
        let summed =
            (0..extents.len()).filter(|&axis| !followed.contains(&Some(axis))).map(|axis| (axis, None));
        let kept = followed.iter().zip(index).filter_map(|(&axis, own)| Some((axis?, Some(own))));
        for (axis, own) in summed.chain(kept) {
            let here = Affine::axis(levels.len());
            // Following an axis, in either direction, is its own inverse.
            back[axis] = own.map_or(here.clone(), |own| own.substitute(&|_| here.clone()));
            levels.push(Level { extent: extents[axis], is_kept: own.is_some() });
        }
        let mut factors =
            vec![self.reindex(d, levels.iter().map(|level| level.extent).collect(), back.clone())];
        levels.extend(ty.lists[index.len()..].iter().map(|&extent| Level { extent, is_kept: true }));
        let mut lengths = Vec::new();
        for level in (0..index.len()).filter(|&level| followed[level].is_none()) {
            let (positions, all) = (self.positions(ty.lists[level]), self.ty(factors[0]).lists.clone());
            factors.push(self.reindex(
                positions,
                all,
                vec![index[level].substitute(&|axis| back[axis].clone())],
            ));
            lengths.push(ty.lists[level]);
        }
        let summand = if lengths.is_empty() { Summand::Plain } else { Summand::Scatter(lengths) };
        Term { summand, levels, factors, guards: Vec::new() }
    }
}
