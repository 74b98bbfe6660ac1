//! Compiles cuDNN's kernels beside other work, and times them alone.

use std::sync::RwLock;
use std::{panic, thread};

use anyhow::Result;
pub use wavefold::internal::{Job, Peer, Rules, Turn};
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
    let work = |cudnn: &Cudnn, family: &Family, turn: &Turn| {
        compile(cudnn, family);
        turn.alone(|| time(cudnn, family))
    };
    in_turns(gpu, families, work, host_work)
}

/// Does `host_work` while a thread for each family does `work`. Nothing is timed until the former has ended.
pub fn in_turns<Family: Sync, Timed: Send, T>(
    gpu: &Gpu,
    families: &[Family],
    work: impl Fn(&Cudnn, &Family, &Turn) -> Timed + Sync,
    host_work: impl FnOnce() -> T,
) -> (T, Vec<Result<Timed>>) {
    let machine = RwLock::new(());
    let run = |family| {
        // It outlasts the handle, whose release waits for the whole GPU and must not fall into another's timing.
        let turn = Turn::take(&machine);
        let cudnn = Cudnn::new(&gpu.with_new_stream()?)?;
        Ok(work(&cudnn, family, &turn))
    };
    thread::scope(|scope| {
        let turn = Turn::take(&machine);
        let threads: Vec<_> = families.iter().map(|family| scope.spawn(|| run(family))).collect();
        let result = host_work();
        drop(turn);
        let timed = threads.into_iter().map(|thread| thread.join());
        (result, timed.map(|timed| timed.unwrap_or_else(|payload| panic::resume_unwind(payload))).collect())
    })
}
