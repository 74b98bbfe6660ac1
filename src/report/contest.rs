//! The same call, timed in each way that its device can run it.

use std::thread::available_parallelism;

use super::Subject;
use crate::{Arrays, Options, Profile, Result, Strategy};

/// One way to run the call.
pub(super) struct Entrant {
    pub name: String,
    pub side: Side,
    /// Or why it did not run.
    pub timing: Result<Timing, String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    /// The way that the rest of the page describes.
    Profiled,
    Alternative,
    Peer,
}

pub(super) struct Timing {
    pub ms: f64,
    /// The relative L2 distance of its outputs from those of the profiled way.
    pub difference: f64,
}

/// Every strategy on a GPU, and on the CPU every doubling of the threads.
pub(super) fn hold(subject: &Subject, profile: &Profile, outputs: &Arrays) -> Vec<Entrant> {
    let options = subject.options;
    let (ways, profiled): (Vec<_>, _) = if subject.device.is_gpu() {
        let way = |&strategy: &Strategy| (strategy.to_string(), options.clone().strategy(strategy));
        (Strategy::ALL.iter().map(way).collect(), options.clone())
    } else {
        let most = threads(options);
        let counts = (0..usize::BITS).map(|doublings| 1 << doublings).take_while(|&count| count < most);
        let way = |count| (show_threads(count), options.clone().threads(count));
        (counts.chain([most]).map(way).collect(), options.clone().threads(most))
    };
    let enter = |(name, options)| match options == profiled {
        true => Entrant {
            name,
            side: Side::Profiled,
            timing: Ok(Timing { ms: profile.median_ms, difference: 0.0 }),
        },
        false => {
            let timing = time(subject, &options, outputs).map_err(|error| error.to_string());
            Entrant { name, side: Side::Alternative, timing }
        }
    };
    ways.into_iter().map(enter).collect()
}

fn time(subject: &Subject, options: &Options, outputs: &Arrays) -> Result<Timing> {
    let mut runner = subject.model.load(subject.device, options)?;
    let difference = runner.run(subject.inputs)?.relative_error(outputs);
    Ok(Timing { ms: runner.median_ms(&subject.device.upload(subject.inputs)?)?, difference })
}

/// The most threads that a call on the CPU uses.
pub(super) fn threads(options: &Options) -> usize {
    if options.threads == 0 { available_parallelism().map_or(1, usize::from) } else { options.threads }
}

pub(super) fn show_threads(count: usize) -> String {
    format!("{count} thread{}", if count == 1 { "" } else { "s" })
}
