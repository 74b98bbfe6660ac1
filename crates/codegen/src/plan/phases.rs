//! A persistent kernel's synchronisation as plain data, so that it can be checked without a GPU.

use std::ops::Range;

/// The barriers and the slots of one launch. Each iteration runs all phases in order.
#[derive(Clone, Debug)]
pub struct Phases {
    /// The first so many blocks work in each phase. They first wait for the workers of the phase before.
    pub workers: Vec<usize>,
    /// False if no block waits for another.
    pub has_barriers: bool,
    /// Whether the barrier after each phase makes the stores before it visible.
    pub fences: Vec<bool>,
    /// The slots of each ring. Step `t` uses slot `t` modulo those.
    pub slots: Vec<usize>,
    /// The loops, the products and the fetching of inputs.
    pub jobs: Vec<Job>,
}

/// What some blocks do once for each step.
#[derive(Clone, Debug)]
pub struct Job {
    /// Which blocks those are.
    pub blocks: Range<usize>,
    /// When they do it.
    pub phase: usize,
    /// The iteration in which it takes the first step.
    pub lag: i64,
    /// A block's threads meet between the levels of a phase. Within one, jobs run in any order.
    pub level: usize,
    /// What it needs.
    pub reads: Vec<Read>,
    /// The rings of which each of its blocks fills a part.
    pub writes: Vec<usize>,
}

/// A job's use of what another has written.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// Where that is.
    pub ring: usize,
    /// The position of the other job.
    pub writer: usize,
    /// How many steps earlier it was written.
    pub distance: i64,
    /// Whether a block reads the parts of other blocks too.
    pub is_of_all_blocks: bool,
    /// Whether each number says if an odd or an even turn of its ring wrote it, and the reader waits for that.
    pub is_marked: bool,
    /// Whether each thread reads only what it has written itself.
    pub is_of_own_thread: bool,
}

/// What the workers of a phase wait for.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    /// The phase at whose barrier they wait.
    pub barrier: usize,
    /// The arrivals there in each iteration.
    pub arrivals: usize,
    /// Whether those of the present iteration count.
    pub includes_iteration: bool,
}

impl Phases {
    /// Kernels are written from this too.
    pub fn wait_before(&self, phase: usize) -> Wait {
        let barrier = (phase + self.workers.len() - 1) % self.workers.len();
        Wait { barrier, arrivals: self.workers[barrier], includes_iteration: phase > 0 }
    }
}
