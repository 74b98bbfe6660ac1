//! A thread that takes one job at a time. An idle one spins for a moment, so that it can take on work that lasts only
//! microseconds, and then sleeps.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::subnormals::Underflow;
use crate::{Error, Result};

/// A thread that waits spins this often before it offers its core to others.
const SPINS: usize = 1 << 9;
/// An idle thread sleeps after this long.
const SPIN_TIME: Duration = Duration::from_micros(500);

type Job<'a> = &'a mut (dyn FnMut() + Send + 'a);

// What a mailbox holds, when it is not the address of a job that is on offer.
const IDLE: *mut () = null_mut();
const BUSY: *mut () = without_provenance_mut(1);
const ASLEEP: *mut () = without_provenance_mut(2);
const STOPPED: *mut () = without_provenance_mut(3);

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Mailbox {
    content: AtomicPtr<()>,
    /// The thread that serves it, once that has begun.
    server: OnceLock<Thread>,
}

/// Returns once `is_over` does.
#[inline]
pub(crate) fn wait_until(mut is_over: impl FnMut() -> bool) {
    let mut tries = 0_usize;
    while !is_over() {
        tries += 1;
        if tries < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

/// The means to give jobs to whichever thread serves its mailbox. That thread is released when this is dropped.
#[derive(Default)]
pub(crate) struct HelperThread {
    pub(super) mailbox: Arc<Mailbox>,
}

impl HelperThread {
    /// One with a new thread.
    pub(super) fn start() -> Result<Self> {
        let helper = Self::default();
        let mailbox = helper.mailbox.clone();
        thread::Builder::new().name("wavefold".into()).spawn(move || mailbox.serve()).map_err(|error| {
            Error::InvalidArgument(format!("cannot start a thread ({error}); ask for fewer"))
        })?;
        Ok(helper)
    }

    /// Runs `theirs` on the helper while this thread runs `ours`. If the helper has not begun by then, as when it has no
    /// core, this thread runs both.
    #[inline]
    pub fn join<A: Send, B>(
        &mut self,
        theirs: impl FnOnce() -> A + Send,
        ours: impl FnOnce() -> B,
    ) -> (A, B) {
        /// Takes the job back or waits for it, even in a panic, since it borrows from this frame.
        struct Offer<'a>(&'a AtomicPtr<()>, *mut ());
        impl Drop for Offer<'_> {
            fn drop(&mut self) {
                if self.0.load(Relaxed) == self.1 {
                    let _ = self.0.compare_exchange(self.1, IDLE, Relaxed, Relaxed);
                }
                wait_until(|| self.0.load(Acquire) != BUSY);
            }
        }
        let (mut theirs, mut outcome) = (Some(theirs), None);
        // The results must not depend on which thread runs the job.
        let underflow = Underflow::current();
        let mut work = || {
            let _mode = underflow.set();
            outcome = theirs.take().map(|theirs| catch_unwind(AssertUnwindSafe(theirs)));
        };
        let mut job: Job = &mut work;
        let offer = Offer(&self.mailbox.content, (&raw mut job).cast());
        self.mailbox.post(offer.1);
        let result = ours();
        drop(offer);
        match outcome {
            Some(outcome) => (outcome.unwrap_or_else(|panic| resume_unwind(panic)), result),
            None => (theirs.expect("a job that has no outcome has not run")(), result),
        }
    }
}

impl Drop for HelperThread {
    fn drop(&mut self) {
        self.mailbox.post(STOPPED);
    }
}

impl Mailbox {
    #[inline]
    fn post(&self, content: *mut ()) {
        if self.content.swap(content, AcqRel) == ASLEEP {
            self.server.get().expect("a thread that sleeps has begun").unpark();
        }
    }

    /// Runs jobs until its helper is dropped. Only one thread may do so.
    pub fn serve(&self) {
        self.server.set(thread::current()).expect("a mailbox has one server");
        let content = &self.content;
        loop {
            let (mut tries, mut idle_since) = (0, None);
            wait_until(|| {
                tries += 1;
                content.load(Relaxed) != IDLE
                    || tries > SPINS && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME
            });
            match content.load(Relaxed) {
                STOPPED => return,
                IDLE => drop(content.compare_exchange(IDLE, ASLEEP, Release, Relaxed)),
                ASLEEP => thread::park(),
                job if content.compare_exchange(job, BUSY, Acquire, Relaxed).is_ok() => {
                    // SAFETY: `join` offered this job, and does not touch it or return while the mailbox says busy.
                    unsafe { (*job.cast::<Job>())() };
                    content.store(IDLE, Release);
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn each_job_runs_once_whoever_takes_it() {
        let (mut helper, mut runs) = (HelperThread::start().unwrap(), 0);
        for round in 0..20_000 {
            assert_eq!(helper.join(|| std::mem::replace(&mut runs, round + 1), || round), (round, round));
        }
    }

    #[test]
    fn a_sleeping_helper_wakes_and_its_panic_reaches_the_caller() {
        let (mut helper, has_begun) = (HelperThread::start().unwrap(), AtomicBool::new(false));
        wait_until(|| helper.mailbox.content.load(Relaxed) == ASLEEP);
        let fail = || {
            has_begun.store(true, Relaxed);
            resume_unwind(Box::new(7_u8))
        };
        let join =
            AssertUnwindSafe(|| helper.join::<(), ()>(fail, || wait_until(|| has_begun.load(Relaxed))));
        assert_eq!(catch_unwind(join).unwrap_err().downcast_ref(), Some(&7_u8));
        assert_eq!(helper.join(|| 1, || 2), (1, 2));
    }
}
