//! A launch as each warp's accesses to words and barriers.

/// Each word holds a number that grows with the pass and the tick that wrote it.
pub type Tick = i64;

/// Words, barriers and blocks are numbered.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Write(usize, Tick),
    Read(usize, Tick),
    /// Reads a tagged word until it has this tick.
    Poll(usize, Tick),
    /// Waits until a counter has reached this tick.
    Reach(usize, Tick),
    Copy(Copy),
    Arrive {
        barrier: usize,
        expected_copies: usize,
    },
    Wait {
        barrier: usize,
        round: Tick,
    },
    SetUp(usize),
    Retire(usize),
}

/// A write that lands in a block at some later time, and is then counted by its barrier.
#[derive(Clone, Copy, Debug)]
pub struct Copy {
    pub block: usize,
    /// The word that it reads, as late as it can.
    pub source: Option<usize>,
    pub word: usize,
    pub tick: Tick,
    pub barrier: usize,
}

/// Groups, stages and blocks say whose it is; parts, which compute warp of a group it comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    Ring { group: usize, slot: Tick, part: usize },
    BetweenPasses { buffer: usize, slot: Tick, part: usize },
    Received { block: usize },
    Inbox { block: usize, slot: Tick, part: usize },
    Exchange { block: usize, exchange: usize, slot: Tick, part: usize },
    InL2 { stage: usize, exchange: usize, slot: Tick, part: usize },
    Flag { block: usize, exchange: usize, slot: Tick },
    Pool { block: usize, warp: usize, owner: usize },
}

#[derive(Default)]
pub struct Script {
    pub blocks: usize,
    pub words: Vec<Word>,
    /// The arrivals that end a round of each barrier, and whether it works without being set up.
    pub barriers: Vec<(usize, bool)>,
    pub warps: Vec<(String, Vec<Step>)>,
}
