//! One loaded model for many threads.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use super::{Runner, Stream};
use crate::{Arrays, Result};

/// A runner that any number of threads may call at once. [`Runner::into_shared`] makes one.
///
/// On the CPU, one call at a time has the runner's [threads](crate::Options::threads). Those that come meanwhile run
/// beside it, each on its caller's thread, with the same weights and the same results. On a GPU, calls take turns.
#[derive(Debug)]
pub struct SharedRunner {
    first: Mutex<Runner>,
    /// On the CPU, what further runners and streams are made from while the first is busy.
    pattern: Option<Runner>,
    /// Those that earlier calls have made and finished with.
    idle: Mutex<Vec<Runner>>,
}

impl Runner {
    /// The same runner, for calls from several threads at once.
    pub fn into_shared(self) -> SharedRunner {
        SharedRunner { pattern: self.with_threads(1), first: Mutex::new(self), idle: Mutex::default() }
    }
}

impl SharedRunner {
    /// As [`Runner::run`].
    pub fn run(&self, inputs: &Arrays) -> Result<Arrays> {
        match self.first.try_lock() {
            Ok(mut first) => return first.run(inputs),
            Err(TryLockError::Poisoned(first)) => return first.into_inner().run(inputs),
            Err(TryLockError::WouldBlock) => {}
        }
        let idle = lock(&self.idle).pop();
        let Some(mut other) = idle.or_else(|| self.pattern.as_ref()?.with_threads(1)) else {
            return lock(&self.first).run(inputs);
        };
        let outputs = other.run(inputs);
        lock(&self.idle).push(other);
        outputs
    }

    /// As [`Runner::stream`].
    pub fn stream(&self, inputs: &Arrays, carries: &[(&str, &str)]) -> Result<Stream> {
        match &self.pattern {
            Some(pattern) => pattern.stream(inputs, carries),
            None => lock(&self.first).stream(inputs, carries),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
