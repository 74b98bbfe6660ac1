//! Spells a launch out as a script, the way the CUDA prelude does.

use std::collections::HashMap;
use std::ops::Range;

use wavefold_codegen::protocol::{Action, LoaderAction, Protocol, Span};

use super::script::{Copy, Script, Step, Tick, Word};
use super::{Guard, Launch};

/// A barrier in shared memory, which lasts for one pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Barrier {
    Full { slot: Tick },
    Empty { slot: Tick },
    Exchange { exchange: usize, slot: Tick },
    Landed { exchange: usize, slot: Tick },
}

/// A barrier of the hardware, named for who meets at it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Meeting {
    Block,
    ComputeWarps,
    Cluster,
    Shares { chunk: usize },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Shared { block: usize, stage: usize, barrier: Barrier },
    Hardware { block: usize, meeting: Meeting },
}

pub(super) struct Writer<'l> {
    pub launch: &'l Launch,
    pub protocol: &'l Protocol,
    /// Of one pass.
    pub ticks: Tick,
    script: Script,
    words: HashMap<Word, usize>,
    barriers: HashMap<Place, usize>,
    /// The warp being written, which counts loaders and couriers first, and its meetings and steps so far.
    pub stage: usize,
    pub block: usize,
    warp: usize,
    meetings: HashMap<Meeting, Tick>,
    pub steps: Vec<Step>,
}

pub fn write(launch: &Launch) -> Script {
    let protocol = &launch.protocol;
    let mut writer = Writer {
        launch,
        protocol,
        ticks: (launch.steps * protocol.subtiles) as Tick,
        script: Script { blocks: protocol.groups * protocol.blocks, ..Script::default() },
        words: HashMap::new(),
        barriers: HashMap::new(),
        stage: 0,
        block: 0,
        warp: 0,
        meetings: HashMap::new(),
        steps: Vec::new(),
    };
    for block in 0..writer.script.blocks {
        for warp in 0..writer.helpers() + writer.warps() {
            (writer.block, writer.warp) = (block, warp);
            writer.run();
        }
    }
    writer.script
}

