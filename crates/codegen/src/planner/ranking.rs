//! The one ranking: every generator's candidates for a wavefront, by their estimates.

use std::rc::Rc;

use wavefold_ir::schedule::Wavefront;

use crate::context::Context;
use crate::generator::{Candidate, Generator, Rewrite};
use crate::generators;
use crate::plan::Rejection;

/// Of two equal estimates, the earlier generator's wins. Their preludes are printed in this order too.
pub(super) const GENERATORS: &[&dyn Generator] = &[
    &generators::stepped::Stepped,
    &generators::fused::Fused,
    &generators::resident::Resident,
    &generators::linear::Linear,
    &generators::reductions::Reductions,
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
        for generator in generators {
            match generator.candidates(context, wavefront) {
                Ok(candidates) => {
                    let available = candidates.into_iter().filter(|candidate| is_available(&**candidate));
                    ranking.add(available.filter_map(|candidate| Entry::new(context, generator, candidate)));
                }
                Err(reason) => ranking.rejections.push(Rejection { way: generator.name(), reason }),
            }
        }
        if ranking.is_exclusive() {
            ranking.entries.retain(|entry| entry.candidate.is_exclusive());
            ranking.rejections.clear();
        }
        ranking
    }

    /// Of a wavefront that one generator has claimed.
    pub fn only(entry: Option<Entry>) -> Self {
        Self { entries: Vec::from_iter(entry), rejections: Vec::new() }
    }

    pub fn add(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
        self.entries.sort_by(|a, b| a.us.total_cmp(&b.us));
    }

    pub fn is_exclusive(&self) -> bool {
        self.entries.iter().any(|entry| entry.candidate.is_exclusive())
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
            Some(Rejection { way, reason: slower(best.us, chosen.us) })
        });
        self.rejections.iter().cloned().chain(slower).collect()
    }
}

pub(super) fn slower(own_us: f64, chosen_us: f64) -> String {
    format!("it would take about {own_us:.0} µs against {chosen_us:.0}")
}
