//! One round of workloads: host work on every core, then cuDNN's timing, then the rest, one thing at a time.

use std::time::Instant;

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::case::Case;
use crate::catalogue::Workload;
use crate::common::cudnn::{Job, in_turns};
use crate::common::flags::guarded;
use crate::common::machine::Machine;
use crate::common::plans::{Loaded, Variant};
use crate::copy;
use crate::cudnn::{Chain, Timed};
use crate::models::{self, Built};
use crate::row::{Outcome, Row};

/// A case with all its host work done.
type Prepared = Result<(Case, Vec<Result<Loaded>>)>;

pub fn run(machine: &Machine, workloads: &[Workload]) -> Vec<Outcome> {
    let began = Instant::now();
    let progress = |step: &str| eprintln!("  {:5.1} s: {step}", began.elapsed().as_secs_f64());
    eprintln!("Preparing {} workloads, from {} on", workloads.len(), workloads[0]);
    let built: Vec<_> =
        workloads.par_iter().with_max_len(1).map(|&workload| guarded(|| models::build(workload))).collect();
    let chain = |(&workload, built): (&Workload, &Result<Built>)| {
        let (weights, inputs) = built.as_ref().ok()?.for_cudnn.clone().filter(|_| workload.faces_cudnn())?;
        Some(Chain { workload, whole: Job { weights, inputs, precision: machine.precision } })
    };
    let (indices, chains): (Vec<_>, Vec<_>) = workloads
        .iter()
        .zip(&built)
        .map(chain)
        .enumerate()
        .filter_map(|(index, chain)| Some((index, chain?)))
        .unzip();

    let host_work = || {
        let all = workloads.par_iter().zip(built).with_max_len(1);
        let prepared: Vec<_> = all.map(|(&workload, built)| prepare(machine, workload, built)).collect();
        progress("interpreted and compiled");
        prepared
    };
    let mut peers: Vec<_> = workloads.iter().map(|_| None).collect();
    let prepared = match &machine.gpu {
        None => host_work(),
        Some(gpu) => {
            let (prepared, timed) =
                in_turns(gpu, &chains, |cudnn, chain, turn| guarded(|| chain.time(cudnn, turn)), host_work);
            indices.into_iter().zip(timed).for_each(|(index, timed)| peers[index] = Some(timed.flatten()));
            progress("timed cuDNN");
            prepared
        }
    };
    let all = workloads.iter().zip(prepared).zip(peers);
    all.map(|((&workload, (ours, rival)), peer)| measure(machine, workload, ours, rival, peer)).collect()
}

/// The workload, and any rival with its label.
fn prepare(
    machine: &Machine,
    workload: Workload,
    built: Result<Built>,
) -> (Prepared, Option<(Prepared, &'static str)>) {
    let rival = |(rival, label)| {
        let machine = Machine { headline_only: true, tunes: false, ..machine.clone() };
        (guarded(|| Case::prepare(&machine, rival, &models::build(rival)?)), label)
    };
    rayon::join(|| guarded(|| Case::prepare(machine, workload, &built?)), || workload.rival().map(rival))
}

/// A row that fails is recorded rather than fatal, so that one run shows every failure.
fn measure(
    machine: &Machine,
    workload: Workload,
    ours: Prepared,
    rival: Option<(Prepared, &str)>,
    cudnn: Option<Result<Timed>>,
) -> Outcome {
    let reference = ours.as_ref().ok().and_then(|(case, _)| case.reference.as_ref());
    let reference = reference.filter(|_| workload.cudnn_is_equivalent());
    let cudnn = cudnn.map(|timed| {
        let timed = timed?;
        let error = reference.map(|reference| reference.check_cudnn(&timed.outputs)).transpose()?;
        anyhow::Ok((timed, error))
    });
    let equal_peer = match &cudnn {
        Some(Ok((timed, Some(_)))) => Some(&timed.outputs),
        _ => None,
    };

    let rows_of = |prepared: Prepared, equal_peer| -> Vec<_> {
        let (case, plans) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return vec![Err(error)],
        };
        let measure = |plan: &mut Loaded| {
            let label = plan.variant.label();
            guarded(|| case.measure(machine, plan, equal_peer)).context(label)
        };
        let mut groups = Vec::new();
        for plan in plans {
            let mut tuned = None;
            groups.push(plan.and_then(|mut plan| {
                let rows = measure(&mut plan)?;
                tuned = guarded(|| plan.tuned(machine, &case.inputs_of_a_call()).transpose()).transpose();
                Ok(rows)
            }));
            groups.extend(tuned.map(|plan| measure(&mut plan?)));
        }
        groups
    };
    let mut groups = rows_of(ours, equal_peer);
    if let Some((rival, label)) = rival {
        let as_peer = |row: Row| Row {
            label: format!("{label}: {}", row.label),
            is_chosen: false,
            is_peer: true,
            ..row
        };
        let rows = rows_of(rival, None).into_iter();
        groups
            .extend(rows.map(|rows| Ok(rows.context(label.to_owned())?.into_iter().map(as_peer).collect())));
    }
    groups
        .extend(cudnn.map(|checked| checked.map(|(timed, error)| cudnn_rows(timed, error)).context("cuDNN")));
    if let Some(gpu) = machine.gpu.as_ref().filter(|_| workload.faces_a_copy()) {
        // Two gates and the output.
        let ms = copy::median_ms(gpu, 3 * workload.batch * workload.length * workload.hidden);
        groups.push(
            ms.map(|ms| vec![peer_row("copy of gates and output".into(), ms, None)]).context("the copy"),
        );
    }

    let mut outcome = Outcome { workload, rows: Vec::new(), failures: Vec::new() };
    let is_possible = |row: &Row| machine.check_rate(&row.label, workload.flops(), row.ms);
    for rows in groups {
        match rows.and_then(|rows| rows.iter().try_for_each(is_possible).map(|()| rows)) {
            Ok(rows) => outcome.rows.extend(rows),
            Err(error) => outcome.failures.push(format!("{workload}: {error:#}")),
        }
    }
    let times: Vec<_> = outcome.rows.iter().map(|row| format!("{} {:.4}", row.label, row.ms)).collect();
    eprintln!("{workload}, ms: {}", times.join(", "));
    outcome.failures.iter().for_each(|failure| eprintln!("FAILED {failure}"));
    outcome
}

fn cudnn_rows(timed: Timed, error: Option<f64>) -> Vec<Row> {
    let standard = timed.standard_ms.map(|ms| peer_row(Variant::CudnnStandard.label(), ms, error));
    let best = peer_row(
        Variant::CudnnBest(timed.winner).label(),
        timed.best_ms,
        error.filter(|_| standard.is_none()),
    );
    standard.into_iter().chain([best]).collect()
}

fn peer_row(label: String, ms: f64, error_against_f64: Option<f64>) -> Row {
    Row { label, ms, is_peer: true, error_against_f64, ..Row::default() }
}
