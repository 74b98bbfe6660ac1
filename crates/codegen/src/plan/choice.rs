//! The ways in which a wavefront can run, ranked by the cost models.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::rc::Rc;

use wavefold_ir::nests::NestId;
use wavefold_ir::schedule::{Schedule, Stage, Wavefront};

use super::{Alternative, Draft, Strategy, with_lengths};
use crate::fused::Fusion;
use crate::resident::{Layout, Recurrence};
use crate::stepped::{self, Variant};

/// Smaller layers gain too much from their wavefront to give it up.
const FEWEST_WEIGHTS_APART: usize = 1 << 19;
/// A layer at a time keeps its products for all steps, so it has to win clearly: the second factor is for
/// gradients, whose memory that would double.
const APART_HANDICAP: [f64; 2] = [1.12, 1.5];
/// The part of those products' trip through memory that their making and the recurrence do not hide.
const EXPOSED_TRAFFIC: f64 = 0.4;

#[derive(Clone)]
pub(crate) enum Way {
    Resident(Rc<Recurrence>, Layout),
    Stepped(Variant),
}

/// The ways of one wavefront, the fastest first, each with its time in µs.
pub(crate) struct Ways {
    pub ranked: Vec<(Way, f64)>,
    /// Why none is resident, if one could have been.
    pub obstacle: Option<String>,
}

impl Ways {
    pub fn of(draft: &Draft, wavefront: &Wavefront) -> Self {
        let (strategy, is_recurrent) = (draft.request.strategy, is_recurrent(wavefront));
        let stepped = match strategy {
            Strategy::LibraryUnfused => vec![(Variant::LibraryUnfused, 0.0)],
            Strategy::LibraryFused => vec![(Variant::LibraryFused, 0.0)],
            Strategy::Resident if is_recurrent => Vec::new(),
            _ => stepped::variants(draft, wavefront),
        };
        let mut ways = Self {
            ranked: stepped.into_iter().map(|(it, us)| (Way::Stepped(it), us)).collect(),
            obstacle: None,
        };
        if is_recurrent && matches!(strategy, Strategy::Auto | Strategy::Resident) {
            ways.obstacle = ways.add_resident(draft, wavefront).err();
        }
        ways.ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        ways
    }

    fn add_resident(&mut self, draft: &Draft, wavefront: &Wavefront) -> Result<(), String> {
        let recurrence = Rc::new(Recurrence::new(draft, wavefront)?);
        let (layouts, steps) = (recurrence.layouts(draft), recurrence.length().get(&draft.sizes));
        if layouts.is_empty() {
            return Err(recurrence.too_large());
        }
        self.ranked.extend(layouts.into_iter().map(|layout| {
            let us = layout.estimate_us(steps);
            (Way::Resident(recurrence.clone(), layout), us)
        }));
        Ok(())
    }

    pub fn best_us(&self) -> f64 {
        self.ranked.first().map_or(f64::INFINITY, |&(_, us)| us)
    }

    /// The way at a rank, or the last.
    pub fn at(&self, rank: usize) -> Option<&(Way, f64)> {
        self.ranked.get(rank).or(self.ranked.last())
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resident(_, layout) => write!(f, "resident: {}", layout.to_string().replace('\n', "; ")),
            Self::Stepped(variant) => write!(f, "stepped: {variant}"),
        }
    }
}

pub(super) fn is_recurrent(wavefront: &Wavefront) -> bool {
    wavefront.members.iter().any(|member| member.sweep.is_some())
}

/// A plan is made for calls of a typical length. If loading the weights on chip would slow much shorter calls,
/// this is the stepped variant for those, and the longest call that it should take.
pub(super) fn for_short_calls(
    draft: &Draft,
    wavefront: &Wavefront,
    layout: &Layout,
) -> Option<(Variant, usize)> {
    /// The second way is compiled and holds the weights too, which a smaller gain would not repay.
    const LEAST_GAIN_US: f64 = 2.5;
    let mut short = draft.of(draft.schedule);
    let mut variants_at = |length: usize| {
        short.sizes = with_lengths(draft.schedule, &draft.sizes, length);
        stepped::variants(&short, wavefront)
    };
    let (variant, us) = variants_at(1).into_iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    (us + LEAST_GAIN_US < layout.estimate_us(1)).then_some(())?;
    let wins = |&length: &usize| {
        variants_at(length).iter().any(|&(it, us)| it == variant && us < layout.estimate_us(length))
    };
    Some((variant, [2, 3, 4, 6, 8, 12, 16, 24, 32].into_iter().take_while(wins).last().unwrap_or(1)))
}

/// One way to run a recurrence of a schedule: as its wavefront, or a layer at a time.
struct Choice {
    is_apart: bool,
    /// Among the ways of its wavefront, or of each layer's.
    rank: usize,
    way: Way,
    us: f64,
}

/// The alternatives for each stage of the draft's schedule that is more than plain parallel work, the fastest first.
pub(super) fn alternatives(draft: &Draft) -> Vec<Vec<Alternative>> {
    let fusions = fusions(draft, &draft.schedule.run);
    let of_stage = |(position, stage): (usize, &Stage)| {
        if let Some(fusion) = fusions.get(&position) {
            let describe =
                |(shape, estimate_us)| Alternative { about: format!("fused: {shape}"), estimate_us };
            return Some(fusion.shapes(draft).into_iter().map(describe).collect());
        }
        let Stage::Wavefront(wavefront) = stage else { return None };
        is_recurrent(wavefront).then_some(())?;
        let describe = |Choice { is_apart, way, us, .. }| Alternative {
            about: format!("{}{way}", if is_apart { "a layer at a time, " } else { "" }),
            estimate_us: us,
        };
        let apart = may_go_apart(draft, wavefront).then(|| apart(draft, position)).flatten();
        Some(choices(&Ways::of(draft, wavefront), apart).into_iter().map(describe).collect())
    };
    draft.schedule.run.iter().enumerate().filter_map(of_stage).collect()
}

