//! The plans that a tuner chooses among.

use std::collections::BTreeSet;

use wavefold_codegen::{Plan, rankings, typical_sizes};
use wavefold_ir::{Sizes, join};

use super::compiler::Compiler;
use super::parallel::in_parallel;
use crate::cuda::Record;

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
    /// That of each kernel alone, as it is compiled.
    kernels: Vec<String>,
}

pub(super) fn candidates(compiler: &Compiler, sizes: &Sizes) -> Vec<Candidate> {
    let Compiler { schedule, ranges, request, .. } = compiler;
    let typical = typical_sizes(schedule, sizes);
    let recurrences = rankings(schedule, ranges, request, &typical);
    let ranks = recurrences.iter().map(Vec::len).max().unwrap_or(0).min(MOST_RANKS);
    let sources_of = |plan: Plan| {
        (
            plan.cuda(),
            Vec::from_iter(
                BTreeSet::from_iter(plan.first_alike().values().copied())
                    .into_iter()
                    .map(|id| plan.cuda_of(id)),
            ),
        )
    };
    let sources =
        in_parallel(&Vec::from_iter(0..ranks), |&rank| compiler.plan(&typical, rank).map(sources_of));
    let mut candidates: Vec<Candidate> = Vec::new();
    for (rank, source) in sources.into_iter().enumerate() {
        let is_new = |(source, _): &(String, _)| candidates.iter().all(|other| other.source != *source);
        let Some((source, kernels)) = source.ok().filter(is_new) else { continue };
        let mut about = describe(&recurrences, rank);
        if candidates.iter().any(|other| other.about == about) {
            about = format!("{about} (rank {rank})");
        }
        candidates.push(Candidate { rank, about, source, kernels });
    }
    candidates.truncate(MOST_CANDIDATES);
    candidates
}

pub(super) fn compile_ahead(compiler: &Compiler, candidates: &[Candidate]) {
    let sources = BTreeSet::from_iter(candidates.iter().flat_map(|candidate| &candidate.kernels));
    in_parallel(&Vec::from_iter(sources), |source| _ = compiler.compile(source));
}

/// The candidates' kernels are in the key, so a change to the compiler voids the record.
pub(super) fn record(compiler: &Compiler, sizes: &Sizes, candidates: &[Candidate]) -> Record {
    // One plan serves every length, but which is the fastest depends on it.
    let class = sizes.values().map(|size| size.next_power_of_two());
    let mut subject = vec![
        compiler.gpu.properties().name.clone(),
        format!("{:?}", compiler.request),
        compiler.schedule.to_string(),
        join(typical_sizes(&compiler.schedule, sizes).values(), " "),
        join(class, " "),
    ];
    subject.extend(candidates.iter().map(|candidate| candidate.source.clone()));
    Record::new(subject)
}

/// A recurrence with fewer ways keeps to its last, as in the planner.
fn describe(recurrences: &[Vec<impl ToString>], rank: usize) -> String {
    let ways = recurrences.iter().filter_map(|ways| ways.get(rank).or(ways.last()));
    let mut lines: Vec<_> = ways.map(ToString::to_string).collect();
    lines.dedup();
    lines.join(" | ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_has_each_recurrences_way_without_repeats() {
        let recurrences = [vec!["a", "b", "c"], vec!["a", "d"]];
        assert_eq!([0, 1, 2].map(|rank| describe(&recurrences, rank)), ["a", "b | d", "c | d"]);
    }
}
