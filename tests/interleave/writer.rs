//! Spells a launch out as a script, the way the CUDA prelude does.

use std::collections::HashMap;
use std::ops::Range;

use wavefold_codegen::protocol::{Action, ProducerAction, Protocol, Scope};

use super::script::{Copy, Iteration, Script, Step, Word};
use super::{Guard, Launch};

/// A barrier in shared memory, which lasts for one pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Barrier {
    Full { slot: Iteration },
    Empty { slot: Iteration },
    Exchange { exchange: usize, slot: Iteration },
    Landed { exchange: usize, slot: Iteration },
}

/// A barrier of the hardware, named for who meets at it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Meeting {
    Block,
    ComputeWarps,
    Cluster,
    KSlices { octet: usize },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Shared { block: usize, layer: usize, barrier: Barrier },
    Hardware { block: usize, meeting: Meeting },
}

pub(super) struct Writer<'l> {
    pub launch: &'l Launch,
    pub protocol: &'l Protocol,
    /// Of one pass.
    pub iterations: Iteration,
    script: Script,
    words: HashMap<Word, usize>,
    barriers: HashMap<Place, usize>,
    /// The warp being written, which counts producers and all-gather warps first, and its meetings and steps so far.
    pub layer: usize,
    pub block: usize,
    warp: usize,
    meetings: HashMap<Meeting, Iteration>,
    pub steps: Vec<Step>,
}

