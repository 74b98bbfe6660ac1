//! The values that an index takes within a nest.

use std::ops::RangeInclusive;

use wavefold_ir::{Affine, Extent, Sizes, Var};

/// Bounds on a function in a nest with these extents. Without `sizes`, they must be the same in every call.
pub(super) fn range(
    function: &Affine,
    extents: &[Extent],
    sizes: Option<&Sizes>,
) -> Option<RangeInclusive<i64>> {
    let length = |extent: Extent| match extent {
        Extent::Fixed(length) => Some(length as i64),
        Extent::Named(size) => Some(sizes?[size] as i64),
    };
    let scaled = |range: RangeInclusive<i64>, factor: i64| {
        let [a, b] = [range.start().checked_mul(factor)?, range.end().checked_mul(factor)?];
        Some(a.min(b)..=a.max(b))
    };
    function.terms().try_fold(function.offset()..=function.offset(), |sum, (var, factor)| {
        let own = match *var {
            Var::Axis(axis) => 0..=length(extents[axis])? - 1,
            Var::Size(size) => length(Extent::Named(size)).map(|value| value..=value)?,
            Var::Multiple(ref inner, size) => {
                scaled(range(inner, extents, sizes)?, length(Extent::Named(size))?)?
            }
            Var::Remainder(_, divisor) => 0..=length(divisor)?.max(1) - 1,
            Var::Quotient(ref inner, divisor) => {
                let (inner, divisor) = (range(inner, extents, sizes)?, length(divisor)?.max(1));
                inner.start().div_euclid(divisor)..=inner.end().div_euclid(divisor)
            }
            Var::LookedUp => return None,
        };
        let own = scaled(own, factor)?;
        Some(sum.start().checked_add(*own.start())?..=sum.end().checked_add(*own.end())?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_holds_every_value_and_needs_the_sizes_that_it_depends_on() {
        let mut sizes = Sizes::default();
        let width = Extent::Named(sizes.push(5));
        let (extents, [row, column]) = ([Extent::Fixed(3), width], [0, 1].map(Affine::axis));
        let flat = row.clone().times(width) + column.clone();
        for (function, bounds) in [
            (Affine::from(width) - column, 1..=5),
            (flat.clone().divided(Extent::Fixed(4)).0, 0..=3),
            (flat.divided(width).1 * -2, -8..=0),
        ] {
            assert_eq!(range(&function, &extents, Some(&sizes)), Some(bounds));
            assert_eq!(range(&function, &extents, None), None);
        }
        assert_eq!(range(&(row * 2 - 1), &extents, None), Some(-1..=3));
    }
}