/// Both kinds of choice, the fastest first.
fn choices(together: &Ways, apart: Option<Vec<Choice>>) -> Vec<Choice> {
    let together = together.ranked.iter().cloned().enumerate();
    let together = together.map(|(rank, (way, us))| Choice { is_apart: false, rank, way, us });
    let mut choices: Vec<_> = together.chain(apart.into_iter().flatten()).collect();
    choices.sort_by(|a, b| a.us.total_cmp(&b.us));
    choices
}

fn may_go_apart(draft: &Draft, wavefront: &Wavefront) -> bool {
    matches!(draft.request.strategy, Strategy::Auto | Strategy::Resident)
        && is_recurrent(wavefront)
        && wavefront.members.iter().any(|member| stepped::weights(draft, member) >= FEWEST_WEIGHTS_APART)
        && Fusion::find(draft, wavefront).is_none()
}

/// The stages that run fused with their neighbours, by position. A later one has the first claim on a neighbour.
pub(super) fn fusions(draft: &Draft, stages: &[Stage]) -> BTreeMap<usize, Fusion> {
    let (mut found, mut taken) = (BTreeMap::new(), Vec::new());
    for (position, stage) in stages.iter().enumerate().rev() {
        let Stage::Wavefront(wavefront) = stage else { continue };
        let Some(fusion) = Fusion::find(draft, wavefront) else { continue };
        let nests = [&fusion.neighbours[..], &[wavefront.members[0].nest]].concat();
        if nests.iter().all(|nest| !taken.contains(nest)) {
            taken.extend(nests);
            found.insert(position, fusion);
        }
    }
    found
}

/// Only resident layers are worth the trip through memory.
fn apart(draft: &Draft, position: usize) -> Option<Vec<Choice>> {
    let separated = draft.schedule.layer_by_layer(position)?;
    let traffic_us = crate::linear::traffic_us(draft, draft.schedule, &separated.schedule)?;
    let ranges = draft.ranges.of(&separated.schedule.nests);
    let draft = &Draft { ranges: &ranges, ..draft.of(&separated.schedule) };
    let (mut parallel_us, mut layers) = (EXPOSED_TRAFFIC * traffic_us, Vec::new());
    for stage in &separated.schedule.run[separated.stages] {
        let (times, body) = match stage {
            Stage::Loop { extent, body } => (extent.get(&draft.sizes) as f64, &body[..]),
            Stage::Wavefront(_) => (1.0, std::slice::from_ref(stage)),
        };
        for stage in body {
            let Stage::Wavefront(wavefront) = stage else { return None };
            let ways = Ways::of(draft, wavefront);
            if is_recurrent(wavefront) {
                layers.push((times, ways));
            } else {
                parallel_us += times * ways.best_us();
            }
        }
    }
    let ranks = layers.iter().map(|(_, ways)| ways.ranked.len()).min()?;
    let choices = (0..ranks)
        .filter(|&rank| layers.iter().all(|(_, ways)| matches!(ways.ranked[rank].0, Way::Resident(..))));
    let choices = choices.map(|rank| {
        let us = parallel_us + layers.iter().map(|(times, ways)| times * ways.ranked[rank].1).sum::<f64>();
        Choice {
            is_apart: true,
            rank,
            way: layers[layers.len() - 1].1.ranked[rank].0.clone(),
            us: us * APART_HANDICAP[usize::from(draft.schedule.nests.is_gradient)],
        }
    });
    Some(choices.collect())
}

/// What has been settled for the recurrences that could run a layer at a time.
#[derive(Default)]
pub(super) struct Decisions {
    /// The way that each of their nests takes.
    pub ranks: HashMap<NestId, usize>,
    /// Their ways by first nest, if the schedule is still the one that those were ranked for.
    pub ways: HashMap<NestId, Ways>,
}

/// Takes apart the recurrences whose chosen way is a layer at a time.
pub(super) fn separate(draft: &Draft) -> (Option<Schedule>, Decisions) {
    let (mut best, mut decisions) = (None::<Schedule>, Decisions::default());
    // Backwards, so that the stages still to come keep their positions.
    for (position, stage) in draft.schedule.run.iter().enumerate().rev() {
        let Stage::Wavefront(wavefront) = stage else { continue };
        if !may_go_apart(draft, wavefront) {
            continue;
        }
        let ways = Ways::of(draft, wavefront);
        let choices = choices(&ways, apart(draft, position));
        let Some(choice) = choices.get(draft.request.rank).or(choices.last()) else { continue };
        decisions.ranks.extend(wavefront.members.iter().map(|member| (member.nest, choice.rank)));
        decisions.ways.insert(wavefront.members[0].nest, ways);
        if choice.is_apart {
            best = best.as_ref().unwrap_or(draft.schedule).layer_by_layer(position).map(|it| it.schedule);
        }
    }
    if best.is_some() {
        decisions.ways.clear();
    }
    (best, decisions)
}
