//! A launch as each warp's accesses to words and barriers.

/// Each word holds a number that grows with the pass and the iteration that wrote it.
pub type Iteration = i64;

/// Words, barriers and blocks are numbered.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Write(usize, Iteration),
    Read(usize, Iteration),
    /// Reads a tagged word until it has this iteration.
    Poll(usize, Iteration),
    /// Waits until a counter has reached this iteration.
    Reach(usize, Iteration),
    Copy(Copy),
    Arrive {
        barrier: usize,
        expected_copies: usize,
    },
    Wait {
        barrier: usize,
        round: Iteration,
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
    pub iteration: Iteration,
    pub barrier: usize,
}

/// Groups, layers and blocks say whose it is; parts, which compute warp of a group it comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    Ring { group: usize, slot: Iteration, part: usize },
    BetweenPasses { buffer: usize, slot: Iteration, part: usize },
    Received { block: usize },
    Inbox { block: usize, slot: Iteration, part: usize },
    Exchange { block: usize, exchange: usize, slot: Iteration, part: usize },
    InL2 { layer: usize, exchange: usize, slot: Iteration, part: usize },
    Largest { block: usize, exchange: usize, warp: usize },
    Rescaled { block: usize, exchange: usize, slot: Iteration, warp: usize },
    Sums { layer: usize, block: usize, exchange: usize, slot: Iteration, distance: usize, octet: usize },
    Flag { block: usize, exchange: usize, slot: Iteration },
    ReduceKSlices { block: usize, warp: usize, owner: usize },
}

#[derive(Default)]
pub struct Script {
    pub blocks: usize,
    pub words: Vec<Word>,
    /// The arrivals that end a round of each barrier, and whether it works without being set up.
    pub barriers: Vec<(usize, bool)>,
    pub warps: Vec<(String, Vec<Step>)>,
}
