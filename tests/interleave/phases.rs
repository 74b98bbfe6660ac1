//! Runs a persistent kernel's phases under random interleavings of its blocks.

use std::collections::HashMap;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use wavefold_codegen::phases::{Job, Phases};

use super::{Fault, Kind};

type Outcome = Result<(), (Kind, String)>;

/// One block's part of a slot, as one job writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Part {
    ring: usize,
    slot: i64,
    job: usize,
    block: usize,
}

enum Action {
    Wait {
        barrier: usize,
        arrivals: usize,
    },
    Arrive(usize),
    /// A job, in a step.
    Read(usize, i64),
    Write(usize, i64),
    ReadLate(usize, i64),
}

struct Machine<'a> {
    phases: &'a Phases,
    counters: Vec<usize>,
    /// The step whose values each part holds. At first it is the one before all others.
    steps: HashMap<Part, i64>,
    /// The same as other blocks may still find it, which is as of its block's last fence.
    published: HashMap<Part, i64>,
    unpublished: HashMap<usize, Vec<Part>>,
}

/// The first fault in this many interleavings.
pub fn check(phases: &Phases, interleavings: u64) -> Result<(), Fault> {
    (0..interleavings)
        .try_for_each(|seed| interleave(phases, seed).map_err(|(kind, detail)| Fault { kind, seed, detail }))
}

fn interleave(phases: &Phases, seed: u64) -> Outcome {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let blocks = phases.workers.iter().max().copied().unwrap_or(0);
    let mut scripts =
        Vec::from_iter((0..blocks).map(|block| (block, script(phases, block, rng).into_iter().peekable())));
    let (steps, published, unpublished) = Default::default();
    let mut machine =
        Machine { phases, counters: vec![0; phases.workers.len()], steps, published, unpublished };
    while !scripts.is_empty() {
        scripts.shuffle(rng);
        // Each runs as far ahead of the others as it may.
        let mut has_moved = false;
        for (block, script) in &mut scripts {
            while let Some(action) = script.next_if(|action| machine.allows(action)) {
                machine.take(*block, action)?;
                has_moved = true;
            }
        }
        scripts.retain_mut(|(_, script)| script.peek().is_some());
        if !has_moved && !scripts.is_empty() {
            return Err((Kind::Deadlock, format!("the counters stay at {:?}", machine.counters)));
        }
    }
    Ok(())
}

/// All that a block does, in a launch that is long enough for every ring to wrap around.
fn script(phases: &Phases, block: usize, rng: &mut SmallRng) -> Vec<Action> {
    let steps = 2 + phases.slots.iter().max().copied().unwrap_or(0) as i64;
    let lag = phases.jobs.iter().map(|job| job.lag).fold(0, i64::max);
    let own = Vec::from_iter(phases.jobs.iter().enumerate().filter(|(_, job)| job.blocks.contains(&block)));
    let mut actions =
        Vec::from_iter(own.iter().filter(|(_, job)| job.lag < 0).map(|&(at, _)| Action::Write(at, 0)));
    for iteration in 0..steps + lag {
        for (phase, &workers) in phases.workers.iter().enumerate() {
            let (wait, synchronises) = (phases.wait_before(phase), phases.has_barriers && block < workers);
            let arrivals = (iteration as usize + usize::from(wait.includes_iteration)) * wait.arrivals;
            actions.extend(synchronises.then_some(Action::Wait { barrier: wait.barrier, arrivals }));
            let is_due = |job: &Job| job.phase == phase && (0..steps).contains(&(iteration - job.lag));
            let mut due = Vec::from_iter(own.iter().filter(|(_, job)| is_due(job)));
            due.sort_by_cached_key(|(_, job)| (job.level, rng.random::<u32>()));
            for &(at, job) in due {
                // One thread may have stored before another loads.
                let step = iteration - job.lag;
                actions.extend([Action::Read(at, step), Action::Write(at, step), Action::ReadLate(at, step)]);
            }
            actions.extend(synchronises.then_some(Action::Arrive(phase)));
        }
    }
    actions
}

impl Machine<'_> {
    fn allows(&self, action: &Action) -> bool {
        !matches!(*action, Action::Wait { barrier, arrivals } if self.counters[barrier] < arrivals)
    }

    fn part(&self, ring: usize, step: i64, job: usize, block: usize) -> Part {
        Part { ring, slot: step.rem_euclid(self.phases.slots[ring] as i64), job, block }
    }

    fn take(&mut self, block: usize, action: Action) -> Outcome {
        let jobs = &self.phases.jobs;
        match action {
            Action::Wait { .. } => {}
            Action::Arrive(barrier) => {
                self.counters[barrier] += 1;
                let fenced = self.phases.fences[barrier].then(|| self.unpublished.remove(&block)).flatten();
                self.published.extend(fenced.into_iter().flatten().map(|part| (part, self.steps[&part])));
            }
            Action::Write(job, step) => {
                for &ring in &jobs[job].writes {
                    let part = self.part(ring, step, job, block);
                    self.steps.insert(part, step);
                    self.unpublished.entry(block).or_default().push(part);
                }
            }
            Action::Read(job, step) | Action::ReadLate(job, step) => {
                let is_late = matches!(action, Action::ReadLate(..));
                for read in jobs[job].reads.iter().filter(|read| !(is_late && read.is_of_own_thread)) {
                    // The first and the last stand for all others.
                    let all = &jobs[read.writer].blocks;
                    let writers = if read.is_of_all_blocks { [all.start, all.end - 1] } else { [block; 2] };
                    let wanted = step - read.distance;
                    for part in writers.map(|writer| self.part(read.ring, wanted, read.writer, writer)) {
                        let held = |steps: &HashMap<Part, i64>| steps.get(&part).copied().unwrap_or(-1);
                        // A mark tells the wanted step from the one before, and no reader has missed that one.
                        let is_current = read.is_marked || part.block == block || held(&self.steps) != wanted;
                        let found = held(if is_current { &self.steps } else { &self.published });
                        let kind =
                            if found < wanted { Kind::ReadBeforeWrite } else { Kind::OverwriteBeforeRead };
                        if found != wanted {
                            return Err((
                                kind,
                                format!(
                                    "job {job} of block {block} finds step {found} for {wanted} in {part:?}"
                                ),
                            ));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
