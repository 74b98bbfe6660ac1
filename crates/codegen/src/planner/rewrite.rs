//! The first pass: replaces each stage whose chosen way is a generator's rewrite.
//!
//! A rewrite enters its stage's ranking at the price of all its new stages, and of the memory between them:
//!
//! ```text
//! wavefront over (layer, t): h = cell(x·W, h·U)   =>   for layer: { for all t: p = x·W;  over t: h = cell(p, h·U) }
//! ```

use std::collections::HashMap;
use std::rc::Rc;

use wavefold_ir::ensure;
use wavefold_ir::nests::NestId;
use wavefold_ir::schedule::{Stage, Wavefront};

use super::memory::{room_us, traffic_us};
use super::ranking::{Entry, GENERATORS, Ranking, Rewritten, slower};
use crate::context::Context;
use crate::generator::{Claims, Generator, Rewrite, is_meant_for, is_recurrent};
use crate::plan::Rejection;

/// What this pass has settled for the nests of the stages that had a rewrite on offer.
#[derive(Default)]
pub(super) struct Decisions(HashMap<NestId, Decision>);

#[derive(Clone, Default)]
pub(super) struct Decision {
    /// Among the candidates that run its wavefront as that now stands.
    pub rank: usize,
    /// What runs it, if a generator has claimed it.
    pub claim: Option<Entry>,
    pub is_rewritten: bool,
    pub rejections: Vec<Rejection>,
}

impl Decisions {
    pub fn of(&self, nest: NestId) -> Option<&Decision> {
        self.0.get(&nest)
    }
}

pub(super) fn rewrite_stages(mut context: Context) -> (Context, Decisions) {
    let (given, mut decisions) = (context.schedule.clone(), HashMap::new());
    // Backwards, so that the stages still to come keep their positions.
    for (position, stage) in given.run.iter().enumerate().rev() {
        let Stage::Wavefront(wavefront) = stage else { continue };
        // A later stage's rewrite can claim this one, as a backward pass does its forward pass.
        if decisions.contains_key(&wavefront.members[0].nest) {
            continue;
        }
        let offers = offers(&context, wavefront, position);
        if offers.is_empty() {
            continue;
        }
        let mut ranking = Ranking::new(&context, wavefront, |_| true);
        let rejections = enter(&context, wavefront, offers, &mut ranking);
        let Some(chosen) = ranking.at(context.request.rank) else { continue };
        let better = &ranking.entries[..context.request.rank.min(ranking.entries.len() - 1)];
        let rank = match &chosen.rewritten {
            Some(rewritten) => rewritten.rank,
            None => better.iter().filter(|entry| entry.rewritten.is_none()).count(),
        };
        let decision = Decision { rank, claim: None, is_rewritten: chosen.rewritten.is_some(), rejections };
        decisions.extend(wavefront.members.iter().map(|member| (member.nest, decision.clone())));
        if let Some(Rewritten { rewrite, .. }) = &chosen.rewritten {
            context = context.rewritten(&rewrite.schedule);
            for (nest, candidate) in &rewrite.claims {
                let claim = Entry::new(&context, chosen.generator, candidate.clone());
                decisions.insert(*nest, Decision { claim, ..decision.clone() });
            }
        }
    }
    (claim_parts(context, &mut decisions), Decisions(decisions))
}

/// Lets generators claim the recurrences in loops and those that rewrites have made, where that is faster than their own candidates.
fn claim_parts(mut context: Context, decisions: &mut HashMap<NestId, Decision>) -> Context {
    let given = context.schedule.clone();
    for (_, wavefront) in repeated(&context, &given.run).into_iter().rev() {
        let [member] = &wavefront.members[..] else { continue };
        let decision = decisions.get(&member.nest).cloned().unwrap_or_default();
        let is_new = decision.is_rewritten || !member.bound.is_empty() && context.request.rank == 0;
        if !is_new || !is_recurrent(wavefront) || decision.rank > 0 || decision.claim.is_some() {
            continue;
        }
        let mut asked = GENERATORS.iter().filter(|&&it| is_meant_for(it, &context, wavefront));
        let offer = asked.find_map(|&it| Some((it, it.claims(&context, member)?)));
        let Some((generator, Claims { schedule, claims })) = offer else { continue };
        let claimed = context.rewritten(&schedule);
        let is_free = claims.iter().all(|(nest, _)| decisions.get(nest).is_none_or(|it| it.claim.is_none()));
        let own_us = claims[0].1.estimate_us(&claimed).unwrap_or(f64::INFINITY);
        if is_free && own_us < Ranking::new(&context, wavefront, |_| true).best_us() {
            for (nest, candidate) in claims {
                decisions.insert(
                    nest,
                    Decision { claim: Entry::new(&claimed, generator, candidate), ..decision.clone() },
                );
            }
            context = claimed;
        }
    }
    context
}

/// A rewrite, with whose it is.
pub(super) struct OfferedRewrite {
    generator: &'static dyn Generator,
    rewrite: Rc<Rewrite>,
}

