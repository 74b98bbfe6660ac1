//! Timing work on the GPU's own clock.

use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::Gpu;
use super::context::Context;
use super::driver::{Check, Raw};
use crate::Result;

const FEWEST_SAMPLES: usize = 3;
const MOST_SAMPLES: usize = 41;

/// A timestamp that a stream takes when it gets there.
#[derive(Debug)]
pub struct Event {
    context: Context,
    raw: Raw<sys::CUevent_st>,
}

impl Event {
    /// Waits for both events, which must have been recorded, and gives the milliseconds between them.
    pub fn ms_since(&self, start: &Event) -> Result<f64> {
        let _bound = self.context.bind()?;
        let mut ms = 0.0;
        // SAFETY: both events are alive.
        unsafe {
            sys::cuEventSynchronize(self.raw.get()).check("finish the timed work")?;
            sys::cuEventSynchronize(start.raw.get()).check("finish the timed work")?;
            sys::cuEventElapsedTime_v2(&mut ms, start.raw.get(), self.raw.get()).check("read a timer")?;
        }
        Ok(f64::from(ms))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_bound) = self.context.bind() {
            // SAFETY: this was the event's only owner; the driver keeps a pending one until it completes.
            unsafe { sys::cuEventDestroy_v2(self.raw.get()) };
        }
    }
}

impl Gpu {
    /// Creates an event, not yet recorded.
    pub fn event(&self) -> Result<Event> {
        let _bound = self.context().bind()?;
        let flags = sys::CUevent_flags::CU_EVENT_DEFAULT as u32;
        // SAFETY: the context is bound.
        let raw = Raw::create(|out| unsafe { sys::cuEventCreate(out, flags) }.check("create an event"))?;
        Ok(Event { context: self.context(), raw })
    }

    /// Queues the taking of `event`'s timestamp.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.on_stream(|stream| {
            // SAFETY: the event and the stream are alive.
            unsafe { sys::cuEventRecord(event.raw.get(), stream) }.check("record an event")
        })
    }

    /// The median milliseconds of what `run` queues on this stream, each run timed alone between two events.
    ///
    /// After warming up it takes 3 samples, and up to 41 while `budget` lasts.
    pub fn median_ms(&self, budget: Duration, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
        let (start, end) = (self.event()?, self.event()?);
        median_within(budget, || {
            self.record(&start)?;
            run()?;
            self.record(&end)?;
            end.ms_since(&start)
        })
    }
}

fn median_within(budget: Duration, mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    // The first run may load code, so it is not charged; a second warms the caches if it is affordable.
    if sample()? < budget.as_secs_f64() * 1e3 {
        sample()?;
    }
    let began = Instant::now();
    let mut samples = Vec::with_capacity(MOST_SAMPLES);
    while samples.len() < FEWEST_SAMPLES || (samples.len() < MOST_SAMPLES && began.elapsed() < budget) {
        samples.push(sample()?);
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_leaves_out_the_warm_up_and_keeps_to_the_sample_limits() {
        let mut times = [900.0, 7.0, 1.0, 2.0].into_iter();
        assert_eq!(median_within(Duration::ZERO, || Ok(times.next().unwrap())).unwrap(), 2.0);
        let mut times = (1..=2 + MOST_SAMPLES).map(|ms| ms as f64);
        assert_eq!(median_within(Duration::MAX, || Ok(times.next().unwrap())).unwrap(), 23.0);
    }
}
