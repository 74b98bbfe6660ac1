//! Views: buffers with no memory of their own, whose tensors start at any number of another buffer.
//!
//! The index of a view has one entry for each list level of its host outside the innermost level of run-time length.
//! Its last entry counts the numbers from there on, across the host's tensors.

use std::collections::{BTreeMap, HashMap};

use wavefold_ir::nests::{Access, Buffer, BufferId, BufferKind, Nests, Source};
use wavefold_ir::{Affine, Extent, Type, Var};

/// How the numbers of a tensor lie in the host: as equally long pieces that are evenly spaced.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub host: BufferId,
    pub pieces: usize,
    /// The numbers in a piece.
    pub width: usize,
    /// What the next piece adds to each entry of the index. It is empty if there is one piece.
    pub step: Vec<i64>,
}

#[derive(Default)]
pub(crate) struct Views {
    pub(super) all: BTreeMap<BufferId, View>,
    known: HashMap<View, BufferId>,
}

/// A tensor as a view has it.
#[derive(Clone)]
pub(super) struct Window {
    view: View,
    index: Vec<Affine>,
}

impl Views {
    pub fn get(&self, buffer: BufferId) -> Option<&View> {
        self.all.get(&buffer)
    }

    pub fn viewed(&self, buffer: BufferId) -> BufferId {
        self.get(buffer).map_or(buffer, |view| view.host)
    }

    pub fn hosts(&self) -> impl Iterator<Item = BufferId> {
        self.all.values().map(|view| view.host)
    }

    /// Whether every tensor that a source may yield lies in one piece.
    pub(super) fn is_dense(&self, source: &Source) -> bool {
        source.accesses().all(|access| self.get(access.buffer).is_none_or(|view| view.pieces == 1))
    }

    fn window(&self, access: &Access, nests: &Nests) -> Window {
        if let Some(view) = self.get(access.buffer) {
            return Window { view: view.clone(), index: access.index.clone() };
        }
        let Type { lists, shape, .. } = &nests.buffers[access.buffer].ty;
        let outer = lists.iter().rposition(|extent| matches!(extent, Extent::Named(_))).unwrap_or(0);
        let inner = access.index.iter().zip(lists).skip(outer);
        let tensors =
            inner.fold(Affine::default(), |before, (index, &extent)| before.times(extent) + index.clone());
        let view = View { host: access.buffer, pieces: 1, width: shape.elements(), step: Vec::new() };
        let last = tensors * shape.elements() as i64;
        Window { view, index: access.index[..outer].iter().cloned().chain([last]).collect() }
    }

    fn access(&mut self, Window { view, index }: Window, nests: &mut Nests) -> Access {
        let buffer = *self.known.entry(view.clone()).or_insert_with(|| {
            let host = &nests.buffers[view.host];
            let ty = Type::tensor(wavefold_ir::Shape(vec![view.pieces * view.width]), host.ty.dtype);
            nests.buffers.push(Buffer { ty, kind: BufferKind::Temporary, ..host.clone() })
        });
        self.all.insert(buffer, view);
        Access { buffer, index: index.into_iter().map(undivided).collect() }
    }

    /// One source in place of several that make the same choices. `combine` is given their tensors in each case.
    pub(super) fn combine(
        &mut self,
        sources: &[&Source],
        nests: &mut Nests,
        combine: &impl Fn(Vec<Window>) -> Option<Window>,
    ) -> Option<Source> {
        let Source::Pick { index, options, .. } = sources[0] else {
            let windows = sources.iter().map(|source| Some(self.window(source.as_access()?, nests)));
            let window = combine(windows.collect::<Option<_>>()?)?;
            return Some(Source::At(self.access(window, nests)));
        };
        let cases = (0..=options.len()).map(|at| {
            let chosen = sources.iter().map(|source| match source {
                Source::Pick { index: own, options: others, otherwise } => (own == index
                    && others.len() == options.len())
                .then(|| others.get(at).unwrap_or(otherwise)),
                Source::At(_) => None,
            });
            self.combine(&chosen.collect::<Option<Vec<_>>>()?, nests, combine)
        });
        let mut options = cases.collect::<Option<Vec<_>>>()?;
        let otherwise = options.pop()?;
        Some(Source::pick(index.clone(), options, otherwise))
    }
}

