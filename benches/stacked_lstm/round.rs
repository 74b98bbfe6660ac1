//! One round of shapes: host work on every core, then cuDNN's timing, then ours.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use criterion::Criterion;
use rayon::prelude::*;
use wavefold_runtime::cudnn::Cudnn;

use crate::case::Case;
use crate::common::cudnn::{self, Peer, Rules};
use crate::common::machine::Machine;
use crate::common::plans::{self, Loaded, Variant};
use crate::common::reference::Reference;
use crate::row::{Outcome, Row};
use crate::shapes::Entry;
use crate::variants;

const RULES: Rules = Rules { calls: 1, budget: Duration::from_millis(30) };

/// A case with all its host work done.
struct Prepared {
    reference: Result<Reference>,
    plans: Vec<Result<Loaded>>,
}

impl Machine {
    pub fn round(&self, entries: &[Entry], criterion: &mut Criterion) -> Result<Vec<Outcome>> {
        let began = Instant::now();
        let progress = |step: &str| eprintln!("  {:5.1} s: {step}", began.elapsed().as_secs_f64());
        eprintln!("Preparing {} shapes, from {} on", entries.len(), entries[0]);
        let cases = entries.par_iter().with_max_len(1).map(|&entry| Case::new(entry, self.precision));
        let cases = cases.collect::<Result<Vec<_>>>()?;

        let family = |case: &Case| [case.entry.shape.batch, case.entry.shape.hidden];
        let compile = |cudnn: &Cudnn, case: &Case| case.job().compile(cudnn);
        let time = |cudnn: &Cudnn, case: &Case| Ok(case.job().time(cudnn, case.entry, RULES)?);
        let (prepared, peers) = cudnn::beside(self.gpu.as_ref(), &cases, family, compile, time, || {
            let prepared: Vec<_> = cases.par_iter().with_max_len(1).map(|case| self.prepare(case)).collect();
            progress("interpreted and compiled");
            prepared
        })?;
        if self.gpu.is_some() {
            progress("timed cuDNN");
        }
        let all = cases.iter().zip(prepared).zip(peers);
        all.map(|((case, prepared), peer)| self.measure(case, prepared, peer, criterion)).collect()
    }

    fn prepare(&self, case: &Case) -> Prepared {
        let strategies = variants::strategies(self.headline_only).par_iter();
        let plans =
            strategies.flat_map_iter(|&strategy| plans::load(self, &case.model, &case.inputs, strategy));
        let (reference, plans) = rayon::join(|| case.reference(), || plans.collect());
        Prepared { reference, plans }
    }

    /// A row that fails is recorded rather than fatal, so that one run shows every failure.
    fn measure(
        &self,
        case: &Case,
        prepared: Prepared,
        peer: Option<Result<Peer>>,
        criterion: &mut Criterion,
    ) -> Result<Outcome> {
        let reference = prepared.reference?;
        let peer = peer.map(|peer| check_peer(case, &reference, peer?)).transpose();
        let checked_peer = peer.as_ref().ok().and_then(Option::as_ref);

        let mut rows = Vec::new();
        for plan in prepared.plans {
            let measure = |plan: &mut Loaded| {
                plan.measure(case, &reference, checked_peer).context(plan.variant.label())
            };
            let mut tuned = None;
            rows.push(plan.and_then(|mut plan| {
                let row = measure(&mut plan)?;
                if row.variant.is_headline() {
                    plan.track(criterion, &self.device, case, row.total_ms)?;
                }
                tuned = plan.tuned(self, &case.inputs);
                Ok(row)
            }));
            rows.extend(tuned.map(|plan| measure(&mut plan?)));
        }
        match peer {
            Ok(peer) => {
                rows.extend(peer.into_iter().flat_map(|peer| peer_rows(case, &reference, peer)).map(Ok))
            }
            Err(error) => rows.push(Err(error.context("cuDNN"))),
        }

        let mut outcome = Outcome { entry: case.entry, rows: Vec::new(), failures: Vec::new() };
        let flops = case.entry.shape.flops();
        for row in rows {
            match row.and_then(|row| self.check_rate(&row.variant.label(), flops, row.total_ms).map(|()| row))
            {
                Ok(row) => outcome.rows.push(row),
                Err(error) => outcome.failures.push(format!("{}: {error:#}", case.entry)),
            }
        }
        let times = outcome.rows.iter().map(|row| format!("{} {:.4}", row.variant.label(), row.total_ms));
        eprintln!("{}, ms: {}", case.entry, times.collect::<Vec<_>>().join(", "));
        outcome.failures.iter().for_each(|failure| eprintln!("FAILED {failure}"));
        Ok(outcome)
    }
}

fn check_peer(case: &Case, reference: &Reference, peer: Peer) -> Result<Peer> {
    if case.cudnn_is_equivalent() {
        reference.check_cudnn(&peer.outputs)?;
    }
    Ok(peer)
}

fn peer_rows(case: &Case, reference: &Reference, peer: Peer) -> Vec<Row> {
    let row = |variant, total_ms, error_against_f64| Row {
        variant,
        total_ms,
        parts: None,
        error_against_f64,
        error_against_cudnn: None,
    };
    let error = case.cudnn_is_equivalent().then(|| reference.error_of(&peer.outputs));
    let standard = peer.usual(case.precision).map(|usual| row(Variant::CudnnStandard, usual.ms, error));
    let best = peer.ranking[0];
    standard.into_iter().chain([row(Variant::CudnnBest(best.name()), best.ms, None)]).collect()
}
