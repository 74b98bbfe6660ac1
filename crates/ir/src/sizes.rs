//! Run-time sizes that follow from others, such as the number of windows in a list.

use std::collections::BTreeMap;

use crate::affine::grouped;
use crate::{Affine, Arena, Extent, SizeId, Sizes, Var};

/// How a size follows from earlier ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Formula {
    /// A sum of sizes and a constant, divided and rounded down; 0 if that is negative.
    Quotient(Affine, i64),
    /// Two sizes multiplied.
    Product(SizeId, SizeId),
    /// The square root of a size, rounded down.
    Root(SizeId),
    /// How often the second size fits into the first with something left over.
    Fits(SizeId, SizeId),
}

/// The formula of each derived size. Equal formulas share one size, so that their lists can be zipped.
#[derive(Clone, Debug, Default)]
pub struct Formulas(BTreeMap<SizeId, Formula>);

fn terms(sum: &Affine) -> impl Iterator<Item = (SizeId, i64)> + '_ {
    sum.terms()
        .filter_map(|(var, factor)| if let Var::Size(size) = var { Some((*size, factor)) } else { None })
}

impl Formulas {
    /// Whether a size has a formula, rather than a value read from the inputs.
    pub fn derives(&self, size: SizeId) -> bool {
        self.0.contains_key(&size)
    }

    /// Computes the derived sizes from the others; saturates instead of overflowing.
    pub fn apply(&self, sizes: &mut Sizes) {
        for (&size, formula) in &self.0 {
            sizes[size] = match formula {
                Formula::Product(a, b) => sizes[*a].saturating_mul(sizes[*b]),
                Formula::Root(of) => sizes[*of].isqrt(),
                Formula::Fits(whole, part) => sizes[*whole].saturating_sub(1) / sizes[*part].max(1),
                Formula::Quotient(sum, divisor) => {
                    let parts = terms(sum).map(|(size, factor)| sizes[size] as i128 * i128::from(factor));
                    let reduction = parts.fold(sum.offset().into(), i128::saturating_add);
                    usize::try_from(reduction.max(0) / i128::from(*divisor)).unwrap_or(usize::MAX)
                }
            };
        }
    }

    /// The sizes read from the inputs that this one follows from, or itself.
    pub fn origins(&self, size: SizeId) -> Vec<SizeId> {
        let mut found = std::collections::BTreeSet::from([size]);
        for (derived, formula) in self.0.iter().rev() {
            match formula {
                _ if !found.remove(derived) => {}
                Formula::Product(a, b) | Formula::Fits(a, b) => found.extend([a, b]),
                Formula::Root(of) => found.extend([of]),
                Formula::Quotient(sum, _) => found.extend(terms(sum).map(|(size, _)| size)),
            }
        }
        found.into_iter().collect()
    }

    /// The extent that is `sum / divisor`, rounded down and at least 0. A new size is added to `names`.
    pub fn quotient(&mut self, names: &mut Arena<SizeId, String>, sum: Affine, divisor: i64) -> Extent {
        let (sum, divisor) = self.in_given_sizes(sum, divisor);
        if let Some(constant) = sum.as_constant() {
            return Extent::Fixed((constant.max(0) / divisor) as usize);
        }
        let whole = terms(&sum).find(|&(size, _)| {
            (sum.clone() - Affine::from(Var::Size(size)) * divisor)
                .as_constant()
                .is_some_and(|rest| (0..divisor).contains(&rest))
        });
        if let Some((size, _)) = whole {
            return Extent::Named(size);
        }
        let name =
            if divisor == 1 { sum.show(names) } else { format!("{} / {divisor}", grouped(sum.show(names))) };
        Extent::Named(self.intern(names, Formula::Quotient(sum, divisor), name))
    }

    /// The extent that is `a * b`.
    pub fn product(&mut self, names: &mut Arena<SizeId, String>, a: Extent, b: Extent) -> Extent {
        match (a.min(b), a.max(b)) {
            (Extent::Fixed(a), Extent::Fixed(b)) => Extent::Fixed(a.saturating_mul(b)),
            (Extent::Fixed(factor), other) | (other, Extent::Fixed(factor)) => {
                self.quotient(names, Affine::from(other) * factor as i64, 1)
            }
            (Extent::Named(a), Extent::Named(b)) => {
                let name = format!("{} * {}", grouped(names[a].clone()), grouped(names[b].clone()));
                Extent::Named(self.intern(names, Formula::Product(a, b), name))
            }
        }
    }

    /// A length of about the square root of a run-time one, and how many such chunks leave from 1 step to a chunk of it.
    pub(crate) fn chunks(&mut self, names: &mut Arena<SizeId, String>, whole: SizeId) -> (Extent, Extent) {
        let name = names[whole].clone();
        let length = self.intern(names, Formula::Root(whole), format!("sqrt({name})"));
        let count = self.intern(names, Formula::Fits(whole, length), format!("chunks({name})"));
        (Extent::Named(length), Extent::Named(count))
    }

    /// Replaces derived sizes by their formulas wherever rounding and the floor of 0 allow it.
    fn in_given_sizes(&self, sum: Affine, divisor: i64) -> (Affine, i64) {
        /// Leaves room to multiply two such numbers.
        const LARGEST_FACTOR: i64 = 1 << 30;
        let is_small = |sum: &Affine, divisor: i64| {
            let numbers = terms(sum).map(|(_, factor)| factor).chain([sum.offset(), divisor]);
            numbers.into_iter().all(|number| (-LARGEST_FACTOR..LARGEST_FACTOR).contains(&number))
        };
        let mut expanded = sum.clone();
        for (size, factor) in terms(&sum).filter(|_| is_small(&sum, divisor)) {
            match self.0.get(&size) {
                Some(Formula::Quotient(inner, by)) if is_small(inner, *by) => {
                    let is_alone = sum == Affine::from(Var::Size(size)) + sum.offset();
                    let never_negative = inner.offset() >= 0 && terms(inner).all(|(_, factor)| factor > 0);
                    if is_alone && (never_negative || sum.offset() < divisor) {
                        return (inner.clone() + sum.offset() * by, divisor * by);
                    } else if *by == 1 && never_negative {
                        expanded = expanded + (inner.clone() - Var::Size(size)) * factor;
                    }
                }
                _ => {}
            }
        }
        (expanded, divisor)
    }

    fn intern(&mut self, names: &mut Arena<SizeId, String>, formula: Formula, name: String) -> SizeId {
        /// Names repeat those that they are made of, so they could double at each step.
        const LONGEST_NAME: usize = 80;
        let known = self.0.iter().find(|(_, other)| **other == formula).map(|(&size, _)| size);
        let size = known.unwrap_or_else(|| {
            names.push(if name.len() > LONGEST_NAME { format!("size {}", names.len()) } else { name })
        });
        self.0.insert(size, formula);
        size
    }
}
