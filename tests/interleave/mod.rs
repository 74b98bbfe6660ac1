//! Runs a resident kernel's protocol under random interleavings of its warps.

mod exchanges;
mod machine;
pub mod phases;
mod script;
mod sums;
mod writer;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use wavefold_codegen::protocol::Protocol;

use self::machine::Machine;
use self::script::Script;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Deadlock,
    ReadBeforeWrite,
    OverwriteBeforeRead,
    /// A barrier had more arrivals in one round than it expects.
    Overrun,
    /// A barrier was used before it was set up, after it was retired, or after its block had left.
    DeadBarrier,
}

/// A protocol, and what the CUDA prelude puts around it.
#[derive(Clone, Debug)]
pub struct Launch {
    pub protocol: Protocol,
    pub steps: usize,
    /// Of the link from the last group to the first.
    pub buffers: usize,
    pub omitted: Option<Guard>,
}

/// A part of the prelude that can be left out, to show that it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    MeetBeforeReset,
    MeetAfterReset,
    MeetAfterState,
    MeetCluster,
    AwaitLastRound,
    AwaitBuffer,
    ReportEarlierPasses,
    AwaitFlags,
    SecondSlotInL2,
    MeetBeforeReducing,
    MeetAfterReducing,
}

impl Launch {
    /// Long enough for every ring to wrap around within a pass.
    pub fn new(protocol: Protocol) -> Self {
        let steps = (protocol.ring + 2 * protocol.inbox + 1).div_ceil(protocol.subtiles);
        Self { protocol, steps, buffers: 2, omitted: None }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{kind:?} under seed {seed}: {detail}")]
pub struct Fault {
    pub kind: Kind,
    seed: u64,
    detail: String,
}

/// The first fault in this many interleavings.
pub fn check(launch: &Launch, interleavings: u64) -> Result<(), Fault> {
    let script = writer::write(launch);
    (0..interleavings)
        .try_for_each(|seed| interleave(&script, seed).map_err(|(kind, detail)| Fault { kind, seed, detail }))
}

/// Fair turns keep warps in step and hide races, so a few are paused at a time while the rest run ahead.
fn interleave(script: &Script, seed: u64) -> Result<(), (Kind, String)> {
    let (mut rng, mut machine) = (SmallRng::seed_from_u64(seed), Machine::new(script));
    let mut actors: Vec<_> = (0..machine.actors()).collect();
    let longest_pause = 1 << rng.random_range(2..12);
    while !machine.has_ended() {
        actors.shuffle(&mut rng);
        let (paused, running) = actors.split_at(rng.random_range(1..=actors.len().min(4)));
        for _ in 0..rng.random_range(1..=longest_pause) {
            if !take_turns(&mut machine, running, &mut rng)? {
                if !take_turns(&mut machine, paused, &mut rng)? {
                    return machine.stuck().map_or(Ok(()), |waits| Err((Kind::Deadlock, waits)));
                }
                break;
            }
        }
    }
    Ok(())
}

/// Whether any of the actors could move.
fn take_turns(machine: &mut Machine, actors: &[usize], rng: &mut SmallRng) -> Result<bool, (Kind, String)> {
    let mut has_moved = false;
    for &actor in actors {
        while machine.step(actor, rng)? {
            has_moved = true;
            if rng.random_ratio(1, 8) {
                break;
            }
        }
    }
    Ok(has_moved)
}