impl Window {
    /// Some consecutive numbers, if they are in one piece or are whole pieces.
    pub fn slice(mut self, start: usize, width: usize) -> Option<Self> {
        let (piece, column) = (start / self.view.width.max(1), start % self.view.width.max(1));
        self.advance(&self.view.step.clone(), &Affine::from(piece as i64));
        if column + width <= self.view.width {
            let last = self.index.pop()?;
            self.index.push(last + column as i64);
            self.view = View { pieces: 1, width, step: Vec::new(), ..self.view };
        } else {
            (column == 0 && width.is_multiple_of(self.view.width)).then_some(())?;
            self.view.pieces = width / self.view.width;
        }
        Some(self)
    }

    /// The tensors joined end to end.
    pub fn concat(parts: Vec<Self>) -> Option<Self> {
        let mut parts = parts.into_iter();
        parts.next().and_then(|first| parts.try_fold(first, Self::followed_by))
    }

    fn followed_by(mut self, next: Self) -> Option<Self> {
        let (distance, view) = (self.distance_to(&next)?, &mut self.view);
        let (last, outer) = distance.split_last()?;
        if view.pieces == 1
            && next.view.pieces == 1
            && *last == view.width as i64
            && outer.iter().all(|&it| it == 0)
        {
            view.width += next.view.width;
            return Some(self);
        }
        if view.pieces == 1 {
            view.step.clone_from(&distance);
        }
        let continues = distance
            .iter()
            .zip(&view.step)
            .all(|(&far, &step)| step.checked_mul(view.pieces as i64) == Some(far));
        (continues
            && next.view.width == view.width
            && (next.view.pieces == 1 || next.view.step == view.step))
            .then_some(())?;
        view.pieces += next.view.pieces;
        Some(self)
    }

    /// The tensor that `index` chooses, if they are evenly spaced.
    pub fn choice(options: Vec<Self>, index: &Affine) -> Option<Self> {
        let step = options[0].distance_to(options.get(1)?)?;
        let is_even = |pair: &[Self]| {
            pair[0].view == pair[1].view && pair[0].distance_to(&pair[1]).as_ref() == Some(&step)
        };
        options.windows(2).all(is_even).then_some(())?;
        let mut first = options.into_iter().next()?;
        first.advance(&step, index);
        Some(first)
    }

    fn distance_to(&self, other: &Self) -> Option<Vec<i64>> {
        (self.view.host == other.view.host).then_some(())?;
        self.index
            .iter()
            .zip(&other.index)
            .map(|(own, other)| (other.clone() - own.clone()).as_constant())
            .collect()
    }

    fn advance(&mut self, step: &[i64], times: &Affine) {
        for (index, &step) in self.index.iter_mut().zip(step) {
            *index = std::mem::take(index) + times.clone() * step;
        }
    }
}

/// With `x` in place of each `n * (x / n) + x mod n`.
pub(super) fn undivided(mut function: Affine) -> Affine {
    let whole = |function: &Affine| {
        function.terms().find_map(|(var, factor)| {
            let Var::Remainder(inner, by @ Extent::Fixed(divisor)) = var else { return None };
            let quotient = Var::Quotient(inner.clone(), *by);
            let scale = factor.checked_mul(*divisor as i64)?;
            function
                .terms()
                .any(|term| term == (&quotient, scale))
                .then(|| ((**inner).clone() - var.clone()) * factor - Affine::from(quotient.clone()) * scale)
        })
    };
    while let Some(change) = whole(&function) {
        function = function + change;
    }
    function
}
