//! Spells out how the blocks of a group give each other partial sums.

use wavefold_codegen::protocol::Protocol;

use super::script::{Iteration, Step, Word};
use super::writer::{Barrier, Writer};

impl Writer<'_> {
    pub fn scatter_sums(&mut self, exchange: usize, warp: usize, iteration: Iteration) {
        let (&Protocol { blocks, octets, k_slices, .. }, layer) = (self.protocol, self.layer);
        let slot = iteration % self.shape(exchange).0;
        for distance in (warp / octets..blocks).step_by(k_slices) {
            let block = self.blocks_of(layer).start + (self.block + 1 + distance) % blocks;
            let word = Word::Sums { layer, block, exchange, slot, distance, octet: warp % octets };
            if self.is_cluster() {
                self.copy(block, None, word, iteration, Barrier::Exchange { exchange, slot });
            } else {
                self.access(Step::Write, word, self.stamp(iteration));
            }
        }
        if self.is_cluster() {
            self.arrive(Barrier::Exchange { exchange, slot }, if warp == 0 { blocks * octets } else { 0 });
        }
    }

    pub fn await_sums(&mut self, exchange: usize, iteration: Iteration) {
        let slots = self.shape(exchange).0;
        if self.is_cluster() {
            self.wait(Barrier::Exchange { exchange, slot: iteration % slots }, iteration / slots);
        }
    }

    pub fn add_sums(&mut self, exchange: usize, warp: usize, iteration: Iteration) {
        let (&Protocol { blocks, octets, owners, .. }, layer, block) =
            (self.protocol, self.layer, self.block);
        let (slot, step) =
            (iteration % self.shape(exchange).0, if self.is_cluster() { Step::Read } else { Step::Poll });
        for distance in (0..blocks).filter(|_| warp / octets < owners) {
            let word = Word::Sums { layer, block, exchange, slot, distance, octet: warp % octets };
            self.access(step, word, self.stamp(iteration));
        }
    }
}
