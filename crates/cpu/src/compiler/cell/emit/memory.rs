//! Reads, writes and copies.

use wavefold_ir::nests::{NodeId, Source, Write};

use super::Emitter;
use crate::compiler::address::{AddressMap, FixedAxes};
use crate::compiler::cell::code::{Action, Binding, Operand, Task};
use crate::compiler::cell::layouts::laid_out;
use crate::compiler::cell::phases::Phase;
use crate::compiler::cell::slots::SlotSpec;
use crate::compiler::folds::Fold;
use crate::kernels::{Direction, Reducing, StridedCopy};

impl Emitter<'_> {
    fn bind(&mut self, spec: SlotSpec, map: AddressMap, only_at: FixedAxes) -> Operand {
        let operand = self.slot(SlotSpec { room: Some(map.room()), is_in_scratch: false, ..spec.dense() });
        let bindings = &mut self.draft.routines[spec.phase as usize].bindings;
        bindings.push((operand.slot, Binding::Memory(map.into(), only_at)));
        operand
    }

    /// One of a value's targets, which is then its slot, if so many words from the start of the tensor may be written.
    pub(super) fn target(&mut self, id: NodeId, words: usize) -> Option<Operand> {
        let spec = self.spec(id);
        let candidates = self.writes[id]
            .iter()
            .enumerate()
            .filter(|(_, write)| write.only_at.is_empty() && spec.phase == Phase::Step && !spec.is_shared);
        let maps = candidates.map(|(index, write)| {
            let is_in_ring = self.storage.schedule.rings[write.target.buffer].is_some();
            (is_in_ring, index, AddressMap::to(&write.target, self.loops, self.storage))
        });
        // A ring is aligned, and read again soon.
        let best = maps.filter(|(.., map)| map.is_strided() && words <= map.room());
        let (_, index, map) = best.max_by_key(|&(is_in_ring, ..)| is_in_ring)?;
        self.writes[id].remove(index);
        Some(self.bind(spec, map, FixedAxes::new()))
    }

    /// The slot for a value: one of its targets, or else scratch.
    pub(super) fn result(&mut self, id: NodeId) -> Operand {
        self.target(id, 0).unwrap_or_else(|| self.slot(self.spec(id)))
    }

    pub(super) fn read(&mut self, id: NodeId, source: &Source) -> Operand {
        let (spec, map) = (self.spec(id), AddressMap::new(source, self.loops, self.storage));
        if spec.phase == Phase::Ahead {
            let out = self.slot(spec);
            self.draft.collected.push((map, out.slot));
            return out;
        }
        if map.is_strided() {
            return self.bind(spec, map, FixedAxes::new());
        }
        if self.listable.contains(&id) && spec.phase == Phase::Step && map.is_in_one_piece() {
            return self.listed(spec, map);
        }
        let out = self.slot(SlotSpec { room: Some(spec.dense().words()), ..spec.dense() });
        self.draft.routines[spec.phase as usize].bindings.push((out.slot, Binding::Gathered(map.into())));
        out
    }

    pub(super) fn copy(&mut self, phase: Phase, from: Operand, to: Operand) -> Operand {
        let [source, target] = [from, to].map(|operand| laid_out(&[(to.rows, operand.row), (from.width, 1)]));
        if to.rows == 0 || from.width == 0 {
            return to;
        }
        let copy = StridedCopy::new(&source, &target, 1, self.storage.vectors);
        self.instruction(phase, Action::Copy(copy.into(), from), to)
    }

    pub(super) fn store(&mut self, write: &Write) {
        let (value, map) =
            (self.operand(write.value), AddressMap::to(&write.target, self.loops, self.storage));
        let only_at: FixedAxes =
            write.only_at.iter().map(|(axis, at)| (*axis, at.at(&[], self.storage.sizes))).collect();
        let is_for_some =
            only_at.iter().any(|(axis, _)| [self.loops.along, self.loops.inner].contains(&Some(*axis)));
        if map.is_strided() && !is_for_some {
            let spec = SlotSpec { phase: Phase::Step, is_shared: false, ..self.spec(write.value) };
            let target = self.bind(spec, map, only_at);
            self.copy(Phase::Step, value, target);
        } else {
            self.task(Phase::Step, Task::Scatter { value, map, only_at });
        }
    }

    pub(super) fn fold(&mut self, fold: &Fold) {
        let reducing = Reducing { op: fold.op, of_products: false, direction: Direction::AcrossInOrder };
        let task = Task::Fold {
            run: (self.storage.vectors.reduction_kernel)(reducing),
            terms: self.operand(fold.term),
            initial: AddressMap::new(fold.initial, self.loops, self.storage).into(),
            total: AddressMap::to(fold.target, self.loops, self.storage).into(),
        };
        self.task(Phase::Step, task);
    }
}
