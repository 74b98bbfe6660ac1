//! Failures that only a running kernel can notice, and which calls they spoil.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use wavefold_codegen::fault_of_flag;
use wavefold_ir::schedule::Schedule;

use crate::cuda::{Gpu, HostFlag, Memory};
use crate::{Error, Result};

/// A flag that kernels raise. Once raised it stays so, and later calls get another.
pub(super) struct ErrorFlag {
    gpu: Gpu,
    word: Arc<HostFlag>,
    /// Has the message of each fault.
    schedule: Arc<Schedule>,
    queued: AtomicU64,
    /// How many of the queued calls are known to have ended without raising the flag.
    sound: AtomicU64,
    failure: OnceLock<Error>,
}

/// Says whether one call succeeded, however often and however late it is asked.
#[derive(Clone)]
pub struct Receipt {
    flag: Arc<ErrorFlag>,
    call: u64,
}

impl ErrorFlag {
    pub fn new(gpu: &Gpu, schedule: &Arc<Schedule>) -> Result<Arc<Self>> {
        let (queued, sound, failure) = Default::default();
        let (word, schedule) = (Arc::new(gpu.host_flag()?), schedule.clone());
        Ok(Arc::new(Self { gpu: gpu.clone(), word, schedule, queued, sound, failure }))
    }

    pub fn address(&self) -> u64 {
        self.word.address()
    }

    pub fn memory(&self) -> Memory {
        Memory::of_flag(&self.word)
    }

    /// For the call that has just been queued.
    pub fn receipt(self: &Arc<Self>) -> Receipt {
        Receipt { flag: self.clone(), call: self.queued.fetch_add(1, Ordering::AcqRel) + 1 }
    }

    /// The failure of a call that has run so far. It does not wait.
    pub fn check(&self) -> Result<()> {
        match self.word.get() {
            0 => Ok(()),
            raised => Err(self.failure.get_or_init(|| cause(&self.schedule, raised)).clone()),
        }
    }

    pub fn was_reported(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Waits for every queued call.
    pub fn wait(&self) -> Result<()> {
        self.check_after(|| self.gpu.synchronize())
    }

    fn check_after<T>(&self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let queued = self.queued.load(Ordering::Acquire);
        let result = wait()?;
        self.check()?;
        self.sound.fetch_max(queued, Ordering::AcqRel);
        Ok(result)
    }
}

/// What a kernel meant by raising a flag to this value.
pub(super) fn cause(schedule: &Schedule, raised: u32) -> Error {
    let fault = fault_of_flag(raised).and_then(|fault| schedule.nests.faults.get(fault));
    fault.map_or(Error::TimedOut, |message| Error::InvalidInput(message.clone()))
}

impl Receipt {
    /// Waits for the call. It counts as failed if any of those queued with it, since the last wait, has.
    pub fn wait(&self) -> Result<()> {
        if self.is_sound() { Ok(()) } else { self.flag.wait() }
    }

    /// Like waiting for each receipt, where `wait` is other work that waits for their stream anyway.
    pub fn check_after<T>(receipts: &[Self], wait: &dyn Fn() -> Result<T>) -> Result<T> {
        match receipts {
            [] => wait(),
            [rest @ .., last] if last.is_sound() => Self::check_after(rest, wait),
            [rest @ .., last] => last.flag.check_after(|| Self::check_after(rest, wait)),
        }
    }

    /// What a result depends on: of these receipts, the latest of each flag that is still in doubt.
    pub fn in_doubt<'r>(receipts: impl IntoIterator<Item = &'r Self>) -> Vec<Self> {
        let mut latest: Vec<Self> = Vec::new();
        for receipt in receipts.into_iter().filter(|receipt| !receipt.is_sound()) {
            match latest.iter_mut().find(|other| Arc::ptr_eq(&other.flag, &receipt.flag)) {
                Some(other) => other.call = other.call.max(receipt.call),
                None => latest.push(receipt.clone()),
            }
        }
        latest
    }

    fn is_sound(&self) -> bool {
        self.call <= self.flag.sound.load(Ordering::Acquire)
    }
}
