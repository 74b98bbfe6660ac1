//! cuDNN's packed layout: rows sorted from the longest to the shortest, and each step without those that ended.

use std::cmp::Reverse;

use super::Problem;

/// Where each row of a padded array lies once it is packed.
pub(super) struct Packing {
    /// The caller's row at each of cuDNN's.
    order: Vec<usize>,
    /// In cuDNN's order.
    pub(super) lengths: Vec<i32>,
}

impl Packing {
    pub(super) fn of(problem: &Problem) -> Self {
        Self::new(problem.lengths.unwrap_or(&vec![problem.length; problem.batch]))
    }

    fn new(lengths: &[usize]) -> Self {
        let mut order: Vec<_> = (0..lengths.len()).collect();
        order.sort_by_key(|&row| Reverse(lengths[row]));
        Self { lengths: order.iter().map(|&row| lengths[row] as i32).collect(), order }
    }

    /// The rows of a `[length, batch, _]` array that are not padding.
    pub(super) fn steps(&self) -> impl Iterator<Item = usize> {
        (0..self.lengths[0]).flat_map(move |step| {
            let running = &self.order[..self.lengths.partition_point(|&length| length > step)];
            running.iter().map(move |row| step as usize * self.order.len() + row)
        })
    }

    /// The rows of a `[layers, batch, _]` array, for any number of layers.
    pub(super) fn states(&self) -> impl Iterator<Item = usize> {
        (0..).flat_map(move |layer| self.order.iter().map(move |row| layer * self.order.len() + row))
    }
}

/// These rows of `padded`, then zeros up to its size, so that even an algorithm that ignores lengths stays inside.
pub(super) fn pack(padded: &[f32], width: usize, rows: impl Iterator<Item = usize>) -> Vec<f32> {
    let mut packed = vec![0.0; padded.len()];
    for (target, row) in packed.chunks_mut(width).zip(rows) {
        target.copy_from_slice(&padded[row * width..][..width]);
    }
    packed
}

/// Undoes [`pack`], with zeros for padding.
pub(super) fn unpack(packed: &[f32], width: usize, rows: impl Iterator<Item = usize>) -> Vec<f32> {
    let mut padded = vec![0.0; packed.len()];
    for (source, row) in packed.chunks(width).zip(rows) {
        padded[row * width..][..width].copy_from_slice(source);
    }
    padded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_sorted_and_padding_is_dropped() {
        let packing = Packing::new(&[1, 3, 2]);
        assert_eq!(packing.lengths, [3, 2, 1]);
        let padded = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0];
        let packed = pack(&padded, 1, packing.steps());
        assert_eq!(packed, [2.0, 3.0, 1.0, 5.0, 6.0, 8.0, 0.0, 0.0, 0.0]);
        assert_eq!(unpack(&packed, 1, packing.steps()), [1.0, 2.0, 3.0, 0.0, 5.0, 6.0, 0.0, 8.0, 0.0]);
        assert_eq!(pack(&padded[..6], 1, packing.states()), [2.0, 3.0, 1.0, 5.0, 6.0, 4.0]);
    }
}
