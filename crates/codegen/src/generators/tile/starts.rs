//! The layouts that a search starts from.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::layout::{Choice, DIGITS, QUAD_DIGIT, QUADS_DIGIT, WARP};
use super::search::Search;
use crate::tile::{Axis, elements, two_colours};

impl Search<'_> {
    /// The axes of the largest value take the digits, with each of the two longest as the lowest.
    pub fn starts(&self, interval: usize) -> Vec<Choice> {
        let loops = self
            .tile
            .body
            .values
            .iter()
            .filter(|(id, _)| self.tile.order.varies[*id] || self.tile.step.member.sweep.is_none());
        let mut largest =
            loops.map(|(_, value)| value.loop_axes()).max_by_key(|axes| elements(axes)).unwrap_or_default();
        largest.sort_by_key(|axis| Reverse(axis.length));
        let mut orders = vec![largest.clone()];
        if largest.len() > 1 {
            orders.push_mut(largest).swap(0, 1);
        }
        let starts = orders
            .iter()
            .flat_map(|order| [[8, 16, 1], [2, 2, 1]].map(|digits| self.start(order, digits, interval)));
        let starts = starts.chain([self.start(&orders[0][..orders[0].len().min(2)], [1, 1, WARP], interval)]);
        Vec::from_iter(BTreeSet::from_iter(starts))
    }

    /// Fragment axes that meet lie in different places. Each such set may lie either way round.
    pub fn fragment_starts(&self, interval: usize) -> Vec<Choice> {
        let all = self.tile.fragment_axes();
        let fragments = Vec::from_iter(self.axes.iter().copied().filter(|axis| all.contains(axis)));
        let Some(colours) = two_colours(&fragments, |a, b| self.neighbours[a.name].contains(&b)) else {
            return Vec::new();
        };
        let start = |digits, leaders_are_across: bool| {
            let mut choice = self.blank(digits, interval);
            for (axis, colour) in &colours {
                let is_across = colour.is_like_leader == leaders_are_across;
                choice.digit_of[axis.name] = Some(if is_across { QUADS_DIGIT } else { QUAD_DIGIT });
            }
            for &axis in self.axes.iter().filter(|axis| !all.contains(axis)) {
                let is_batch = fragments.iter().any(|it| self.neighbours[axis.name].contains(it));
                if is_batch && self.tile.partials.is_independent[axis.name] {
                    choice.most_registers[axis.name] = 1;
                }
                let mut digits = [QUADS_DIGIT, QUAD_DIGIT, DIGITS - 1].into_iter();
                choice.digit_of[axis.name] = digits.find(|&digit| self.is_free(&choice, axis, digit));
            }
            self.tidied(choice)
        };
        let each = [[4, 16, 1], [8, 32, 1]].into_iter().flat_map(|it| [start(it, true), start(it, false)]);
        Vec::from_iter(BTreeSet::from_iter(each))
    }

    fn blank(&self, digits: [usize; DIGITS], interval: usize) -> Choice {
        let count = self.axes.len();
        Choice {
            digits,
            rows: 1,
            digit_of: vec![None; count],
            most_registers: vec![usize::MAX; count],
            interval,
            streams: self.streams,
        }
    }

    fn start(&self, largest: &[Axis], digits: [usize; DIGITS], interval: usize) -> Choice {
        let mut choice = self.blank(digits, interval);
        for (at, axis) in largest.iter().enumerate() {
            choice.digit_of[axis.name] = (at < DIGITS).then_some(at);
            if self.tile.partials.is_independent[axis.name] {
                choice.most_registers[axis.name] = if at < 2 && largest.len() > 1 { 4 } else { 1 };
            }
        }
        for &axis in self.axes.iter().filter(|axis| !largest.contains(axis)) {
            // A digit that suits an axis of about this length suits this one.
            let unlikeness =
                |&digit: &usize| largest.get(digit).map(|it| it.length.ilog2().abs_diff(axis.length.ilog2()));
            let free = (0..DIGITS.min(largest.len())).filter(|&digit| self.is_free(&choice, axis, digit));
            let best = free.min_by_key(unlikeness);
            choice.digit_of[axis.name] = best.filter(|digit| axis.length > 4 || unlikeness(digit) == Some(0));
        }
        self.tidied(choice)
    }
}
