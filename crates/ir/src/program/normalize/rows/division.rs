//! The order and the parts in which one value is computed, given what its users demand.

use std::collections::BTreeSet;
use std::ops::Range;

use super::shapes::WIDE_PART;
use crate::program::normalize::selection::Selection;

/// A value with more parts is computed whole.
const MOST_PARTS: usize = 32;

pub(super) type Demands = BTreeSet<Selection>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Division {
    /// A permutation of the value's elements.
    pub order: Selection,
    /// Consecutive ranges of that order, which cover it.
    pub parts: Vec<Range<usize>>,
}

impl Division {
    pub fn whole(elements: usize) -> Self {
        Self::in_order(Selection::range(0..elements))
    }

    pub fn in_order(order: Selection) -> Self {
        Self { parts: std::iter::once(0..order.len()).collect(), order }
    }

    /// In one part, and in the order that makes the most demands slices.
    pub fn ordered_for(elements: usize, demands: &Demands) -> Self {
        let scattered = demands.iter().filter(|demand| demand.as_range().is_none()).take(MOST_PARTS);
        let orders = scattered.filter_map(|demand| demand.completed(elements)).map(Self::in_order);
        let misses = |it: &Self| demands.iter().filter(|demand| it.locate(demand).is_none()).count();
        [Self::whole(elements)].into_iter().chain(orders).min_by_key(misses).expect("there is one")
    }

    /// Also cut where the demands begin and end, unless that leaves many parts, or slivers where they overlap.
    pub fn cut_for(self, demands: &Demands) -> Self {
        let mut ranges = Vec::from_iter(demands.iter().filter_map(|demand| self.locate(demand)));
        ranges.retain(|range| range.len() < self.order.len());
        ranges.sort_by_key(|range| range.start);
        let overlap = ranges.windows(2).any(|pair| pair[0].end > pair[1].start);
        let cut = self.clone().cut_at(ranges.into_iter().flat_map(|range| [range.start, range.end]));
        let has_slivers = overlap && cut.parts.iter().any(|part| part.len() < WIDE_PART);
        if cut.parts.len() > self.parts.len().max(MOST_PARTS) || has_slivers { self } else { cut }
    }

    pub fn cut_at(self, cuts: impl IntoIterator<Item = usize>) -> Self {
        let old = self.parts.iter().flat_map(|part| [part.start, part.end]);
        let cuts = Vec::from_iter(BTreeSet::from_iter(old.chain(cuts)));
        Self { parts: cuts.windows(2).map(|pair| pair[0]..pair[1]).collect(), ..self }
    }

    /// Where some of the value's elements lie in its order, if they follow each other there.
    pub fn locate(&self, demand: &Selection) -> Option<Range<usize>> {
        demand.after(&self.order.inverse())?.as_range()
    }

    /// The positions of the parts that some elements are taken from: all, unless those follow each other.
    pub fn parts_for(&self, demand: &Selection) -> Range<usize> {
        self.locate(demand).map_or(0..self.parts.len(), |range| {
            self.parts.partition_point(|part| part.end <= range.start)
                ..self.parts.partition_point(|part| part.start < range.end)
        })
    }

    /// Whether some elements lie in several parts, and fill one of those only partly, as a shifted row's do.
    pub fn is_straddled_by(&self, demand: &Selection) -> bool {
        let parts = &self.parts[self.parts_for(demand)];
        let covered = parts[0].start..parts[parts.len() - 1].end;
        parts.len() > 1 && self.locate(demand).is_some_and(|range| range != covered)
    }

    /// The value's elements in one part.
    pub fn selection(&self, part: usize) -> Option<Selection> {
        Selection::range(self.parts[part].clone()).after(&self.order)
    }
}
