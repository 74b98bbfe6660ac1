//! The state of a launch, and what one step of one actor does to it.

use std::cmp::Ordering;

use rand::Rng;
use rand::rngs::SmallRng;

use super::Kind;
use super::script::{Copy, Iteration, Script, Step};

/// The actors are the warps, then one per block that delivers the copies on their way to it, in any order.
pub struct Machine<'s> {
    script: &'s Script,
    /// The steps that each warp has left.
    remaining: Vec<&'s [Step]>,
    words: Vec<Iteration>,
    barriers: Vec<Barrier>,
    in_flight: Vec<Vec<Copy>>,
}

/// An `mbarrier`, which can also stand for a barrier of the hardware.
#[derive(Clone, Default)]
struct Barrier {
    is_live: bool,
    round: Iteration,
    arrivals: usize,
    /// Negative while copies land before they are expected.
    missing_copies: isize,
}

impl<'s> Machine<'s> {
    pub fn new(script: &'s Script) -> Self {
        let barriers = script.barriers.iter().map(|&(_, is_live)| Barrier { is_live, ..Barrier::default() });
        Self {
            script,
            remaining: script.warps.iter().map(|(_, steps)| &steps[..]).collect(),
            words: vec![Iteration::MIN; script.words.len()],
            barriers: barriers.collect(),
            in_flight: vec![Vec::new(); script.blocks],
        }
    }

    pub fn actors(&self) -> usize {
        self.remaining.len() + self.in_flight.len()
    }

    pub fn has_ended(&self) -> bool {
        self.remaining.iter().all(|steps| steps.is_empty()) && self.in_flight.iter().all(Vec::is_empty)
    }

    /// The first warp that has not ended, and its next step.
    pub fn stuck(&self) -> Option<String> {
        let mut warps = self.script.warps.iter().zip(&self.remaining);
        warps.find_map(|((name, _), steps)| Some(format!("{name} is at {:?}", steps.first()?)))
    }

    /// Whether the actor could move.
    pub fn step(&mut self, actor: usize, rng: &mut SmallRng) -> Result<bool, (Kind, String)> {
        if let Some(block) = actor.checked_sub(self.remaining.len()) {
            return self.deliver(block, rng);
        }
        let Some((&step, rest)) = self.remaining[actor].split_first() else { return Ok(false) };
        let name = &self.script.warps[actor].0;
        match step {
            Step::Wait { barrier, .. } | Step::Arrive { barrier, .. } if !self.barriers[barrier].is_live => {
                return Err((Kind::DeadBarrier, format!("{name} is at {step:?}")));
            }
            Step::SetUp(barrier) => self.barriers[barrier].is_live = true,
            Step::Retire(barrier) => self.barriers[barrier].is_live = false,
            Step::Poll(word, iteration) | Step::Reach(word, iteration) if self.words[word] < iteration => {
                return Ok(false);
            }
            // The hardware knows only the parity of a round.
            Step::Wait { barrier, round } if (self.barriers[barrier].round - round) % 2 == 0 => {
                return Ok(false);
            }
            Step::Reach(..) | Step::Wait { .. } => {}
            Step::Read(word, iteration) | Step::Poll(word, iteration) => self.read(name, word, iteration)?,
            Step::Write(word, iteration) => self.words[word] = iteration,
            Step::Copy(copy) => self.in_flight[copy.block].push(copy),
            Step::Arrive { barrier, .. }
                if self.barriers[barrier].arrivals == self.script.barriers[barrier].0 =>
            {
                return Err((Kind::Overrun, format!("{name} is at {step:?}")));
            }
            Step::Arrive { barrier, expected_copies } => self.count(barrier, 1, expected_copies as isize),
        }
        self.remaining[actor] = rest;
        Ok(true)
    }

    fn read(&self, reader: &str, word: usize, iteration: Iteration) -> Result<(), (Kind, String)> {
        let fault = |kind| {
            Err((kind, format!("{reader} wants iteration {iteration} of {:?}", self.script.words[word])))
        };
        match self.words[word].cmp(&iteration) {
            Ordering::Less => fault(Kind::ReadBeforeWrite),
            Ordering::Greater => fault(Kind::OverwriteBeforeRead),
            Ordering::Equal => Ok(()),
        }
    }

    fn deliver(&mut self, block: usize, rng: &mut SmallRng) -> Result<bool, (Kind, String)> {
        let copies = &mut self.in_flight[block];
        if copies.is_empty() {
            return Ok(false);
        }
        let Copy { source, word, iteration, barrier, .. } =
            copies.swap_remove(rng.random_range(0..copies.len()));
        if !self.barriers[barrier].is_live {
            return Err((
                Kind::DeadBarrier,
                format!("iteration {iteration} lands in {:?}", self.script.words[word]),
            ));
        }
        if let Some(source) = source {
            self.read("a copy", source, iteration)?;
        }
        self.words[word] = iteration;
        self.count(barrier, 0, -1);
        Ok(true)
    }

    fn count(&mut self, index: usize, arrivals: usize, copies: isize) {
        let barrier = &mut self.barriers[index];
        barrier.arrivals += arrivals;
        barrier.missing_copies += copies;
        if barrier.arrivals == self.script.barriers[index].0 && barrier.missing_copies == 0 {
            (barrier.round, barrier.arrivals) = (barrier.round + 1, 0);
        }
    }
}
