//! Compiles cuDNN's kernels beside other work, and times them alone.

use std::sync::RwLock;
use std::{panic, thread};

use anyhow::Result;
pub use wavefold::internal::{Job, Peer, Rules, Turn};
use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::cudnn::Cudnn;

/// Does `host_work` while cuDNN compiles, and then times each case on an idle machine. The CPU has no peer.
///
/// cuDNN's dynamic algorithm is slow to compile, and its kernel serves only the `Cudnn` that compiled it. So cases of one
/// `family`, which is their batch and hidden size, share both.
pub fn beside<Case: Sync, T>(
    gpu: Option<&Gpu>,
    cases: &[Case],
    family: impl Fn(&Case) -> [usize; 2],
    compile: impl Fn(&Cudnn, &Case) + Sync,
    time: impl Fn(&Cudnn, &Case) -> Result<Peer> + Sync,
    host_work: impl FnOnce() -> T,
) -> Result<(T, Vec<Option<Result<Peer>>>)> {
    let mut peers = Vec::from_iter(cases.iter().map(|_| None));
    let Some(gpu) = gpu else { return Ok((host_work(), peers)) };
    let mut order = Vec::from_iter(cases.iter().enumerate());
    order.sort_by_key(|(_, case)| family(case));
    let families = Vec::from_iter(order.chunk_by(|a, b| family(a.1) == family(b.1)));
    let work = |cudnn: &Cudnn, members: &&[(usize, &Case)], turn: &Turn| {
        compile(cudnn, members[0].1);
        turn.alone(|| Vec::from_iter(members.iter().map(|&(index, case)| (index, time(cudnn, case)))))
    };
    let (result, timed) = in_turns(gpu, &families, work, host_work);
    for members in timed {
        members?.into_iter().for_each(|(index, peer)| peers[index] = Some(peer));
    }
    Ok((result, peers))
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