pub(super) fn offers(context: &Context, wavefront: &Wavefront, position: usize) -> Vec<OfferedRewrite> {
    let offer = |&generator: &&'static dyn Generator| {
        is_meant_for(generator, context, wavefront).then_some(())?;
        let rewrite = generator.rewrite(context, wavefront, position)?;
        // One that gains with the length takes several steps at once.
        (!context.request.is_step_by_step || rewrite.judged_length.is_none()).then_some(())?;
        // One wavefront in place of one would only repeat the ranking, unless its generator claims it.
        let is_same = matches!(rewrite.schedule.run[rewrite.stages.clone()], [Stage::Wavefront(_)]);
        (!is_same || !rewrite.claims.is_empty())
            .then(|| OfferedRewrite { generator, rewrite: rewrite.into() })
    };
    GENERATORS.iter().filter_map(offer).collect()
}

/// Enters rewrites into a wavefront's ranking, and says why any stay out or cannot win.
pub(super) fn enter(
    context: &Context,
    wavefront: &Wavefront,
    mut offers: Vec<OfferedRewrite>,
    ranking: &mut Ranking,
) -> Vec<Rejection> {
    let mut rejections = Vec::new();
    // One that is judged at a length of its own is placed relative to all the others, so those come last.
    offers.sort_by_key(|offer| offer.rewrite.judged_length);
    for offer in offers {
        let outcome = match offer.rewrite.judged_length {
            None => offer.entries(context, wavefront).map(|entries| ranking.add(entries)),
            Some(length) => offer.enter_as_at(length, context, wavefront, ranking),
        };
        rejections.extend(outcome.err().map(|reason| Rejection {
            way: offer.rewrite.name,
            reason,
            is_refusal: false,
        }));
    }
    rejections
}

impl OfferedRewrite {
    /// Ranks it as far ahead of the best entry, or behind it, as it would be at a length. Fails if that is behind.
    fn enter_as_at(
        &self,
        length: usize,
        context: &Context,
        wavefront: &Wavefront,
        ranking: &mut Ranking,
    ) -> Result<(), String> {
        let context = context.at_length(length);
        let own = self.entries(&context, wavefront)?.swap_remove(0);
        let (own_us, rival_us) = ranking.add_as_in(&Ranking::new(&context, wavefront, |_| true), own);
        ensure!(own_us < rival_us, "for {length} steps, {}", slower(own_us, rival_us));
        Ok(())
    }

    /// One for each rank at which the generator runs all the new recurrences, the fastest first. There is at least one.
    fn entries(&self, before: &Context, wavefront: &Wavefront) -> Result<Vec<Entry>, String> {
        let Self { generator, rewrite } = self;
        let traffic_us = traffic_us(before, &rewrite.schedule).ok_or("it would store too much")?;
        let context = before.rewritten(&rewrite.schedule);
        let (mut once_us, mut recurrences) = (rewrite.exposed_traffic * traffic_us, Vec::new());
        // A rewrite that is judged at a length of its own is a different algorithm, not a trade of room for time.
        if rewrite.judged_length.is_none() {
            once_us += room_us(before, &context, wavefront);
        }
        for (times, wavefront) in repeated(&context, &rewrite.schedule.run[rewrite.stages.clone()]) {
            let ranking = self.ranking(&context, wavefront);
            if is_recurrent(wavefront) {
                recurrences.push((times, ranking.entries));
            } else {
                once_us += times * ranking.best_us();
            }
        }
        let entry = |rank: usize| {
            let (mut us, mut last) = (0.0, None);
            for (times, entries) in &recurrences {
                let own = Some(&entries[rank]).filter(|entry| entry.generator.name() == generator.name());
                (own.is_some() || generator.shares_its_rewrite()).then_some(())?;
                (us, last) = (us + times * entries[rank].us, own.or(last));
            }
            let rewritten = Some(Rewritten { rewrite: rewrite.clone(), rank });
            Some(Entry { us: once_us + us, rewritten, ..last?.clone() })
        };
        let ranks = recurrences.iter().map(|(_, entries)| entries.len()).min().unwrap_or(0);
        let entries: Vec<_> = (0..ranks).filter_map(entry).collect();
        if entries.is_empty() {
            Err(format!("its parts would not be {}", generator.name()))
        } else {
            Ok(entries)
        }
    }

    /// Of one of the new stages on its own.
    fn ranking(&self, context: &Context, wavefront: &Wavefront) -> Ranking {
        match self.rewrite.claims.iter().find(|(nest, _)| *nest == wavefront.members[0].nest) {
            Some((_, claim)) => Ranking::only(Entry::new(context, self.generator, claim.clone())),
            None => Ranking::new(context, wavefront, |candidate| candidate.encloses().is_empty()),
        }
    }
}

/// Every wavefront in some stages, with how often it runs.
fn repeated<'s>(context: &Context, stages: &'s [Stage]) -> Vec<(f64, &'s Wavefront)> {
    let each = stages.iter().flat_map(|stage| match stage {
        Stage::Wavefront(wavefront) => vec![(1.0, wavefront)],
        Stage::Loop { extent, body } => {
            let iterations = extent.get(&context.sizes) as f64;
            repeated(context, body).into_iter().map(|(times, inner)| (iterations * times, inner)).collect()
        }
    });
    each.collect()
}
