//! Chooses a candidate for each wavefront: that at the requested rank.
//!
//! A candidate may enclose neighbouring stages, which then get none of their own. A later stage has the first claim.

use std::collections::BTreeSet;

use wavefold_ir::Extent;
use wavefold_ir::nests::NestId;
use wavefold_ir::schedule::{Stage, Wavefront};

use super::ranking::{Entry, Ranking};
use super::rewrite::Decisions;
use crate::context::Context;
use crate::generator::is_recurrent;
use crate::plan::{Layout, Rejection};
use crate::request::Strategy;

/// What is to run one stage.
pub(super) enum Selected {
    Chosen(Choice),
    Enclosed,
    Loop { extent: Extent, body: Vec<Self> },
}

pub(super) struct Choice {
    pub wavefront: Wavefront,
    pub entry: Entry,
    pub is_rewritten: bool,
    pub rejections: Vec<Rejection>,
    pub for_short_calls: Option<ShortWay>,
}

/// What runs instead while a length is at most `longest`.
pub(super) struct ShortWay {
    pub entry: Entry,
    pub length: Extent,
    pub longest: usize,
}

/// Fails with the reason why the strategy asked for is impossible.
pub(super) fn select(
    context: &Context,
    stages: &[Stage],
    decisions: &Decisions,
) -> Result<Vec<Selected>, String> {
    let each = stages.iter().zip(rank_stages(context, stages, decisions)).map(|stage| match stage {
        (Stage::Wavefront(wavefront), Some(ranking)) => {
            choose(context, wavefront, &ranking, decisions).map(Selected::Chosen)
        }
        (Stage::Wavefront(_), None) => Ok(Selected::Enclosed),
        (stage @ Stage::Loop { extent, body }, _) => {
            let is_rewritten = stage.members().iter().any(|member| decisions.of(member.nest).is_some());
            let is_recurrence = !is_rewritten && stage.chunk(&context.schedule.nests).is_none();
            if is_recurrence && context.request.strategy == Strategy::Resident {
                return Err(refusal(
                    Layout::RESIDENT,
                    "no hyperplane orders its loops, so they run one iteration at a time",
                ));
            }
            Ok(Selected::Loop { extent: *extent, body: select(context, body, decisions)? })
        }
    });
    each.collect()
}

/// The ranking of each stage, or None for a loop and for a stage that another encloses.
pub(super) fn rank_stages(
    context: &Context,
    stages: &[Stage],
    decisions: &Decisions,
) -> Vec<Option<Ranking>> {
    let mut rankings = Vec::from_iter(stages.iter().map(|_| None));
    let (mut enclosed, mut enclosing) = (BTreeSet::<NestId>::new(), BTreeSet::new());
    for (position, stage) in stages.iter().enumerate().rev() {
        let Stage::Wavefront(wavefront) = stage else { continue };
        let first = wavefront.members[0].nest;
        if enclosed.contains(&first) {
            continue;
        }
        let mut ranking = Ranking::new(context, wavefront, |candidate| {
            candidate.encloses().iter().all(|nest| !enclosed.contains(nest) && !enclosing.contains(nest))
        });
        let claim = decisions.of(first).and_then(|decision| decision.claim.clone());
        if claim.is_some() {
            ranking = Ranking::only(claim);
        }
        if let Some(Entry { candidate, .. }) = ranking.at(rank(context, wavefront, &ranking, decisions)) {
            enclosed.extend(candidate.encloses());
            enclosing.extend((!candidate.encloses().is_empty()).then_some(first));
        }
        rankings[position] = Some(ranking);
    }
    // A stage can enclose later ones too, which have been ranked by then.
    let is_enclosed = |stage: &Stage| stage.members().iter().any(|member| enclosed.contains(&member.nest));
    stages.iter().zip(rankings).map(|(stage, ranking)| ranking.filter(|_| !is_enclosed(stage))).collect()
}

/// Whether a tuner is offered the ways of a wavefront. Parallel work that only one generator runs is not worth its trials.
pub(super) fn is_tuned(wavefront: &Wavefront, ranking: &Ranking) -> bool {
    is_recurrent(wavefront) || ranking.is_contested()
}

fn rank(context: &Context, wavefront: &Wavefront, ranking: &Ranking, decisions: &Decisions) -> usize {
    match decisions.of(wavefront.members[0].nest) {
        Some(decision) => decision.rank,
        None if is_tuned(wavefront, ranking) || context.request.strategy == Strategy::Stepped => {
            context.request.rank
        }
        None => 0,
    }
}

fn choose(
    context: &Context,
    wavefront: &Wavefront,
    ranking: &Ranking,
    decisions: &Decisions,
) -> Result<Choice, String> {
    let Some(entry) = ranking.at(rank(context, wavefront, ranking, decisions)) else {
        let refused = ranking.rejections.first().map(|Rejection { way, reason, .. }| refusal(way, reason));
        return Err(refused.unwrap_or_else(|| "no kernel for one of the model's stages fits this GPU".into()));
    };
    let decision = decisions.of(wavefront.members[0].nest);
    let mut rejections = ranking.reasons_against_others(entry);
    rejections.extend(decision.iter().flat_map(|decision| decision.rejections.clone()));
    Ok(Choice {
        wavefront: wavefront.clone(),
        entry: entry.clone(),
        is_rewritten: decision.is_some_and(|decision| decision.is_rewritten),
        rejections,
        for_short_calls: None,
    })
}

fn refusal(way: &str, reason: &str) -> String {
    format!("the model cannot run {way}: {reason}")
}

/// Every choice in some stages, with those inside their loops.
pub(super) fn choices(stages: &mut [Selected]) -> Vec<&mut Choice> {
    let each = stages.iter_mut().flat_map(|stage| match stage {
        Selected::Chosen(choice) => vec![choice],
        Selected::Enclosed => Vec::new(),
        Selected::Loop { body, .. } => choices(body),
    });
    each.collect()
}
