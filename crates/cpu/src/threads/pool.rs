//! Lends helpers to calls.

use std::sync::{Arc, Mutex, PoisonError};

use super::helper::HelperThread;
use super::openmp::OpenMp;
use crate::Result;

/// The words whose copying repays giving work to another thread.
const COPIED_WORDS: usize = 1 << 16;

/// Where helpers come from. By default they are threads of our own, which outlive a call.
#[derive(Clone, Default)]
pub struct ThreadPool {
    /// Those of our own that no call holds.
    idle: Arc<Mutex<Helpers>>,
    openmp: Option<OpenMp>,
}

#[derive(Default)]
struct Helpers {
    threads: Vec<HelperThread>,
    /// Threads do not survive a fork.
    process: u32,
}

/// The helpers of one call, which go back to the pool with it.
pub(crate) struct Lease {
    helpers: Helpers,
    pool: ThreadPool,
}

/// Threads that share out copies, such as those of weights.
#[derive(Clone, Copy)]
pub struct Copiers<'a> {
    pool: &'a ThreadPool,
    threads: usize,
}

impl ThreadPool {
    /// One that starts threads only after a fork.
    pub fn borrowing(openmp: OpenMp) -> Self {
        Self { openmp: Some(openmp), ..Self::default() }
    }

    /// At most so many threads, the caller's included, for work outside a call.
    pub fn copiers(&self, threads: usize) -> Copiers<'_> {
        Copiers { pool: self, threads }
    }
}

impl Copiers<'_> {
    /// Runs some jobs, which move so many `words` in all.
    pub fn run(self, words: usize, jobs: impl Iterator<Item = impl FnOnce()> + Send) -> Result<()> {
        fn on_all(helpers: &mut [HelperThread], work: &(impl Fn() + Sync)) {
            match helpers.split_first_mut() {
                Some((helper, others)) => helper.join(work, || on_all(others, work)).1,
                None => work(),
            }
        }
        let jobs = Mutex::new(jobs);
        let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || std::iter::from_fn(next).for_each(|job| job());
        let count = self.threads.min(words / COPIED_WORDS).saturating_sub(1);
        Lease::none(self.pool).with_helpers(count, |helpers| on_all(helpers, &work))
    }
}

impl Helpers {
    fn of_this_process(&mut self) -> &mut Vec<HelperThread> {
        let process = std::process::id();
        if std::mem::replace(&mut self.process, process) != process {
            self.threads.clear();
        }
        &mut self.threads
    }
}

impl Lease {
    pub fn none(pool: &ThreadPool) -> Self {
        Self { helpers: Helpers::default(), pool: pool.clone() }
    }

    /// Does some work with so many helpers. Asking for none takes no lock and makes no system call.
    pub fn with_helpers<T: Send>(
        &mut self,
        count: usize,
        work: impl FnOnce(&mut [HelperThread]) -> T + Send,
    ) -> Result<T> {
        if count == 0 {
            return Ok(work(&mut []));
        }
        if let Some(openmp) = self.pool.openmp.filter(|openmp| openmp.is_usable()) {
            return Ok(openmp.with_helpers(count, work));
        }
        if self.helpers.threads.is_empty() {
            self.helpers = std::mem::take(&mut self.pool.idle.lock().unwrap_or_else(PoisonError::into_inner));
        }
        let helpers = self.helpers.of_this_process();
        while helpers.len() < count {
            helpers.push(HelperThread::start()?);
        }
        Ok(work(&mut helpers[..count]))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.helpers.threads.is_empty() {
            let mut idle = self.pool.idle.lock().unwrap_or_else(PoisonError::into_inner);
            idle.of_this_process().append(self.helpers.of_this_process());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shared_copy_is_made_once() {
        let mut counts = vec![0; 1000];
        ThreadPool::default()
            .copiers(3)
            .run(usize::MAX, counts.iter_mut().map(|count| || *count += 1))
            .unwrap();
        assert_eq!(counts, [1; 1000]);
    }
}
