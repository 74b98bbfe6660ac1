//! Finds good layouts: from a few starts, it doubles and halves what can be chosen for as long as that gains.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::cost::estimate;
use super::layout::{Choice, DIGITS, FRAGMENT_LANES, Layout, QUAD_DIGIT, QUADS_DIGIT, WARP};
use super::placement::FEWEST_STREAMED;
use super::work::Facts;
use crate::context::{Context, points};
use crate::tile::{Axis, Operation, Tile, elements};

const MOST_THREADS: usize = 1024;
/// Longer than plans are tuned for, since a layout that only starts sooner would lose without bound.
pub(super) const JUDGED_LENGTH: usize = 512;
/// The layouts that are priced, times the values of each. It bounds the time to plan.
const EFFORT: usize = 120_000;
/// Only this many axes, those with the most work, have choices of their own.
const MOST_CHOSEN_AXES: usize = 6;
const LONGEST_INTERVAL: usize = 16;

/// One power of two in a choice.
#[derive(Clone, Copy, PartialEq)]
enum Knob {
    Digit(usize),
    Rows,
    Registers(Axis),
    Interval,
}

pub(super) struct Search<'a> {
    context: &'a Context,
    pub tile: &'a Tile,
    facts: &'a Facts,
    pub streams: bool,
    rows: usize,
    /// The most work first.
    pub axes: Vec<Axis>,
    /// For each axis, those that share a value with it.
    pub neighbours: Vec<BTreeSet<Axis>>,
    prices: BTreeMap<Choice, Price>,
}

#[derive(Clone, Copy)]
struct Price {
    /// With a penalty that leads towards what fits.
    us: f64,
    fits: bool,
}

/// The layouts that fit, the fastest first. A forward pass is given the `interval` of its checkpoints.
pub(super) fn layouts(
    context: &Context,
    tile: &Tile,
    facts: &Facts,
    interval: usize,
    most: usize,
) -> Vec<Layout> {
    let found = search(Search::new(context, tile, facts, false), interval, most);
    let has_large_inputs = tile.body.values.iter().any(|(id, value)| {
        matches!(value.op, Operation::Load(..))
            && tile.order.varies[id]
            && elements(&value.axes) >= FEWEST_STREAMED
    });
    if found.is_empty() && has_large_inputs {
        search(Search::new(context, tile, facts, true), interval, most)
    } else {
        found
    }
}

fn search(mut search: Search, interval: usize, most: usize) -> Vec<Layout> {
    let tile = search.tile;
    let interval = if tile.order.replay.is_empty() { interval } else { 4 };
    let starts =
        if tile.matmuls.is_empty() { search.starts(interval) } else { search.fragment_starts(interval) };
    if starts.is_empty() {
        return Vec::new();
    }
    let budget = (EFFORT / tile.body.values.len().max(1)).max(240) / starts.len();
    let mut ends = Vec::from_iter(starts.into_iter().map(|start| search.descend(start, budget, false)));
    ends.sort_by(|a, b| search.prices[a].us.total_cmp(&search.prices[b].us));
    search.descend(ends.swap_remove(0), 2 * budget, true);
    let mut found = Vec::from_iter(search.prices.into_iter().filter(|(_, price)| price.fits));
    found.sort_by(|a, b| a.1.us.total_cmp(&b.1.us));
    found.into_iter().take(most).map(|(choice, _)| Layout::new(tile, choice)).collect()
}

impl<'a> Search<'a> {
    fn new(context: &'a Context, tile: &'a Tile, facts: &'a Facts, streams: bool) -> Self {
        let (mut work, mut neighbours) =
            (vec![0usize; tile.axes.len()], vec![BTreeSet::new(); tile.axes.len()]);
        for (id, value) in tile.body.values.iter() {
            let own = value.loop_axes();
            let is_repeated = tile.order.varies[id] || tile.step.member.sweep.is_none();
            // The axes over which a sum is partial may share a digit with each other.
            for axis in &own {
                for other in own.iter().chain(&tile.partials.over[id]).filter(|&other| other != axis) {
                    neighbours[axis.name].insert(*other);
                    neighbours[other.name].insert(*axis);
                }
            }
            for axis in own.iter().filter(|_| is_repeated) {
                work[axis.name] = work[axis.name].saturating_add(elements(&own));
            }
        }
        let mut axes = tile.axes.clone();
        axes.sort_by_key(|axis| Reverse((work[axis.name], axis.length)));
        let (member, nests) = (&tile.step.member, &context.schedule.nests);
        let rows = points(
            member.free_axes().map(|axis| &nests.nests[member.nest].axes[axis].extent),
            &context.sizes,
        );
        Self { context, tile, facts, streams, rows, axes, neighbours, prices: BTreeMap::new() }
    }

    pub fn is_free(&self, choice: &Choice, axis: Axis, digit: usize) -> bool {
        self.neighbours[axis.name].iter().all(|other| choice.digit_of[other.name] != Some(digit))
    }