/// Passes and ticks.
impl Writer<'_> {
    fn run(&mut self) {
        let Protocol { blocks, loaders, groups, .. } = *self.protocol;
        for stage in (self.block / blocks..self.protocol.stages.len()).step_by(groups) {
            self.stage = stage;
            self.begin_pass();
            match self.warp.checked_sub(loaders) {
                None => self.loader_pass(),
                Some(courier) if courier < self.protocol.couriers => self.courier_pass(courier),
                Some(_) => self.compute_pass(),
            }
        }
        // Shared memory goes when the block's last warp does.
        self.meet(Meeting::Block);
        self.each_barrier(self.stage, Step::Retire);
        self.meetings.clear();
        let role = self.warp.checked_sub(self.helpers()).map_or(("loader", self.warp), |warp| ("warp", warp));
        let name = format!("{} {} of block {}", role.0, role.1, self.block);
        self.script.warps.push((name, std::mem::take(&mut self.steps)));
    }

    fn begin_pass(&mut self) {
        let Protocol { inbox, groups, .. } = *self.protocol;
        if let Some(earlier) = self.stage.checked_sub(groups) {
            self.guard(Guard::MeetBeforeReset, |it| it.meet(Meeting::Block));
            self.each_barrier(earlier, Step::Retire);
        }
        self.each_barrier(self.stage, Step::SetUp);
        let (block, mut tiles) = (self.block, Vec::new());
        for part in 0..self.parts() {
            tiles.extend((0..inbox as Tick).map(|slot| Word::Inbox { block, slot, part }));
            let slots = self.exchange_slots(self.stage).into_iter();
            tiles.extend(slots.map(|(exchange, slot)| Word::Exchange { block, exchange, slot, part }));
        }
        let zero = self.stamp(-1 - self.protocol.subtiles as Tick);
        for word in tiles.into_iter().skip(self.warp).step_by(self.helpers() + self.warps()) {
            self.access(Step::Write, word, zero);
        }
        self.guard(Guard::MeetAfterReset, |it| it.meet(Meeting::Block));
        if self.is_cluster() {
            self.guard(Guard::MeetCluster, |it| it.come_to(Meeting::Cluster));
        }
    }

    fn loader_pass(&mut self) {
        let protocol = self.protocol;
        for tick in ((self.warp / protocol.team) as Tick..self.ticks).step_by(self.teams()) {
            protocol.stages[self.stage].loader.iter().for_each(|&action| self.load(action, tick));
        }
        self.await_cluster();
    }

    fn compute_pass(&mut self) {
        let (stage, warp) = (&self.protocol.stages[self.stage], self.warp - self.helpers());
        for exchange in 0..stage.exchanges.len() {
            for tick in -self.shape(exchange).1..0 {
                for part in (warp..self.parts()).step_by(self.warps()) {
                    let word = self.exchanged(self.block, exchange, tick, part);
                    self.access(Step::Write, word, self.stamp(tick));
                }
            }
        }
        self.guard(Guard::MeetAfterState, |it| it.meet(Meeting::ComputeWarps));
        self.await_cluster();
        for tick in 0..self.ticks {
            stage.compute.iter().for_each(|&action| self.compute(warp, action, tick));
        }
        for exchange in 0..stage.exchanges.len() {
            if self.is_cluster() && self.shape(exchange).1 > 0 {
                self.guard(Guard::AwaitLastRound, |it| it.receive(exchange, warp, it.ticks - 1));
            }
        }
    }

    fn await_cluster(&mut self) {
        if self.is_cluster() {
            self.guard(Guard::MeetCluster, |it| it.stay_at(Meeting::Cluster));
        }
    }

    fn load(&mut self, action: LoaderAction, tick: Tick) {
        let (stage, block, team) = (self.stage, self.block, self.protocol.team);
        let (inbox, member) = (self.protocol.inbox as Tick, self.warp % team);
        let slot = tick % inbox;
        match action {
            LoaderAction::AwaitSlot => self.wait(Barrier::Empty { slot }, tick / inbox - 1),
            LoaderAction::Report if self.warp == 0 => {
                let received = self.passed(stage) + (tick + 1 - inbox).max(0);
                if tick >= inbox || self.launch.omitted != Some(Guard::ReportEarlierPasses) {
                    self.access(Step::Write, Word::Received { block }, received);
                }
            }
            LoaderAction::AwaitRoom if member == 0 && self.is_fed(stage + 1) => {
                if (stage + 1).is_multiple_of(self.protocol.groups) {
                    let room = self.launch.buffers as Tick * self.ticks;
                    self.guard(Guard::AwaitBuffer, |it| it.await_room(room, tick));
                } else {
                    self.await_room(self.protocol.ring as Tick, tick);
                }
            }
            LoaderAction::Report | LoaderAction::AwaitRoom => {}
            LoaderAction::Fetch => {
                // Members take jobs in turn, and there may be too few to go round.
                let turn = tick as usize / self.teams();
                for part in (0..self.parts()).filter(|part| (turn + part % (1 + turn % 3)) % team == member) {
                    if self.is_fed(stage) {
                        self.use_link(Step::Poll, stage, tick, part);
                    } else if self.protocol.stages[stage].copies_inputs {
                        self.copy(
                            block,
                            None,
                            Word::Inbox { block, slot, part },
                            tick,
                            Barrier::Full { slot },
                        );
                        continue;
                    }
                    self.access(Step::Write, Word::Inbox { block, slot, part }, self.stamp(tick));
                }
            }
            LoaderAction::Deliver => {
                let copies = self.steps.iter().rev().take_while(|step| matches!(step, Step::Copy(_))).count();
                self.arrive(Barrier::Full { slot }, copies);
            }
        }
    }

    fn await_room(&mut self, room: Tick, tick: Tick) {
        let needed = self.passed(self.stage + 1) + tick + 1 - room;
        for block in self.blocks_of(self.stage + 1).filter(|_| needed > 0) {
            self.access(Step::Reach, Word::Received { block }, needed);
        }
    }

    /// Accesses the link into a stage.
    fn use_link(&mut self, step: fn(usize, Tick) -> Step, stage: usize, tick: Tick, part: usize) {
        let (Protocol { groups, ring, .. }, tag) = (self.protocol, self.passed(stage) + tick);
        let word = match stage % groups {
            0 => Word::BetweenPasses { buffer: stage / groups % self.launch.buffers, slot: tick, part },
            group => Word::Ring { group, slot: tag % *ring as Tick, part },
        };
        self.access(step, word, tag);
    }

    fn compute(&mut self, warp: usize, action: Action, tick: Tick) {
        let (block, inbox) = (self.block, self.protocol.inbox as Tick);
        let (slot, own) = (tick % inbox, self.part_of(warp));
        match action {
            Action::AwaitInbox => self.wait(Barrier::Full { slot }, tick / inbox),
            Action::ReadInbox => {
                for part in 0..self.parts() {
                    self.access(Step::Read, Word::Inbox { block, slot, part }, self.stamp(tick));
                }
            }
            Action::ReleaseInbox => self.arrive(Barrier::Empty { slot }, 0),
            Action::Send(exchange) => self.send(exchange, own, tick),
            Action::Await(exchange) => self.receive(exchange, warp, tick),
            Action::AwaitPrevious(exchange) => match self.protocol.span {
                Span::Copied => self.receive(exchange, warp, tick - self.protocol.subtiles as Tick),
                Span::ThroughL2 if tick == 0 => {}
                _ => self.receive(exchange, warp, tick - 1),
            },
            Action::Pool(product) => self.pool(warp, 10 * self.stamp(tick) + self.pools_before(product)),
            Action::Use(exchange) => {
                let sent = tick - self.shape(exchange).1;
                for part in self.needed_parts() {
                    self.access(Step::Read, self.exchanged(block, exchange, sent, part), self.stamp(sent));
                }
            }
            Action::HandOver => {
                if let Some(own) = own.filter(|_| self.is_fed(self.stage + 1)) {
                    self.use_link(Step::Write, self.stage + 1, tick, own);
                }
            }
        }
    }
}

