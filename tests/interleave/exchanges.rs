//! Spells out how the warps of a group give each other values.

use wavefold_codegen::protocol::{Action, Scope};

use super::Guard;
use super::script::{Iteration, Step, Word};
use super::writer::{Barrier, Meeting, Writer};

impl Writer<'_> {
    fn in_l2(&self, exchange: usize, iteration: Iteration, part: usize) -> Word {
        let is_doubled =
            self.protocol.scope == Scope::Copied && self.launch.omitted != Some(Guard::SecondSlotInL2);
        let slot = iteration % (self.shape(exchange).0 << usize::from(is_doubled));
        Word::InL2 { layer: self.layer, exchange, slot, part }
    }

    /// A warp that owns no part only arrives.
    pub fn send(&mut self, exchange: usize, part: Option<usize>, iteration: Iteration) {
        let (own, scope, mut copies) = (self.block, self.scope(exchange), 0);
        let barrier = Barrier::Exchange { exchange, slot: iteration % self.shape(exchange).0 };
        if let Some(part) = part {
            for block in self.blocks_of(self.layer).filter(|&block| block != own && scope == Scope::Cluster) {
                self.copy(block, None, self.exchanged(block, exchange, iteration, part), iteration, barrier);
                copies += 1;
            }
            let word = match scope {
                Scope::OneBlock | Scope::Cluster => self.exchanged(own, exchange, iteration, part),
                Scope::ThroughL2 | Scope::Copied => self.in_l2(exchange, iteration, part),
            };
            self.access(Step::Write, word, self.stamp(iteration));
        }
        if matches!(scope, Scope::Cluster | Scope::Copied) {
            self.arrive(barrier, copies);
        }
    }

    pub fn receive(&mut self, exchange: usize, warp: usize, iteration: Iteration) {
        let (slots, stamp) = (self.shape(exchange).0, self.stamp(iteration));
        let (slot, round) = (iteration.rem_euclid(slots), iteration.div_euclid(slots));
        match self.scope(exchange) {
            Scope::OneBlock => self.meet(Meeting::ComputeWarps),
            Scope::Cluster => self.wait(Barrier::Exchange { exchange, slot }, round),
            Scope::Copied => self.wait(Barrier::Landed { exchange, slot }, round),
            Scope::ThroughL2 => {
                for part in (warp..self.parts()).step_by(self.warps()) {
                    self.access(Step::Poll, self.in_l2(exchange, iteration, part), stamp);
                    self.access(Step::Write, self.exchanged(self.block, exchange, iteration, part), stamp);
                }
                self.meet(Meeting::ComputeWarps);
            }
        }
    }

    /// Reads what has arrived for an iteration, and returns the iteration that sent it.
    fn read_arrived(&mut self, exchange: usize, iteration: Iteration) -> Iteration {
        let sent = iteration - self.shape(exchange).1;
        for part in self.needed_parts(exchange) {
            self.access(Step::Read, self.exchanged(self.block, exchange, sent, part), self.stamp(sent));
        }
        sent
    }

    /// A warp's share of a slot, once that has been rewritten.
    fn rescaled(&self, exchange: usize, sent: Iteration, warp: usize) -> Word {
        Word::Rescaled { block: self.block, exchange, slot: sent.rem_euclid(self.shape(exchange).0), warp }
    }

    pub fn post_largest(&mut self, exchange: usize, warp: usize, iteration: Iteration) {
        self.access(Step::Write, Word::Largest { block: self.block, exchange, warp }, self.stamp(iteration));
    }

    pub fn read_largest(&mut self, exchange: usize, iteration: Iteration) {
        for warp in 0..self.warps() {
            self.access(
                Step::Read,
                Word::Largest { block: self.block, exchange, warp },
                self.stamp(iteration),
            );
        }
    }

    pub fn find_largest(&mut self, exchange: usize, warp: usize, iteration: Iteration) {
        self.read_arrived(exchange, iteration);
        self.post_largest(exchange, warp, iteration);
    }

    pub fn rescale(&mut self, exchange: usize, own: usize, iteration: Iteration) {
        self.read_largest(exchange, iteration);
        let sent = self.read_arrived(exchange, iteration);
        self.access(Step::Write, self.rescaled(exchange, sent, own), self.stamp(iteration));
    }

    pub fn use_exchange(&mut self, exchange: usize, iteration: Iteration) {
        let sent = self.read_arrived(exchange, iteration);
        if self.protocol.layers[self.layer].compute.contains(&Action::Rescale(exchange)) {
            for warp in 0..self.warps() {
                self.access(Step::Read, self.rescaled(exchange, sent, warp), self.stamp(iteration));
            }
        }
    }

    pub fn all_gather_warp_pass(&mut self, all_gather_warp: usize) {
        let protocol = self.protocol;
        for iteration in (all_gather_warp as Iteration..self.iterations).step_by(protocol.all_gather_warps) {
            for &action in &protocol.layers[self.layer].compute {
                match action {
                    Action::Send(exchange) if iteration + self.shape(exchange).1 < self.iterations => {
                        self.forward(exchange, iteration)
                    }
                    _ => {}
                }
            }
        }
    }

    fn forward(&mut self, exchange: usize, iteration: Iteration) {
        let (own, slots, stamp) = (self.block, self.shape(exchange).0, self.stamp(iteration));
        let slot = iteration % slots;
        self.wait(Barrier::Exchange { exchange, slot }, iteration / slots);
        self.access(Step::Write, Word::Flag { block: own, exchange, slot }, stamp);
        for block in self.blocks_of(self.layer) {
            self.guard(Guard::AwaitFlags, |it| {
                it.access(Step::Reach, Word::Flag { block, exchange, slot }, stamp)
            });
        }
        let landed = Barrier::Landed { exchange, slot };
        self.arrive(landed, self.parts());
        for part in 0..self.parts() {
            let source = self.in_l2(exchange, iteration, part);
            self.copy(own, Some(source), self.exchanged(own, exchange, iteration, part), iteration, landed);
        }
    }

    /// How many split-K reductions of an iteration come before a product's.
    pub fn split_k_reductions_before(&self, product: usize) -> Iteration {
        let actions = self.protocol.layers[self.layer].compute.iter();
        actions
            .take_while(|&&it| it != Action::ReduceKSlices(product))
            .filter(|it| matches!(it, Action::ReduceKSlices(_)))
            .count() as Iteration
    }

    pub fn split_k_reduction(&mut self, warp: usize, stamp: Iteration) {
        let (block, octets) = (self.block, self.protocol.octets);
        let (octet, k_slice) = (warp % octets, warp / octets);
        self.guard(Guard::MeetBeforeReducing, |it| it.meet(Meeting::KSlices { octet }));
        for owner in (0..self.protocol.owners).filter(|&owner| owner != k_slice) {
            self.access(Step::Write, Word::ReduceKSlices { block, warp, owner }, stamp);
        }
        self.guard(Guard::MeetAfterReducing, |it| it.meet(Meeting::KSlices { octet }));
        let is_owner = k_slice < self.protocol.owners;
        for other in (octet..self.warps()).step_by(octets).filter(|&other| other != warp && is_owner) {
            self.access(Step::Read, Word::ReduceKSlices { block, warp: other, owner: k_slice }, stamp);
        }
    }
}