pub fn write(launch: &Launch) -> Script {
    let protocol = &launch.protocol;
    let mut writer = Writer {
        launch,
        protocol,
        iterations: (launch.steps * protocol.subtiles) as Iteration,
        script: Script { blocks: protocol.groups * protocol.blocks, ..Script::default() },
        words: HashMap::new(),
        barriers: HashMap::new(),
        layer: 0,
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

/// Passes and iterations.
impl Writer<'_> {
    fn run(&mut self) {
        let Protocol { blocks, producers, groups, .. } = *self.protocol;
        for layer in (self.block / blocks..self.protocol.layers.len()).step_by(groups) {
            self.layer = layer;
            self.begin_pass();
            match self.warp.checked_sub(producers) {
                None => self.producer_pass(),
                Some(all_gather_warp) if all_gather_warp < self.protocol.all_gather_warps => {
                    self.all_gather_warp_pass(all_gather_warp)
                }
                Some(_) => self.compute_pass(),
            }
        }
        // Shared memory goes when the block's last warp does.
        self.meet(Meeting::Block);
        self.each_barrier(self.layer, Step::Retire);
        self.meetings.clear();
        let role =
            self.warp.checked_sub(self.helpers()).map_or(("producer", self.warp), |warp| ("warp", warp));
        let name = format!("{} {} of block {}", role.0, role.1, self.block);
        self.script.warps.push((name, std::mem::take(&mut self.steps)));
    }

    fn begin_pass(&mut self) {
        let Protocol { inbox, groups, .. } = *self.protocol;
        if let Some(earlier) = self.layer.checked_sub(groups) {
            self.guard(Guard::MeetBeforeReset, |it| it.meet(Meeting::Block));
            self.each_barrier(earlier, Step::Retire);
        }
        self.each_barrier(self.layer, Step::SetUp);
        let (block, mut tiles) = (self.block, Vec::new());
        for part in 0..self.parts() {
            tiles.extend((0..inbox as Iteration).map(|slot| Word::Inbox { block, slot, part }));
            let slots = self.exchange_slots(self.layer).into_iter();
            tiles.extend(slots.map(|(exchange, slot)| Word::Exchange { block, exchange, slot, part }));
        }
        let zero = self.stamp(-1 - self.protocol.subtiles as Iteration);
        for word in tiles.into_iter().skip(self.warp).step_by(self.helpers() + self.warps()) {
            self.access(Step::Write, word, zero);
        }
        self.guard(Guard::MeetAfterReset, |it| it.meet(Meeting::Block));
        if self.is_cluster() {
            self.guard(Guard::MeetCluster, |it| it.come_to(Meeting::Cluster));
        }
    }

    fn producer_pass(&mut self) {
        let protocol = self.protocol;
        for iteration in
            ((self.warp / protocol.producer_set) as Iteration..self.iterations).step_by(self.producer_sets())
        {
            protocol.layers[self.layer].producer.iter().for_each(|&action| self.load(action, iteration));
        }
        self.await_cluster();
    }

    fn compute_pass(&mut self) {
        let (layer, warp) = (&self.protocol.layers[self.layer], self.warp - self.helpers());
        for exchange in 0..layer.exchanges.len() {
            for iteration in -self.shape(exchange).1..0 {
                for part in (warp..self.parts()).step_by(self.warps()) {
                    let word = self.exchanged(self.block, exchange, iteration, part);
                    self.access(Step::Write, word, self.stamp(iteration));
                }
            }
        }
        self.guard(Guard::MeetAfterState, |it| it.meet(Meeting::ComputeWarps));
        self.await_cluster();
        for iteration in 0..self.iterations {
            layer.compute.iter().for_each(|&action| self.compute(warp, action, iteration));
        }
        for exchange in 0..layer.exchanges.len() {
            if self.is_cluster() && self.shape(exchange).1 > 0 {
                self.guard(Guard::AwaitLastRound, |it| it.receive(exchange, warp, it.iterations - 1));
            }
        }
    }

    fn await_cluster(&mut self) {
        if self.is_cluster() {
            self.guard(Guard::MeetCluster, |it| it.stay_at(Meeting::Cluster));
        }
    }

    fn load(&mut self, action: ProducerAction, iteration: Iteration) {
        let (layer, block, producer_set) = (self.layer, self.block, self.protocol.producer_set);
        let (inbox, member) = (self.protocol.inbox as Iteration, self.warp % producer_set);
        let slot = iteration % inbox;
        match action {
            ProducerAction::AwaitSlot => self.wait(Barrier::Empty { slot }, iteration / inbox - 1),
            ProducerAction::Report if self.warp == 0 => {
                let received = self.passed(layer) + (iteration + 1 - inbox).max(0);
                if iteration >= inbox || self.launch.omitted != Some(Guard::ReportEarlierPasses) {
                    self.access(Step::Write, Word::Received { block }, received);
                }
            }
            ProducerAction::AwaitRoom if member == 0 && self.is_fed(layer + 1) => {
                if (layer + 1).is_multiple_of(self.protocol.groups) {
                    let room = self.launch.buffers as Iteration * self.iterations;
                    self.guard(Guard::AwaitBuffer, |it| it.await_room(room, iteration));
                } else {
                    self.await_room(self.protocol.ring as Iteration, iteration);
                }
            }
            ProducerAction::Report | ProducerAction::AwaitRoom => {}
            ProducerAction::Fetch => {
                // Members take jobs in turn, and there may be too few to go round.
                let turn = iteration as usize / self.producer_sets();
                for part in
                    (0..self.parts()).filter(|part| (turn + part % (1 + turn % 3)) % producer_set == member)
                {
                    if self.is_fed(layer) {
                        self.use_link(Step::Poll, layer, iteration, part);
                    } else if self.protocol.layers[layer].copies_inputs {
                        self.copy(
                            block,
                            None,
                            Word::Inbox { block, slot, part },
                            iteration,
                            Barrier::Full { slot },
                        );
                        continue;
                    }
                    self.access(Step::Write, Word::Inbox { block, slot, part }, self.stamp(iteration));
                }
            }
            ProducerAction::Deliver => {
                let copies = self.steps.iter().rev().take_while(|step| matches!(step, Step::Copy(_))).count();
                self.arrive(Barrier::Full { slot }, copies);
            }
        }
    }

    fn await_room(&mut self, room: Iteration, iteration: Iteration) {
        let needed = self.passed(self.layer + 1) + iteration + 1 - room;
        for block in self.blocks_of(self.layer + 1).filter(|_| needed > 0) {
            self.access(Step::Reach, Word::Received { block }, needed);
        }
    }

    /// Accesses the link into a layer.
    fn use_link(
        &mut self,
        step: fn(usize, Iteration) -> Step,
        layer: usize,
        iteration: Iteration,
        part: usize,
    ) {
        let (Protocol { groups, ring, .. }, tag) = (self.protocol, self.passed(layer) + iteration);
        let word = match layer % groups {
            0 => Word::BetweenPasses { buffer: layer / groups % self.launch.buffers, slot: iteration, part },
            group => Word::Ring { group, slot: tag % *ring as Iteration, part },
        };
        self.access(step, word, tag);
    }

    fn compute(&mut self, warp: usize, action: Action, iteration: Iteration) {
        let (block, inbox) = (self.block, self.protocol.inbox as Iteration);
        let (slot, own) = (iteration % inbox, self.part_of(warp));
        match action {
            Action::AwaitInbox => self.wait(Barrier::Full { slot }, iteration / inbox),
            Action::ReadInbox | Action::MultiplyInputs => {
                for part in 0..self.parts() {
                    self.access(Step::Read, Word::Inbox { block, slot, part }, self.stamp(iteration));
                }
            }
            Action::ReleaseInbox => self.arrive(Barrier::Empty { slot }, 0),
            Action::Measure(exchange) => self.post_largest(exchange, warp, iteration),
            Action::Send(exchange) => {
                if self.protocol.layers[self.layer].compute.contains(&Action::Measure(exchange)) {
                    self.read_largest(exchange, iteration);
                }
                self.send(exchange, own, iteration);
            }
            Action::Await(exchange) => self.receive(exchange, warp, iteration),
            Action::AwaitPrevious(exchange) => match self.protocol.scope {
                Scope::Copied => {
                    self.receive(exchange, warp, iteration - self.protocol.subtiles as Iteration)
                }
                Scope::ThroughL2 if iteration == 0 => {}
                _ => self.receive(exchange, warp, iteration - 1),
            },
            Action::ReduceKSlices(product) => self.split_k_reduction(
                warp,
                10 * self.stamp(iteration) + self.split_k_reductions_before(product),
            ),
            Action::FindLargest(exchange) => self.find_largest(exchange, warp, iteration),
            Action::Rescale(exchange) => self.rescale(exchange, warp, iteration),
            Action::Meet => self.meet(Meeting::ComputeWarps),
            Action::Use(exchange) => self.use_exchange(exchange, iteration),
            Action::ScatterSums(exchange) => self.scatter_sums(exchange, warp, iteration),
            Action::AwaitSums(exchange) => self.await_sums(exchange, iteration),
            Action::AddSums(exchange) => self.add_sums(exchange, warp, iteration),
            Action::HandOver => {
                if let Some(own) = own.filter(|_| self.is_fed(self.layer + 1)) {
                    self.use_link(Step::Write, self.layer + 1, iteration, own);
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

    pub fn access(&mut self, step: fn(usize, Iteration) -> Step, word: Word, iteration: Iteration) {
        let word = self.word(word);
        self.steps.push(step(word, iteration));
    }

    fn barrier(&mut self, place: Place) -> usize {
        let (&Protocol { blocks, producer_set, k_slices, .. }, producers, warps) =
            (self.protocol, self.helpers(), self.warps());
        *self.barriers.entry(place).or_insert_with(|| {
            let arrivals = match place {
                Place::Shared { barrier: Barrier::Full { .. }, .. } => producer_set,
                Place::Shared { barrier: Barrier::Landed { .. }, .. } => 1,
                Place::Hardware { meeting: Meeting::KSlices { .. }, .. } => k_slices,
                Place::Shared { .. } | Place::Hardware { meeting: Meeting::ComputeWarps, .. } => warps,
                Place::Hardware { meeting: Meeting::Block, .. } => producers + warps,
                Place::Hardware { meeting: Meeting::Cluster, .. } => blocks * (producers + warps),
            };
            self.script.barriers.push((arrivals, matches!(place, Place::Hardware { .. })));
            self.script.barriers.len() - 1
        })
    }

    /// Each thread of the block looks after one barrier.
    fn each_barrier(&mut self, layer: usize, step: fn(usize) -> Step) {
        let slots = 0..self.protocol.inbox as Iteration;
        let inbox = slots.flat_map(|slot| [Barrier::Full { slot }, Barrier::Empty { slot }]);
        let each = usize::from(self.is_cluster()) + 2 * usize::from(self.protocol.scope == Scope::Copied);
        let exchanges = self.exchange_slots(layer).into_iter().flat_map(|(exchange, slot)| {
            [Barrier::Exchange { exchange, slot }, Barrier::Landed { exchange, slot }].into_iter().take(each)
        });
        for barrier in inbox.chain(exchanges).skip(32 * self.warp).take(32) {
            let barrier = self.barrier(Place::Shared { block: self.block, layer, barrier });
            self.steps.push(step(barrier));
        }
    }

    /// Starts a copy of an iteration into a block's shared memory.
    pub fn copy(
        &mut self,
        block: usize,
        source: Option<Word>,
        word: Word,
        iteration: Iteration,
        barrier: Barrier,
    ) {
        let barrier = self.barrier(Place::Shared { block, layer: self.layer, barrier });
        let (source, word) = (source.map(|source| self.word(source)), self.word(word));
        self.steps.push(Step::Copy(Copy { block, source, word, iteration: self.stamp(iteration), barrier }));
    }

    fn own(&mut self, barrier: Barrier) -> usize {
        self.barrier(Place::Shared { block: self.block, layer: self.layer, barrier })
    }

    pub fn arrive(&mut self, barrier: Barrier, expected_copies: usize) {
        let barrier = self.own(barrier);
        self.steps.push(Step::Arrive { barrier, expected_copies });
    }

    pub fn wait(&mut self, barrier: Barrier, round: Iteration) {
        let barrier = self.own(barrier);
        self.steps.push(Step::Wait { barrier, round });
    }

    fn venue(&mut self, meeting: Meeting) -> usize {
        let block = if meeting == Meeting::Cluster { self.blocks_of(self.layer).start } else { self.block };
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
        self.protocol.scope == Scope::Cluster
    }

    fn producer_sets(&self) -> usize {
        self.protocol.producers / self.protocol.producer_set
    }

    fn helpers(&self) -> usize {
        self.protocol.producers + self.protocol.all_gather_warps
    }

    pub fn warps(&self) -> usize {
        self.protocol.octets * self.protocol.k_slices
    }

    pub fn parts(&self) -> usize {
        self.protocol.blocks * self.protocol.octets * self.protocol.owners
    }

    /// What a compute warp contributes, if it is an owner.
    fn part_of(&self, warp: usize) -> Option<usize> {
        let owning = self.protocol.octets * self.protocol.owners;
        (warp < owning).then_some(self.block % self.protocol.blocks * owning + warp)
    }

    pub fn scope(&self, exchange: usize) -> Scope {
        let stays = self.protocol.layers[self.layer].scattered.contains(&exchange);
        if stays { Scope::OneBlock } else { self.protocol.scope }
    }

    pub fn needed_parts(&self, exchange: usize) -> Vec<usize> {
        match self.scope(exchange) {
            Scope::OneBlock => (0..self.warps()).filter_map(|warp| self.part_of(warp)).collect(),
            _ => (0..self.parts()).collect(),
        }
    }

    pub fn blocks_of(&self, layer: usize) -> Range<usize> {
        let group = layer % self.protocol.groups;
        group * self.protocol.blocks..(group + 1) * self.protocol.blocks
    }

    fn is_fed(&self, layer: usize) -> bool {
        self.protocol.layers.get(layer).is_some_and(|layer| layer.is_fed)
    }

    /// The iterations of the passes before a layer's.
    fn passed(&self, layer: usize) -> Iteration {
        (layer / self.protocol.groups) as Iteration * self.iterations
    }

    /// What an iteration leaves in a tile. A gap between passes keeps their zeros and initial states apart.
    pub fn stamp(&self, iteration: Iteration) -> Iteration {
        1000 * (self.layer / self.protocol.groups) as Iteration + iteration
    }

    /// The slots of an exchange, and the iterations between sending and using.
    pub fn shape(&self, exchange: usize) -> (Iteration, Iteration) {
        let (slots, delay) = self.protocol.layers[self.layer].exchanges[exchange];
        (slots as Iteration, delay as Iteration)
    }

    fn exchange_slots(&self, layer: usize) -> Vec<(usize, Iteration)> {
        let exchanges = self.protocol.layers[layer].exchanges.iter().enumerate();
        exchanges
            .flat_map(|(index, &(slots, _))| (0..slots as Iteration).map(move |slot| (index, slot)))
            .collect()
    }

    pub fn exchanged(&self, block: usize, exchange: usize, iteration: Iteration, part: usize) -> Word {
        Word::Exchange { block, exchange, slot: iteration.rem_euclid(self.shape(exchange).0), part }
    }
}
