//! Borrows the threads of a host program's OpenMP. They spin for a long while after each of its operations, so threads of
//! our own would have to share the cores with them.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::thread;

use super::helper::HelperThread;

/// `GOMP_parallel`, which the runtimes of GCC, LLVM and Intel all have. It calls a function with an address on each thread
/// of a team, the caller's included, and returns when all have. The last two arguments are the team's size and flags.
pub type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// An OpenMP runtime.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: Parallel,
    process: u32,
}

impl OpenMp {
    /// # Safety
    /// The function must do as [`Parallel`] says, and stay loaded.
    pub unsafe fn new(parallel: Parallel) -> Self {
        Self { parallel, process: std::process::id() }
    }

    /// Not after a fork, where GCC's runtime waits for ever for the threads that it has lost.
    pub(super) fn is_usable(self) -> bool {
        self.process == std::process::id()
    }

    /// Does some work on this thread with so many helpers. If the team is too small for them, this thread takes their jobs.
    pub(super) fn with_helpers<T: Send>(
        self,
        count: usize,
        work: impl FnOnce(&mut [HelperThread]) -> T + Send,
    ) -> T {
        let helpers = Vec::from_iter((0..count).map(|_| HelperThread::default()));
        let unserved = Mutex::new(Vec::from_iter(helpers.iter().rev().map(|helper| helper.mailbox.clone())));
        let (caller, task, outcome) =
            (thread::current().id(), Mutex::new(Some((work, helpers))), Mutex::new(None));
        self.on_each_thread(&|| {
            if thread::current().id() == caller {
                let (work, mut helpers) =
                    task.lock().unwrap().take().expect("the caller is in the team once");
                *outcome.lock().unwrap() = Some(catch_unwind(AssertUnwindSafe(|| work(&mut helpers))));
            } else {
                let mailbox = unserved.lock().unwrap().pop();
                mailbox.inspect(|mailbox| mailbox.serve());
            }
        });
        let outcome = outcome.into_inner().unwrap().expect("the caller is in the team");
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn on_each_thread<Job: Fn() + Sync>(self, job: &Job) {
        unsafe extern "C" fn run<Job: Fn()>(job: *mut c_void) {
            // SAFETY: it is the address that was given with this function.
            unsafe { (*job.cast::<Job>())() }
        }
        // The host's usual size. With a smaller one, GCC's runtime would end the other threads, and start them again later.
        const USUAL_SIZE: c_uint = 0;
        // SAFETY: `new` vouches for the function, and the job outlives the team.
        unsafe { (self.parallel)(run::<Job>, std::ptr::from_ref(job).cast_mut().cast(), USUAL_SIZE, 0) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::threads::wait_until;

    /// A runtime whose teams have so many threads besides the caller's.
    unsafe extern "C" fn parallel<const OTHERS: usize>(
        job: unsafe extern "C" fn(*mut c_void),
        data: *mut c_void,
        _: c_uint,
        _: c_uint,
    ) {
        let address = data.expose_provenance();
        // SAFETY: the job takes this address, on any thread.
        let run = move || unsafe { job(std::ptr::with_exposed_provenance_mut(address)) };
        thread::scope(|scope| {
            (0..OTHERS).for_each(|_| drop(scope.spawn(run)));
            run();
        });
    }

    fn runtime<const OTHERS: usize>() -> OpenMp {
        // SAFETY: that function runs the job on each thread, and waits for all.
        unsafe { OpenMp::new(parallel::<OTHERS>) }
    }

    #[test]
    fn a_thread_of_the_team_takes_a_job_and_the_spare_ones_leave() {
        let (caller, has_begun) = (thread::current().id(), AtomicBool::new(false));
        let theirs = || {
            has_begun.store(true, Relaxed);
            thread::current().id()
        };
        let (helper, ()) = runtime::<3>()
            .with_helpers(1, |helpers| helpers[0].join(theirs, || wait_until(|| has_begun.load(Relaxed))));
        assert_ne!(helper, caller);
    }

    #[test]
    fn a_team_of_one_does_all_the_jobs() {
        assert_eq!(runtime::<0>().with_helpers(2, |helpers| helpers[1].join(|| 1, || 2)), (1, 2));
    }

    #[test]
    fn a_panic_releases_the_team_and_reaches_the_caller() {
        let fail = || runtime::<2>().with_helpers::<()>(2, |_| resume_unwind(Box::new(7_u8)));
        assert_eq!(catch_unwind(fail).unwrap_err().downcast_ref(), Some(&7_u8));
    }
}
