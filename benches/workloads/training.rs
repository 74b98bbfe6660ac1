//! The workloads whose training step is timed.

use anyhow::Context;

use crate::catalogue::{self, Workload};
use crate::common::training::{Forward, Step, Table};
use crate::models::{self, Built};

const NAMES: [&str; 4] = ["speaker", "hydrology", "policy", "wide"];
const TABLE: Table =
    Table { name: "training", file: "workloads-training", title: "Training real networks, against cuDNN" };

pub fn steps() -> Vec<Step> {
    catalogue::all().into_iter().filter(|workload| NAMES.contains(&workload.name)).map(step).collect()
}

fn step(workload: Workload) -> Step {
    let build = move || {
        let Built { model, inputs, for_cudnn, .. } = models::build(workload)?;
        Ok(Forward { model, weights: for_cudnn.context("cuDNN has nothing like it")?.0, inputs })
    };
    Step {
        table: TABLE,
        name: workload.name.into(),
        shape: [workload.batch, workload.hidden, workload.length, workload.depth],
        flops: workload.flops(),
        has_equal_peer: workload.cudnn_is_equivalent(),
        build: Box::new(build),
    }
}