    /// Without threads and registers that nothing would use, and with whole warps.
    pub fn tidied(&self, mut choice: Choice) -> Choice {
        let fewest_lanes = if self.tile.matmuls.is_empty() { [1; DIGITS] } else { FRAGMENT_LANES };
        for (digit, fewest) in fewest_lanes.into_iter().enumerate() {
            let lengths =
                self.axes.iter().filter(|it| choice.digit_of[it.name] == Some(digit)).map(|it| it.length);
            // The rest of a warp may repeat its work, and so share the fetching among more lanes and blocks.
            let spare =
                if digit + 1 == DIGITS { WARP / choice.digits[..digit].iter().product::<usize>() } else { 1 };
            choice.digits[digit] = choice.digits[digit]
                .min(lengths.max().unwrap_or(1).next_power_of_two().max(spare))
                .max(fewest);
        }
        for axis in &self.axes {
            let threads = choice.digit_of[axis.name].map_or(1, |digit| choice.digits[digit]);
            if choice.most_registers[axis.name] >= axis.length.div_ceil(threads) {
                choice.most_registers[axis.name] = usize::MAX;
            }
        }
        let fewest = WARP.div_ceil(choice.digits.iter().product());
        choice.rows = choice.rows.min(self.rows.min(MOST_THREADS).next_power_of_two()).max(fewest);
        choice
    }

    fn price(&mut self, choice: &Choice) -> f64 {
        let price = self.prices.entry(choice.clone()).or_insert_with(|| {
            let layout = Layout::new(self.tile, choice.clone());
            let steps = if self.tile.step.member.sweep.is_some() { JUDGED_LENGTH } else { 1 };
            let estimate = estimate(self.context, self.tile, self.facts, &layout, steps);
            let fits = estimate.excess <= 1.0;
            Price { us: estimate.us * if fits { 1.0 } else { 4.0 * estimate.excess }, fits }
        });
        price.us
    }

    /// Takes each change that gains, until none does or `budget` layouts have been priced.
    fn descend(&mut self, mut best: Choice, budget: usize, reassigns: bool) -> Choice {
        let (end, mut best_us) = (self.prices.len() + budget, self.price(&best));
        let changes = self.changes(reassigns);
        let mut since_gain = 0;
        for change in changes.iter().cycle() {
            if since_gain >= changes.len() || self.prices.len() >= end {
                break;
            }
            since_gain += 1;
            while let Some(trial) = self.changed(&best, change).filter(|trial| self.price(trial) < best_us) {
                (best_us, best, since_gain) = (self.price(&trial), trial, 0);
            }
        }
        best
    }

    fn changes(&self, reassigns: bool) -> Vec<Change> {
        let chosen = self.axes.iter().copied().take(MOST_CHOSEN_AXES);
        let independent = chosen.clone().filter(|axis| self.tile.partials.is_independent[axis.name]);
        let mut knobs = Vec::from_iter((0..DIGITS).map(Knob::Digit).chain(independent.map(Knob::Registers)));
        knobs.push(Knob::Rows);
        knobs.extend((!self.tile.order.replay.is_empty()).then_some(Knob::Interval));
        let mut changes = Vec::new();
        for &knob in &knobs {
            changes.extend([true, false].map(|doubles| Change::Turn(vec![(knob, doubles)])));
        }
        for (at, &first) in knobs.iter().enumerate() {
            for &second in &knobs[at + 1..] {
                let ways = [[true, false], [false, true], [true, true], [false, false]];
                changes.extend(ways.map(|[a, b]| Change::Turn(vec![(first, a), (second, b)])));
            }
        }
        let fragments = self.tile.fragment_axes();
        changes.extend(fragments.iter().copied().map(Change::Transpose));
        for axis in chosen.filter(|axis| reassigns && !fragments.contains(axis)) {
            changes.extend((0..DIGITS).map(Some).chain([None]).map(|digit| Change::Assign(axis, digit)));
        }
        changes
    }

    fn changed(&self, from: &Choice, change: &Change) -> Option<Choice> {
        let mut choice = from.clone();
        match change {
            &Change::Assign(axis, digit) => {
                digit.is_none_or(|digit| self.is_free(from, axis, digit)).then_some(())?;
                choice.digit_of[axis.name] = digit;
            }
            &Change::Transpose(axis) => {
                let mut waiting = vec![axis];
                while let Some(axis) = waiting.pop() {
                    let digit = from.digit_of[axis.name].filter(|it| [QUAD_DIGIT, QUADS_DIGIT].contains(it));
                    if let Some(digit) = digit.filter(|_| choice.digit_of[axis.name] == digit) {
                        choice.digit_of[axis.name] = Some(QUAD_DIGIT + QUADS_DIGIT - digit);
                        waiting.extend(&self.neighbours[axis.name]);
                    }
                }
            }
            Change::Turn(turns) => {
                for &(knob, doubles) in turns {
                    let number = match knob {
                        Knob::Digit(digit) => &mut choice.digits[digit],
                        Knob::Rows => &mut choice.rows,
                        Knob::Interval => &mut choice.interval,
                        Knob::Registers(axis) => {
                            let threads = from.digit_of[axis.name].map_or(1, |digit| from.digits[digit]);
                            let most = &mut choice.most_registers[axis.name];
                            *most = axis.length.div_ceil(threads).next_power_of_two().min(*most);
                            most
                        }
                    };
                    *number =
                        if doubles { *number * 2 } else { Some(*number / 2).filter(|&half| half > 0)? };
                }
            }
        }
        let choice = self.tidied(choice);
        let threads = choice.rows * choice.digits.iter().product::<usize>();
        let is_sparse =
            self.tile.order.replay.is_empty() || (2..=LONGEST_INTERVAL).contains(&choice.interval);
        (threads <= MOST_THREADS && is_sparse && choice != *from).then_some(choice)
    }
}

enum Change {
    /// Doubles or halves each.
    Turn(Vec<(Knob, bool)>),
    Assign(Axis, Option<usize>),
    /// Swaps the two digits of fragments, for an axis and for all that must then follow.
    Transpose(Axis),
}
