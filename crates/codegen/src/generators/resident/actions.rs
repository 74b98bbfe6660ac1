//! The order in which a compute warp waits, multiplies and sends. Kernels are written from it, and checked on it.

use super::group::Group;
use super::iteration::Iteration;
use crate::cell::matmuls::Matmul;
use crate::cuda::Format;
use crate::plan::Scope;
use crate::plan::protocol::Action;

impl Iteration {
    pub fn last_phase(&self) -> usize {
        self.exchanges.last().map_or(0, |last| last.phase)
    }

    pub fn in_phase(&self, phase: usize) -> impl Iterator<Item = usize> {
        (0..self.exchanges.len()).filter(move |&index| self.exchanges[index].phase == phase)
    }

    /// Whether only its own block gets an exchange.
    pub fn stays(&self, exchange: usize, group: Group) -> bool {
        group.scope == Scope::OneBlock || self.exchanges[exchange].is_scattered
    }

    /// Whether an operand gets a scale for each row at each step: before it is sent if it stays, and else on arrival.
    pub fn is_rescaled(&self, exchange: usize, group: Group) -> bool {
        // Only two parts fill the place of the f32 that has arrived.
        let is_possible = |format: Format| format.parts() == 2 || self.stays(exchange, group);
        group.rescales && self.exchanges[exchange].if_scaled.is_some_and(is_possible)
    }

    /// Whether the inputs are multiplied while the first phase's values are on their way, as no carried one is.
    pub fn defers_inputs(&self) -> bool {
        self.exchanges.first().is_some_and(|first| first.phase == 1)
            && self.in_phase(1).all(|index| !self.is_late[self.exchanges[index].sent])
    }

    /// The exchanges in the order in which they are sent.
    pub fn sent(&self, group: Group) -> impl Iterator<Item = usize> {
        self.actions(group)
            .into_iter()
            .filter_map(|action| if let Action::Send(index) = action { Some(index) } else { None })
    }

    pub fn actions(&self, group: Group) -> Vec<Action> {
        // A carried exchange is awaited as late as it can be, so that it arrives meanwhile: with several sub-tiles
        // the previous iteration is another one's.
        let awaited = if group.scope == Scope::OneBlock { 1 } else { self.exchanges.len() };
        let awaits = || self.in_phase(0).take(awaited).map(Action::AwaitPrevious);
        let awaits_own = group.subtiles == 1 || group.scope == Scope::Copied;
        let of_inputs = || {
            let reductions = self.split_k_reductions(group, |matmul| self.is_of_input(matmul));
            [Action::MultiplyInputs, Action::ReleaseInbox].into_iter().chain(reductions)
        };
        let deferred = |phase: usize| of_inputs().filter(move |_| phase == 1 && self.defers_inputs());
        let mut actions = vec![Action::AwaitInbox, Action::ReadInbox];
        actions.extend(of_inputs().filter(|_| !self.defers_inputs()));
        actions.extend(awaits().filter(|_| awaits_own).chain(self.uses(0, group)));
        for phase in 1..=self.last_phase() {
            actions.extend(self.sends(phase, group));
            let scattering = self.scattering(phase);
            if scattering.is_none() {
                actions.extend(deferred(phase));
            }
            // One meeting serves all that stays within the block.
            let (staying, crossing): (Vec<_>, Vec<_>) =
                self.in_phase(phase).partition(|&index| self.stays(index, group));
            actions.extend(staying.into_iter().take(1).chain(crossing).map(Action::Await));
            actions.extend(self.uses(phase, group));
            if let Some(index) = scattering {
                actions.extend([Action::ScatterSums(index)].into_iter().chain(deferred(phase)));
                actions.extend([Action::AwaitSums(index), Action::AddSums(index)]);
            }
        }
        actions.extend(awaits().filter(|_| !awaits_own).chain(self.sends(0, group)));
        actions.push(Action::HandOver);
        actions
    }

    fn sends(&self, phase: usize, group: Group) -> Vec<Action> {
        let measured =
            self.in_phase(phase).filter(|&index| self.is_rescaled(index, group) && self.stays(index, group));
        let mut actions = Vec::from_iter(measured.map(Action::Measure));
        actions.extend((!actions.is_empty()).then_some(Action::Meet));
        actions.extend(self.in_phase(phase).map(Action::Send));
        actions
    }

    /// What follows the arrival of a phase's values.
    fn uses(&self, phase: usize, group: Group) -> Vec<Action> {
        let rescaled =
            self.in_phase(phase).filter(|&index| self.is_rescaled(index, group) && !self.stays(index, group));
        let rescaled = Vec::from_iter(rescaled);
        let mut actions = Vec::new();
        for act in [Action::FindLargest, Action::Rescale].into_iter().filter(|_| !rescaled.is_empty()) {
            actions.extend(rescaled.iter().copied().map(act).chain([Action::Meet]));
        }
        for index in self.in_phase(phase) {
            let exchange = self.exchanges[index];
            let is_done = move |matmul: &Matmul| !exchange.is_reduction && exchange.node == matmul.operand;
            actions.extend([Action::Use(index)].into_iter().chain(self.split_k_reductions(group, is_done)));
        }
        actions
    }

    fn split_k_reductions(
        &self,
        group: Group,
        is_done: impl Fn(&Matmul) -> bool,
    ) -> impl Iterator<Item = Action> {
        let is_due =
            move |&at: &usize| is_done(&self.matmuls[at]) && self.split_k_gates(&self.matmuls[at], group) > 0;
        (0..self.matmuls.len()).filter(is_due).map(Action::ReduceKSlices)
    }

    /// The gates of a matmul whose K slices are added up after it.
    pub fn split_k_gates(&self, matmul: &Matmul, group: Group) -> usize {
        if group.k_slices > 1 && !self.is_scattered(matmul) { self.finished(matmul).count() } else { 0 }
    }
}

/// The barriers and slots that a group needs for some cells.
impl Group {
    /// The slots of all exchanges, in the cell that has most.
    pub fn all_slots(self, iterations: &[Iteration]) -> usize {
        let slots = |iteration: &Iteration| {
            iteration.exchanges.iter().map(|exchange| self.slots(exchange.phase == 0)).sum()
        };
        iterations.iter().map(slots).max().unwrap_or(0)
    }

    /// The barriers that come first in shared memory.
    pub fn barriers(self, iterations: &[Iteration]) -> usize {
        2 * self.inbox + self.barriers_per_slot() * self.all_slots(iterations)
    }
}
