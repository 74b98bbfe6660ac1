//! Our rows: each plan is compiled, then checked, then timed.

use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::{Criterion, SamplingMode};
use wavefold::{Device, DeviceArrays, Strategy};

use crate::case::Case;
use crate::common::cudnn::Peer;
use crate::common::plans::Loaded;
use crate::common::reference::Reference;
use crate::row::{Parts, Row};

/// Criterion needs dozens of calls, which slower rows cannot afford.
const SLOWEST_TRACKED_MS: f64 = 20.0;

/// The strategies that can be compiled independently. Loading adds the one that `Auto` passes over.
pub fn strategies(headline_only: bool) -> &'static [Strategy] {
    if headline_only {
        &[Strategy::Auto]
    } else {
        &[Strategy::Auto, Strategy::CublasFused, Strategy::CublasUnfused]
    }
}

impl Loaded {
    /// The row of this plan, if its values are right.
    pub fn measure(&mut self, case: &Case, reference: &Reference, peer: Option<&Peer>) -> Result<Row> {
        let outputs = self.runner.run(&case.inputs)?;
        let error = reference.check(&outputs)?;
        let equal_peer = peer.filter(|_| case.cudnn_is_equivalent());
        let error_against_cudnn = equal_peer
            .map(|equal_peer| reference.check_against_cudnn(&outputs, &equal_peer.outputs))
            .transpose()?;

        let profile = self.runner.profile(&case.inputs)?;
        Ok(Row {
            variant: self.variant.clone(),
            total_ms: profile.median_ms,
            parts: Some(Parts::of(&profile)),
            error_against_f64: Some(error),
            error_against_cudnn,
        })
    }

    /// Has criterion time calls made back to back, and report any change since its last run.
    pub fn track(
        &mut self,
        criterion: &mut Criterion,
        device: &Device,
        case: &Case,
        total_ms: f64,
    ) -> Result<()> {
        if total_ms > SLOWEST_TRACKED_MS {
            return Ok(());
        }
        let (inputs, mut outputs) = (device.upload(&case.inputs)?, DeviceArrays::new());
        let mut call = |count| -> wavefold::Result<()> {
            (0..count).try_for_each(|_| self.runner.run_on_device(&inputs, &mut outputs))?;
            self.runner.finish()
        };
        call(1)?;

        let mut outcome = Ok(());
        let mut group = criterion.benchmark_group(case.entry.table.name());
        group.sampling_mode(SamplingMode::Flat).sample_size(10).nresamples(1001);
        group.warm_up_time(Duration::from_millis(1));
        group.measurement_time(Duration::from_secs_f64((total_ms * 30.0).max(10.0) / 1e3));
        group.bench_function(case.entry.shape.to_string(), |bencher| {
            bencher.iter_custom(|count| {
                let began = Instant::now();
                if let Err(error) = call(count) {
                    outcome = Err(error);
                }
                began.elapsed()
            });
        });
        group.finish();
        Ok(outcome?)
    }
}