/// Words and barriers.
impl Writer<'_> {
    pub fn guard(&mut self, guard: Guard, write: impl FnOnce(&mut Self)) {
        if self.launch.omitted != Some(guard) {
            write(self);
        }
    }

    fn word(&mut self, word: Word) -> usize {
        *self.words.entry(word).or_insert_with(|| {
            self.script.words.push(word);
            self.script.words.len() - 1
        })
    }

    pub fn access(&mut self, step: fn(usize, Tick) -> Step, word: Word, tick: Tick) {
        let word = self.word(word);
        self.steps.push(step(word, tick));
    }

    fn barrier(&mut self, place: Place) -> usize {
        let (&Protocol { blocks, team, shares, .. }, loaders, warps) =
            (self.protocol, self.helpers(), self.warps());
        *self.barriers.entry(place).or_insert_with(|| {
            let arrivals = match place {
                Place::Shared { barrier: Barrier::Full { .. }, .. } => team,
                Place::Shared { barrier: Barrier::Landed { .. }, .. } => 1,
                Place::Hardware { meeting: Meeting::Shares { .. }, .. } => shares,
                Place::Shared { .. } | Place::Hardware { meeting: Meeting::ComputeWarps, .. } => warps,
                Place::Hardware { meeting: Meeting::Block, .. } => loaders + warps,
                Place::Hardware { meeting: Meeting::Cluster, .. } => blocks * (loaders + warps),
            };
            self.script.barriers.push((arrivals, matches!(place, Place::Hardware { .. })));
            self.script.barriers.len() - 1
        })
    }

    /// Each thread of the block looks after one barrier.
    fn each_barrier(&mut self, stage: usize, step: fn(usize) -> Step) {
        let slots = 0..self.protocol.inbox as Tick;
        let inbox = slots.flat_map(|slot| [Barrier::Full { slot }, Barrier::Empty { slot }]);
        let each = usize::from(self.is_cluster()) + 2 * usize::from(self.protocol.span == Span::Copied);
        let exchanges = self.exchange_slots(stage).into_iter().flat_map(|(exchange, slot)| {
            [Barrier::Exchange { exchange, slot }, Barrier::Landed { exchange, slot }].into_iter().take(each)
        });
        for barrier in inbox.chain(exchanges).skip(32 * self.warp).take(32) {
            let barrier = self.barrier(Place::Shared { block: self.block, stage, barrier });
            self.steps.push(step(barrier));
        }
    }

    /// Starts a copy of a tick into a block's shared memory.
    pub fn copy(&mut self, block: usize, source: Option<Word>, word: Word, tick: Tick, barrier: Barrier) {
        let barrier = self.barrier(Place::Shared { block, stage: self.stage, barrier });
        let (source, word) = (source.map(|source| self.word(source)), self.word(word));
        self.steps.push(Step::Copy(Copy { block, source, word, tick: self.stamp(tick), barrier }));
    }

    fn own(&mut self, barrier: Barrier) -> usize {
        self.barrier(Place::Shared { block: self.block, stage: self.stage, barrier })
    }

    pub fn arrive(&mut self, barrier: Barrier, expected_copies: usize) {
        let barrier = self.own(barrier);
        self.steps.push(Step::Arrive { barrier, expected_copies });
    }

    pub fn wait(&mut self, barrier: Barrier, round: Tick) {
        let barrier = self.own(barrier);
        self.steps.push(Step::Wait { barrier, round });
    }

    fn venue(&mut self, meeting: Meeting) -> usize {
        let block = if meeting == Meeting::Cluster { self.blocks_of(self.stage).start } else { self.block };
        self.barrier(Place::Hardware { block, meeting })
    }

    fn come_to(&mut self, meeting: Meeting) {
        let barrier = self.venue(meeting);
        *self.meetings.entry(meeting).or_default() += 1;
        self.steps.push(Step::Arrive { barrier, expected_copies: 0 });
    }

    fn stay_at(&mut self, meeting: Meeting) {
        let barrier = self.venue(meeting);
        self.steps.push(Step::Wait { barrier, round: self.meetings[&meeting] - 1 });
    }

    pub fn meet(&mut self, meeting: Meeting) {
        self.come_to(meeting);
        self.stay_at(meeting);
    }
}

