//! Compiles cuDNN's kernels beside other work, and times them alone.

use std::sync::{PoisonError, RwLock};
use std::{panic, thread};

use anyhow::Result;
pub use wavefold::internal::{Job, Peer, Rules};
use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::cudnn::Cudnn;

/// Does `host_work` while each family's thread runs `compile`, and then has each in turn `time` on an idle machine.
///
/// cuDNN's dynamic algorithm is slow to compile, and its kernel serves only the `Cudnn` that compiled it.
pub fn beside<Family: Sync, Timed: Send, T>(
    gpu: &Gpu,
    families: &[Family],
    compile: impl Fn(&Cudnn, &Family) + Sync,
    time: impl Fn(&Cudnn, &Family) -> Timed + Sync,
    host_work: impl FnOnce() -> T,
) -> (T, Vec<Result<Timed>>) {
    let machine = RwLock::new(());
    let share = || machine.read().unwrap_or_else(PoisonError::into_inner);
    let run = |family| {
        let shared = share();
        let cudnn = Cudnn::new(&gpu.with_new_stream()?)?;
        compile(&cudnn, family);
        drop(shared);

        let _alone = machine.write().unwrap_or_else(PoisonError::into_inner);
        let timed = time(&cudnn, family);
        // Releasing it waits for the whole GPU, which must not fall into another family's timing.
        drop(cudnn);
        Ok(timed)
    };
    thread::scope(|scope| {
        let shared = share();
        let threads: Vec<_> = families.iter().map(|family| scope.spawn(|| run(family))).collect();
        let result = host_work();
        drop(shared);
        let timed = threads.into_iter().map(|thread| thread.join());
        (result, timed.map(|timed| timed.unwrap_or_else(|payload| panic::resume_unwind(payload))).collect())
    })
}
