//! The one ranking: every generator's candidates for a wavefront, by their estimates.

use std::collections::BTreeSet;
use std::rc::Rc;

use wavefold_ir::schedule::{Stage, Wavefront};

use super::memory::apart_us;
use crate::context::Context;
use crate::generator::{Candidate, Generator, Rewrite, is_meant_for};
use crate::generators;
use crate::plan::Rejection;

/// Of two equal estimates, the earlier generator's wins. Their preludes are printed in this order too.
pub(super) const GENERATORS: &[&dyn Generator] = &[
    &generators::stepped::Stepped,
    &generators::fused::Fused,
    &generators::resident::Resident,
    &generators::linear::Linear,
    &generators::reductions::Reductions,
    &generators::tile::Tiled,
    &generators::chunked::Chunked,
    &generators::persistent::Persistent,
];

/// One way to run a wavefront.
#[derive(Clone)]
pub(super) struct Entry {
    pub generator: &'static dyn Generator,
    /// After a rewrite, that of the last new recurrence.
    pub candidate: Rc<dyn Candidate>,
    pub rewritten: Option<Rewritten>,
    pub us: f64,
}

/// A rewrite, and the rank that each of its recurrences then takes.
#[derive(Clone)]
pub(super) struct Rewritten {
    pub rewrite: Rc<Rewrite>,
    pub rank: usize,
}

#[derive(Default)]
pub(super) struct Ranking {
    /// The fastest first.
    pub entries: Vec<Entry>,
    /// Why some ways have no entry.
    pub rejections: Vec<Rejection>,
    /// The time of all the stages that some candidate encloses, which every estimate covers.
    neighbours_us: f64,
}

impl Entry {
    /// None if the candidate does not fit.
    pub fn new(
        context: &Context,
        generator: &'static dyn Generator,
        candidate: Rc<dyn Candidate>,
    ) -> Option<Self> {
        Some(Self { generator, us: candidate.estimate_us(context)?, candidate, rewritten: None })
    }
}

impl Ranking {
    /// Of the candidates that run the wavefront as it stands, and that `is_available` admits.
    pub fn new(
        context: &Context,
        wavefront: &Wavefront,
        is_available: impl Fn(&dyn Candidate) -> bool,
    ) -> Self {
        Self::among(GENERATORS.iter().copied(), context, wavefront, is_available)
    }

    /// The same for some of the generators.
    pub fn among(
        generators: impl Iterator<Item = &'static dyn Generator>,
        context: &Context,
        wavefront: &Wavefront,
        is_available: impl Fn(&dyn Candidate) -> bool,
    ) -> Self {
        let mut ranking = Self::default();
        for generator in generators.filter(|&it| is_meant_for(it, context, wavefront)) {
            match generator.candidates(context, wavefront) {
                Ok(candidates) => {
                    let available = candidates.into_iter().filter(|candidate| is_available(&**candidate));
                    ranking.entries.extend(available.filter_map(|it| Entry::new(context, generator, it)));
                }
                Err(reason) => {
                    ranking.rejections.push(Rejection { way: generator.name(), reason, is_refusal: true })
                }
            }
        }
        ranking.charge_for_neighbours(context);
        ranking
    }

    /// Of a wavefront that one generator has claimed.
    pub fn only(entry: Option<Entry>) -> Self {
        Self { entries: Vec::from_iter(entry), ..Self::default() }
    }

    /// Adds entries that enclose no other stage.
    pub fn add(&mut self, entries: impl IntoIterator<Item = Entry>) {
        let neighbours_us = self.neighbours_us;
        self.entries.extend(entries.into_iter().map(|entry| Entry { us: entry.us + neighbours_us, ..entry }));
        self.sort();
    }

    /// Adds an entry as far ahead of the best, or behind it, as it is in the ranking for other sizes.
    /// Returns its time there and its rival's.
    pub fn add_as_in(&mut self, other: &Self, entry: Entry) -> (f64, f64) {
        let (own_us, rival_us) = (entry.us + other.neighbours_us, other.best_us());
        self.entries.push(Entry { us: self.best_us() * own_us / rival_us, ..entry });
        self.sort();
        (own_us, rival_us)
    }

    fn sort(&mut self) {
        self.entries.sort_by(|a, b| a.us.total_cmp(&b.us));
    }

    /// Makes the estimates cover the same work: a stage that some candidate encloses is charged to those that do not.
    fn charge_for_neighbours(&mut self, context: &Context) {
        let enclosed =
            BTreeSet::from_iter(self.entries.iter().flat_map(|it| it.candidate.encloses()).copied());
        for stage in context.schedule.run.iter().filter(|_| !enclosed.is_empty()) {
            let Stage::Wavefront(neighbour) = stage else { continue };
            let nest = neighbour.members[0].nest;
            if enclosed.contains(&nest) {
                let alone = Self::new(context, neighbour, |candidate| candidate.encloses().is_empty());
                let us = alone.best_us() + apart_us(context, neighbour);
                let others =
                    self.entries.iter_mut().filter(|entry| !entry.candidate.encloses().contains(&nest));
                others.for_each(|entry| entry.us += us);
                self.neighbours_us += us;
            }
        }
        self.sort();
    }

    /// Whether it has candidates of several generators.
    pub fn is_contested(&self) -> bool {
        self.entries.windows(2).any(|pair| pair[0].generator.name() != pair[1].generator.name())
    }

    pub fn best_us(&self) -> f64 {
        self.entries.first().map_or(f64::INFINITY, |entry| entry.us)
    }

    /// The entry at a rank, or the last.
    pub fn at(&self, rank: usize) -> Option<&Entry> {
        self.entries.get(rank).or(self.entries.last())
    }

    /// For each other generator that was considered, why it does not run the wavefront.
    pub fn reasons_against_others(&self, chosen: &Entry) -> Vec<Rejection> {
        let others = GENERATORS.iter().map(|it| it.name()).filter(|&name| name != chosen.generator.name());
        let slower = others.filter_map(|way| {
            let best = self.entries.iter().find(|entry| entry.generator.name() == way)?;
            Some(Rejection { way, reason: slower(best.us, chosen.us), is_refusal: false })
        });
        self.rejections.iter().cloned().chain(slower).collect()
    }
}

pub(super) fn slower(own_us: f64, chosen_us: f64) -> String {
    format!("it would take about {own_us:.0} µs against {chosen_us:.0}")
}