/// Where things are.
impl Writer<'_> {
    pub fn is_cluster(&self) -> bool {
        self.protocol.span == Span::Cluster
    }

    fn teams(&self) -> usize {
        self.protocol.loaders / self.protocol.team
    }

    fn helpers(&self) -> usize {
        self.protocol.loaders + self.protocol.couriers
    }

    pub fn warps(&self) -> usize {
        self.protocol.chunks * self.protocol.shares
    }

    pub fn parts(&self) -> usize {
        self.protocol.blocks * self.protocol.chunks * self.protocol.owners
    }

    /// What a compute warp contributes, if it is an owner.
    fn part_of(&self, warp: usize) -> Option<usize> {
        let owning = self.protocol.chunks * self.protocol.owners;
        (warp < owning).then_some(self.block % self.protocol.blocks * owning + warp)
    }

    fn needed_parts(&self) -> Vec<usize> {
        match self.protocol.span {
            Span::OneBlock => (0..self.warps()).filter_map(|warp| self.part_of(warp)).collect(),
            _ => (0..self.parts()).collect(),
        }
    }

    pub fn blocks_of(&self, stage: usize) -> Range<usize> {
        let group = stage % self.protocol.groups;
        group * self.protocol.blocks..(group + 1) * self.protocol.blocks
    }

    fn is_fed(&self, stage: usize) -> bool {
        self.protocol.stages.get(stage).is_some_and(|stage| stage.is_fed)
    }

    /// The ticks of the passes before a stage's.
    fn passed(&self, stage: usize) -> Tick {
        (stage / self.protocol.groups) as Tick * self.ticks
    }

    /// What a tick leaves in a tile. A gap between passes keeps their zeros and initial states apart.
    pub fn stamp(&self, tick: Tick) -> Tick {
        1000 * (self.stage / self.protocol.groups) as Tick + tick
    }

    /// The slots of an exchange, and the ticks between sending and using.
    pub fn shape(&self, exchange: usize) -> (Tick, Tick) {
        let (slots, delay) = self.protocol.stages[self.stage].exchanges[exchange];
        (slots as Tick, delay as Tick)
    }

    fn exchange_slots(&self, stage: usize) -> Vec<(usize, Tick)> {
        let exchanges = self.protocol.stages[stage].exchanges.iter().enumerate();
        exchanges.flat_map(|(index, &(slots, _))| (0..slots as Tick).map(move |slot| (index, slot))).collect()
    }

    pub fn exchanged(&self, block: usize, exchange: usize, tick: Tick, part: usize) -> Word {
        Word::Exchange { block, exchange, slot: tick.rem_euclid(self.shape(exchange).0), part }
    }
}
