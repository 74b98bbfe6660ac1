//! The plans that a tuner chooses among.

use std::panic::resume_unwind;

use wavefold_codegen::{Alternative, Request, alternatives, plan, typical_sizes};
use wavefold_ir::{Sizes, join};

use super::Executor;
use crate::Result;
use crate::cuda::{Record, compile_cached};

const MOST_CANDIDATES: usize = 8;
/// Ranks may give the same kernels, so more are planned than kept.
const MOST_RANKS: usize = 12;

/// A plan that is worth timing.
pub struct Candidate {
    /// Its place in the cost model's order.
    pub rank: usize,
    /// One line, which no other candidate has.
    pub about: String,
    source: String,
}

impl Executor {
    /// The cost model's best few plans that differ in their kernels, its favourite first.
    pub fn candidates(&self, sizes: &Sizes) -> Vec<Candidate> {
        let Self { schedule, ranges, request, .. } = self;
        let typical = typical_sizes(schedule, sizes);
        let recurrences = alternatives(schedule, ranges, request, &typical);
        let ranks = recurrences.iter().map(Vec::len).max().unwrap_or(0).min(MOST_RANKS);
        let sources = in_parallel(0..ranks, |rank| {
            plan(schedule, ranges, &Request { rank, ..request.clone() }, &typical).map(|plan| plan.cuda())
        });
        let mut candidates: Vec<Candidate> = Vec::new();
        for (rank, source) in sources.into_iter().enumerate() {
            let is_new = |source: &String| candidates.iter().all(|other| other.source != *source);
            let Some(source) = source.ok().filter(is_new) else { continue };
            let mut about = describe(&recurrences, rank);
            if candidates.iter().any(|other| other.about == about) {
                about = format!("{about} (rank {rank})");
            }
            candidates.push(Candidate { rank, about, source });
        }
        candidates.truncate(MOST_CANDIDATES);
        candidates
    }

    /// Puts the candidates' kernels in the cache. One that does not compile fails again when it is chosen.
    pub fn compile_ahead(&self, candidates: &[Candidate]) {
        let arch = &self.request.target.arch;
        in_parallel(candidates, |candidate| _ = compile_cached(&candidate.source, arch));
    }

    /// Where the winner is kept. The candidates' kernels are in the key, so a change to the compiler voids it.
    pub fn record(&self, sizes: &Sizes, candidates: &[Candidate]) -> Record {
        // One plan serves every length, but which is the fastest depends on it.
        let class = sizes.values().map(|size| size.next_power_of_two());
        let mut subject = vec![
            self.gpu.properties().name.clone(),
            format!("{:?}", self.request),
            self.schedule.to_string(),
            join(typical_sizes(&self.schedule, sizes).values(), " "),
            join(class, " "),
        ];
        subject.extend(candidates.iter().map(|candidate| candidate.source.clone()));
        Record::new(subject)
    }

    /// Loads the plan of this rank, and keeps to it for sizes like these. If that fails, the old rank stands.
    pub fn choose(&mut self, sizes: &Sizes, rank: usize) -> Result<()> {
        let typical = typical_sizes(&self.schedule, sizes);
        self.unbind();
        let chosen = self.load(typical.clone(), rank)?;
        self.loaded.retain(|loaded| loaded.tuned_for != typical);
        self.loaded.push(chosen);
        self.ranks.retain(|(other, _)| *other != typical);
        self.ranks.push((typical, rank));
        Ok(())
    }

    pub(super) fn rank_for(&self, typical: &Sizes) -> usize {
        self.ranks.iter().find(|(other, _)| other == typical).map_or(self.request.rank, |&(_, rank)| rank)
    }
}

/// A recurrence with fewer ways keeps to its last, as in the planner.
fn describe(recurrences: &[Vec<Alternative>], rank: usize) -> String {
    let ways = recurrences.iter().filter_map(|ways| ways.get(rank).or(ways.last()));
    let mut lines: Vec<_> = ways.map(|way| way.about.as_str()).collect();
    lines.dedup();
    lines.join(" | ")
}

fn in_parallel<T: Send, U: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_has_each_recurrences_way_without_repeats() {
        let way = |&about: &&str| Alternative { about: about.into(), estimate_us: 1.0 };
        let recurrences = [&["a", "b", "c"][..], &["a", "d"]].map(|ways| ways.iter().map(way).collect());
        assert_eq!([0, 1, 2].map(|rank| describe(&recurrences, rank)), ["a", "b | d", "c | d"]);
    }
}
