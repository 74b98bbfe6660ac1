//! The plans that a tuner chooses among.

use std::panic::resume_unwind;

use wavefold_codegen::{rankings, typical_sizes};
use wavefold_ir::{Sizes, join};

use super::compiler::Compiler;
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
}

pub(super) fn candidates(compiler: &Compiler, sizes: &Sizes) -> Vec<Candidate> {
    let Compiler { schedule, ranges, request, .. } = compiler;
    let typical = typical_sizes(schedule, sizes);
    let recurrences = rankings(schedule, ranges, request, &typical);
    let ranks = recurrences.iter().map(Vec::len).max().unwrap_or(0).min(MOST_RANKS);
    let sources = in_parallel(0..ranks, |rank| compiler.plan(&typical, rank).map(|plan| plan.cuda()));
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

pub(super) fn compile_ahead(compiler: &Compiler, candidates: &[Candidate]) {
    in_parallel(candidates, |candidate| _ = compiler.compile(&candidate.source));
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
        let recurrences = [vec!["a", "b", "c"], vec!["a", "d"]];
        assert_eq!([0, 1, 2].map(|rank| describe(&recurrences, rank)), ["a", "b | d", "c | d"]);
    }
}
