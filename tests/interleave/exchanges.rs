//! Spells out how the warps of a group give each other values.

use wavefold_codegen::protocol::{Action, Span};

use super::Guard;
use super::script::{Step, Tick, Word};
use super::writer::{Barrier, Meeting, Writer};

impl Writer<'_> {
    fn in_l2(&self, exchange: usize, tick: Tick, part: usize) -> Word {
        let is_doubled =
            self.protocol.span == Span::Copied && self.launch.omitted != Some(Guard::SecondSlotInL2);
        let slot = tick % (self.shape(exchange).0 << usize::from(is_doubled));
        Word::InL2 { stage: self.stage, exchange, slot, part }
    }

    /// A warp that owns no part only arrives.
    pub fn send(&mut self, exchange: usize, part: Option<usize>, tick: Tick) {
        let (own, span, mut copies) = (self.block, self.protocol.span, 0);
        let barrier = Barrier::Exchange { exchange, slot: tick % self.shape(exchange).0 };
        if let Some(part) = part {
            for block in self.blocks_of(self.stage).filter(|&block| block != own && span == Span::Cluster) {
                self.copy(block, None, self.exchanged(block, exchange, tick, part), tick, barrier);
                copies += 1;
            }
            let word = match span {
                Span::OneBlock | Span::Cluster => self.exchanged(own, exchange, tick, part),
                Span::ThroughL2 | Span::Copied => self.in_l2(exchange, tick, part),
            };
            self.access(Step::Write, word, self.stamp(tick));
        }
        if matches!(span, Span::Cluster | Span::Copied) {
            self.arrive(barrier, copies);
        }
    }

    pub fn receive(&mut self, exchange: usize, warp: usize, tick: Tick) {
        let (slots, stamp) = (self.shape(exchange).0, self.stamp(tick));
        let (slot, round) = (tick.rem_euclid(slots), tick.div_euclid(slots));
        match self.protocol.span {
            Span::OneBlock => self.meet(Meeting::ComputeWarps),
            Span::Cluster => self.wait(Barrier::Exchange { exchange, slot }, round),
            Span::Copied => self.wait(Barrier::Landed { exchange, slot }, round),
            Span::ThroughL2 => {
                for part in (warp..self.parts()).step_by(self.warps()) {
                    self.access(Step::Poll, self.in_l2(exchange, tick, part), stamp);
                    self.access(Step::Write, self.exchanged(self.block, exchange, tick, part), stamp);
                }
                self.meet(Meeting::ComputeWarps);
            }
        }
    }

    pub fn courier_pass(&mut self, courier: usize) {
        let protocol = self.protocol;
        for tick in (courier as Tick..self.ticks).step_by(protocol.couriers) {
            for &action in &protocol.stages[self.stage].compute {
                match action {
                    Action::Send(exchange) if tick + self.shape(exchange).1 < self.ticks => {
                        self.forward(exchange, tick)
                    }
                    _ => {}
                }
            }
        }
    }

    fn forward(&mut self, exchange: usize, tick: Tick) {
        let (own, slots, stamp) = (self.block, self.shape(exchange).0, self.stamp(tick));
        let slot = tick % slots;
        self.wait(Barrier::Exchange { exchange, slot }, tick / slots);
        self.access(Step::Write, Word::Flag { block: own, exchange, slot }, stamp);
        for block in self.blocks_of(self.stage) {
            self.guard(Guard::AwaitFlags, |it| {
                it.access(Step::Reach, Word::Flag { block, exchange, slot }, stamp)
            });
        }
        let landed = Barrier::Landed { exchange, slot };
        self.arrive(landed, self.parts());
        for part in 0..self.parts() {
            let source = self.in_l2(exchange, tick, part);
            self.copy(own, Some(source), self.exchanged(own, exchange, tick, part), tick, landed);
        }
    }

    /// How many pools of a tick come before a product's.
    pub fn pools_before(&self, product: usize) -> Tick {
        let actions = self.protocol.stages[self.stage].compute.iter();
        actions
            .take_while(|&&it| it != Action::Pool(product))
            .filter(|it| matches!(it, Action::Pool(_)))
            .count() as Tick
    }

    pub fn pool(&mut self, warp: usize, stamp: Tick) {
        let (block, chunks) = (self.block, self.protocol.chunks);
        let (chunk, share) = (warp % chunks, warp / chunks);
        self.guard(Guard::MeetBeforePool, |it| it.meet(Meeting::Shares { chunk }));
        for owner in (0..self.protocol.owners).filter(|&owner| owner != share) {
            self.access(Step::Write, Word::Pool { block, warp, owner }, stamp);
        }
        self.guard(Guard::MeetAfterPool, |it| it.meet(Meeting::Shares { chunk }));
        let is_owner = share < self.protocol.owners;
        for other in (chunk..self.warps()).step_by(chunks).filter(|&other| other != warp && is_owner) {
            self.access(Step::Read, Word::Pool { block, warp: other, owner: share }, stamp);
        }
    }
}
