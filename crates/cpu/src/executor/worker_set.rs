//! The threads of stages that run at the same time.

use std::time::Duration;

use crate::Result;
use crate::cut::Cut;
use crate::order::Freedom;
use crate::pool::Helper;
use crate::storage::Storage;
use crate::team::Team;
use crate::tile::Context;
use crate::worker::Worker;

pub(crate) struct Crew {
    /// Each with the index of its team.
    workers: Vec<(usize, Worker)>,
    /// One for each stage.
    teams: Vec<Team>,
}

impl Crew {
    pub fn new(stages: &[Freedom], cuts: &[Cut], storage: &Storage) -> Result<Self> {
        let workers = stages.iter().zip(cuts).enumerate().flat_map(|(team, (stage, &cut))| {
            (0..cut.workers).map(move |_| Ok((team, Worker::new(stage, cut, storage)?)))
        });
        let teams = stages.iter().zip(cuts).map(|(stage, &cut)| Team::new(stage, cut)).collect();
        Ok(Self { workers: workers.collect::<Result<_>>()?, teams })
    }

    pub fn threads(&self) -> usize {
        self.teams.iter().map(|team| team.cut.threads()).sum()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workers.iter().map(|(_, worker)| worker.scratch_bytes()).sum()
    }

    /// The mean time that its workers have spent in products since this was last asked.
    pub fn take_products(&mut self) -> Duration {
        let total: Duration = self.workers.iter_mut().map(|(_, worker)| worker.take_products()).sum();
        total / self.workers.len() as u32
    }

    /// Needs a helper for each of its threads but this one. With none, it neither allocates nor waits.
    pub fn run(&mut self, helpers: &mut [Helper], context: &Context) -> Result<()> {
        self.teams.iter_mut().for_each(Team::reset);
        run_all(&mut self.workers, &self.teams, helpers, context)
    }
}

fn run_all(
    workers: &mut [(usize, Worker)],
    teams: &[Team],
    helpers: &mut [Helper],
    context: &Context,
) -> Result<()> {
    let ((team, last), others) = workers.split_last_mut().expect("every stage has a worker");
    let (assistants, helpers) = helpers.split_at_mut(teams[*team].cut.assistants);
    let mut run_last = || last.run(&teams[*team], assistants, context);
    if others.is_empty() {
        return run_last();
    }
    let (helper, helpers) = helpers.split_first_mut().expect("there is a helper for each thread");
    let (theirs, ours) = helper.join(run_last, || run_all(others, teams, helpers, context));
    ours.and(theirs)
}
