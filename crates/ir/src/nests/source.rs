//! Where a cell reads a tensor from: index maps with boundary cases.

use std::collections::BTreeSet;

use super::BufferId;
use crate::{Affine, Extent, Sizes, Var};

/// One tensor of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Access {
    pub buffer: BufferId,
    /// One function of the nest's axes per list level of the buffer.
    pub index: Vec<Affine>,
}

impl Access {
    /// The same access with every axis replaced.
    pub fn substitute(&self, replace: &impl Fn(usize) -> Affine) -> Self {
        Self {
            buffer: self.buffer,
            index: self.index.iter().map(|index| index.substitute(replace)).collect(),
        }
    }

    /// The point that reads each tensor, as functions of the tensor's index, if a nest over `extents` reads every
    /// tensor of these `lists` once: each axis runs through one list level, forwards or backwards.
    pub fn inverse(&self, lists: &[Extent], extents: &[Extent]) -> Option<Vec<Affine>> {
        (lists.len() == extents.len()).then_some(())?;
        let along = |(axis, &extent): (usize, &Extent)| {
            let mut levels = (0..lists.len()).filter(|&level| lists[level] == extent);
            let directions = |axis| [Affine::axis(axis), Affine::from(extent) - 1 - Affine::axis(axis)];
            let level = levels.find(|&level| directions(axis).contains(&self.index[level]))?;
            // Both directions are their own inverse.
            Some(self.index[level].substitute(&|_| Affine::axis(level)))
        };
        extents.iter().enumerate().map(along).collect()
    }
}

/// An axis held at one value, which depends on sizes at most.
pub type Pin = (usize, Affine);

/// The tensor that a read yields at each point of a nest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The same index map everywhere.
    At(Access),
    /// `options[index]` where there is one. A carry is its initial value at index 0, then what came before.
    #[allow(missing_docs)]
    Pick { index: Affine, options: Vec<Source>, otherwise: Box<Source> },
}

impl Source {
    /// A choice, made at once if it can be.
    pub fn pick(index: Affine, mut options: Vec<Self>, otherwise: Self) -> Self {
        match index.as_constant() {
            Some(at) if (0..options.len() as i64).contains(&at) => options.swap_remove(at as usize),
            None if options.iter().any(|option| *option != otherwise) => {
                Self::Pick { index, options, otherwise: Box::new(otherwise) }
            }
            _ => otherwise,
        }
    }

    /// `front` where `index` is below `length`, and otherwise `back`.
    pub fn below(index: Affine, length: Extent, front: Self, back: Self) -> Self {
        Self::pick(index.divided(length).0, vec![front], back)
    }

    /// The access, if there is only one.
    pub fn as_access(&self) -> Option<&Access> {
        if let Self::At(access) = self { Some(access) } else { None }
    }

    /// The same source with every axis replaced.
    pub fn substitute(&self, replace: &impl Fn(usize) -> Affine) -> Self {
        self.rebuild(&|index| index.substitute(replace), &mut |access| Self::At(access.substitute(replace)))
    }

    /// The same choices among other sources.
    pub fn redirect(&self, replace: &mut impl FnMut(&Access) -> Self) -> Self {
        self.rebuild(&Affine::clone, replace)
    }

    fn rebuild(&self, choice: &impl Fn(&Affine) -> Affine, leaf: &mut impl FnMut(&Access) -> Self) -> Self {
        match self {
            Self::At(access) => leaf(access),
            Self::Pick { index, options, otherwise } => {
                let index = choice(index);
                // Rebuilding every option only to keep one would be quadratic in the length of a stack.
                if let Some(at) = index.as_constant() {
                    return chosen(options, otherwise, at).rebuild(choice, leaf);
                }
                let options = options.iter().map(|option| option.rebuild(choice, leaf)).collect();
                Self::pick(index, options, otherwise.rebuild(choice, leaf))
            }
        }
    }

    /// Every access that may be read, with the axes that are known wherever it is.
    pub fn cases(&self) -> Vec<(Vec<Pin>, &Access)> {
        let Self::Pick { index, options, otherwise } = self else {
            return self.as_access().map(|access| (Vec::new(), access)).into_iter().collect();
        };
        let chosen = options.iter().zip(0..).flat_map(|(option, at)| {
            let pin = index.as_shifted_axis().map(|(axis, shift)| (axis, Affine::from(at - shift)));
            option
                .cases()
                .into_iter()
                .map(move |(pins, access)| (pins.into_iter().chain(pin.clone()).collect(), access))
        });
        chosen.chain(otherwise.cases()).collect()
    }

    /// Every access that may be read.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.cases().into_iter().map(|(_, access)| access)
    }

    /// Every index, and every function that chooses between cases.
    fn functions(&self) -> Vec<&Affine> {
        match self {
            Self::At(access) => access.index.iter().collect(),
            Self::Pick { index, options, otherwise } => {
                options.iter().chain([&**otherwise]).flat_map(Self::functions).chain([index]).collect()
            }
        }
    }

    /// The axes along which the tensor can differ.
    pub fn axes(&self) -> BTreeSet<usize> {
        self.functions().into_iter().flat_map(Affine::axes).collect()
    }

    /// The axes that decide which access is read.
    pub fn choosing_axes(&self) -> BTreeSet<usize> {
        let Self::Pick { index, options, otherwise } = self else { return BTreeSet::new() };
        options.iter().chain([&**otherwise]).flat_map(Self::choosing_axes).chain(index.axes()).collect()
    }

    /// How often it chooses or divides. A long stack of plain accesses counts as 1.
    pub fn complexity(&self) -> usize {
        let vars = self.functions().into_iter().flat_map(Affine::vars);
        self.choices() + vars.filter(|var| matches!(var, Var::Quotient(..) | Var::Remainder(..))).count()
    }

    fn choices(&self) -> usize {
        let Self::Pick { options, otherwise, .. } = self else { return 0 };
        1 + otherwise.choices() + options.iter().map(Self::choices).sum::<usize>()
    }

    /// Whether the tensor can differ with the sizes of a call.
    pub fn needs_sizes(&self) -> bool {
        self.functions().into_iter().flat_map(Affine::vars).any(|var| {
            matches!(
                var,
                Var::Size(_)
                    | Var::Multiple(..)
                    | Var::Quotient(_, Extent::Named(_))
                    | Var::Remainder(_, Extent::Named(_))
            )
        })
    }

    /// The access that is read at a point.
    pub fn at(&self, point: &[i64], sizes: &Sizes) -> &Access {
        match self {
            Self::At(access) => access,
            Self::Pick { index, options, otherwise } => {
                chosen(options, otherwise, index.at(point, sizes)).at(point, sizes)
            }
        }
    }
}

fn chosen<'a>(options: &'a [Source], otherwise: &'a Source, index: i64) -> &'a Source {
    usize::try_from(index).ok().and_then(|at| options.get(at)).unwrap_or(otherwise)
}
