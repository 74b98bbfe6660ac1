//! Layouts over the iterations of a loop nest, counted row-major. The nest's loops end wherever some operand's do.

use wavefold_ir::Layout;

pub(super) fn laid_out(dimensions: &[(usize, usize)]) -> Layout {
    Layout { start: 0, dimensions: dimensions.into() }
}

/// Without dimensions of length 1, and with neighbours merged wherever one continues the other.
pub(super) fn merged(layout: &Layout) -> Layout {
    let mut dimensions: Vec<(usize, usize)> = Vec::new();
    for &(length, stride) in layout.dimensions.iter().filter(|&&(length, _)| length != 1) {
        match dimensions.last_mut() {
            Some(outer) if outer.1 == length.saturating_mul(stride) => *outer = (outer.0 * length, stride),
            _ => dimensions.push((length, stride)),
        }
    }
    Layout { start: layout.start, dimensions }
}

/// How many iterations each of its loops passes over, from the innermost on.
pub(super) fn cuts(layout: &Layout) -> impl Iterator<Item = usize> {
    layout.dimensions.iter().rev().scan(1, |covered, &(length, _)| {
        *covered *= length;
        Some(*covered)
    })
}

/// The loops that end at all these cuts, as the layout of their iterations. None unless each cut divides the next.
pub(super) fn loops_through(cuts: impl IntoIterator<Item = usize>) -> Option<Layout> {
    let mut cuts = Vec::from_iter(cuts.into_iter().chain([1]));
    cuts.sort_unstable();
    cuts.dedup();
    let loops = cuts
        .windows(2)
        .rev()
        .map(|pair| pair[1].is_multiple_of(pair[0]).then(|| (pair[1] / pair[0], pair[0])));
    Some(Layout { start: 0, dimensions: loops.collect::<Option<_>>()? })
}

/// The elements of a tensor that lies as `whole` does, in the order in which `taken` names them.
pub(super) fn taken_from(whole: &Layout, taken: &Layout) -> Option<Layout> {
    // A dimension that runs through several of the tensor's own is one for each.
    let mut dimensions = Vec::new();
    for &(mut length, mut stride) in merged(taken).dimensions.iter().rev() {
        for cut in cuts(whole) {
            if stride > 0 && cut > stride && cut.is_multiple_of(stride) && length.is_multiple_of(cut / stride)
            {
                dimensions.push((cut / stride, stride));
                (length, stride) = (length / (cut / stride), cut);
            }
        }
        dimensions.push((length, stride));
    }
    dimensions.reverse();
    Layout { start: taken.start, dimensions }.after(whole).as_ref().map(merged)
}

/// The numbers that it reaches, were none of them named twice by different dimensions.
pub(super) fn distinct(layout: &Layout) -> usize {
    layout.dimensions.iter().filter(|&&(_, stride)| stride != 0).map(|&(length, _)| length).product()
}

/// Row-major strides for the dimensions that `is_stored` accepts by their position, and 0 for the others.
pub(super) fn packed(layout: &Layout, is_stored: impl Fn(usize) -> bool) -> Layout {
    let (mut dimensions, mut next) = (layout.dimensions.clone(), 1);
    for (at, (length, stride)) in dimensions.iter_mut().enumerate().rev() {
        (*stride, next) = if is_stored(at) { (next, next * *length) } else { (0, next) };
    }
    Layout { start: 0, dimensions }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reshape_of_a_transposition_is_still_a_view() {
        let transposed = laid_out(&[(4, 3), (2, 12), (3, 1)]);
        for taken in [laid_out(&[(4, 6), (6, 1)]), laid_out(&[(6, 1), (5, 0), (4, 6)]), laid_out(&[(12, 1)])]
        {
            let view = taken_from(&transposed, &taken).unwrap();
            for index in 0..taken.shape().elements() {
                assert_eq!(view.position(index), transposed.position(taken.position(index)));
            }
        }
        assert_eq!(taken_from(&transposed, &laid_out(&[(4, 1)])), None);
        assert_eq!(loops_through([4, 6, 24]), None);
    }
}
