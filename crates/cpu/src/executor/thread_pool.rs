//! Threads that outlive a call. An idle one spins for a moment, so that it can take on work that lasts only
//! microseconds, and then sleeps.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};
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
struct Mailbox(AtomicPtr<()>);

/// Returns once `is_over` does.
#[inline]
pub(crate) fn wait_until(mut is_over: impl FnMut() -> bool) {
    let mut tries = 0_usize;
    while !is_over() {
        tries += 1;
        if tries < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

/// A thread that takes one job at a time.
pub(crate) struct HelperThread {
    mailbox: Arc<Mailbox>,
    thread: Thread,
    /// Threads do not survive a fork.
    process: u32,
}

impl HelperThread {
    fn start() -> Result<Self> {
        let mailbox = Arc::<Mailbox>::default();
        let theirs = mailbox.clone();
        let handle = thread::Builder::new().name("wavefold".into()).spawn(move || serve(&theirs.0));
        let handle = handle.map_err(|error| {
            Error::InvalidArgument(format!("cannot start a thread ({error}); ask for fewer"))
        })?;
        Ok(Self { mailbox, thread: handle.thread().clone(), process: std::process::id() })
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
        let offer = Offer(&self.mailbox.0, (&raw mut job).cast());
        if offer.0.swap(offer.1, AcqRel) == ASLEEP {
            self.thread.unpark();
        }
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
        self.mailbox.0.store(STOPPED, Release);
        self.thread.unpark();
    }
}

fn serve(mailbox: &AtomicPtr<()>) {
    loop {
        let (mut tries, mut idle_since) = (0, None);
        wait_until(|| {
            tries += 1;
            mailbox.load(Relaxed) != IDLE
                || tries > SPINS && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME
        });
        match mailbox.load(Relaxed) {
            STOPPED => return,
            IDLE => drop(mailbox.compare_exchange(IDLE, ASLEEP, Relaxed, Relaxed)),
            ASLEEP => thread::park(),
            job if mailbox.compare_exchange(job, BUSY, Acquire, Relaxed).is_ok() => {
                // SAFETY: `join` offered this job, and does not touch it or return while the mailbox says busy.
                unsafe { (*job.cast::<Job>())() };
                mailbox.store(IDLE, Release);
            }
            _ => {}
        }
    }
}

/// The helpers that no call holds.
#[derive(Clone, Default)]
pub(crate) struct ThreadPool(Arc<Mutex<Vec<HelperThread>>>);

/// The helpers of one call, which go back to the pool with it.
pub(crate) struct Lease {
    helpers: Vec<HelperThread>,
    pool: ThreadPool,
}

impl Lease {
    pub fn none(pool: &ThreadPool) -> Self {
        Self { helpers: Vec::new(), pool: pool.clone() }
    }

    /// This many helpers. Asking for none takes no lock and makes no system call.
    pub fn get(&mut self, count: usize) -> Result<&mut [HelperThread]> {
        if count > 0 {
            if self.helpers.is_empty() {
                self.helpers =
                    std::mem::take(&mut self.pool.0.lock().unwrap_or_else(PoisonError::into_inner));
            }
            let process = std::process::id();
            self.helpers.retain(|helper| helper.process == process);
            while self.helpers.len() < count {
                self.helpers.push(HelperThread::start()?);
            }
        }
        Ok(&mut self.helpers[..count])
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.helpers.is_empty() {
            self.pool.0.lock().unwrap_or_else(PoisonError::into_inner).append(&mut self.helpers);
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
        wait_until(|| helper.mailbox.0.load(Relaxed) == ASLEEP);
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
