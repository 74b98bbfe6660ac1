//! Operands that need not be gathered, since their kernel can take a list of where each row lies.

use wavefold_ir::nests::NodeId;
use wavefold_ir::{Arena, Binary};

use super::Emitter;
use crate::compiler::address::AddressMap;
use crate::compiler::cell::code::{Binding, Operand, Taps, Task};
use crate::compiler::cell::fusion::{Form, Term};
use crate::compiler::cell::slots::SlotSpec;

/// The words that hold an address.
const ADDRESS: usize = size_of::<*mut f32>().div_ceil(size_of::<f32>());

impl Emitter<'_> {
    /// Notes the values that only such a kernel reads.
    pub(super) fn find_listable(&mut self, forms: &Arena<NodeId, Form>) {
        for (id, form) in forms.iter() {
            let lefts = match form {
                Form::MatMuls(terms, _) => terms.iter().map(|&term| self.cell[term].args()[0]).collect(),
                Form::Taps { first, terms, .. } => {
                    terms.iter().map(|term| term.rows).chain([*first]).collect()
                }
                _ => Vec::new(),
            };
            let is_alone = |&left: &NodeId| self.uses[left] == 1 && self.cell[id].shape.rows() == 1;
            let lefts = Vec::from_iter(lefts.into_iter().filter(is_alone));
            self.listable.extend(lefts);
        }
    }

    /// A slot with the address of each point's row.
    pub(super) fn listed(&mut self, spec: SlotSpec, map: AddressMap) -> Operand {
        let out = self.slot(SlotSpec { is_f32: false, is_listed: true, ..spec.flat(ADDRESS) });
        self.draft.routines[spec.phase as usize].bindings.push((out.slot, Binding::Listed(map.into())));
        Operand { width: spec.width, ..out }
    }

    pub(super) fn taps(&mut self, id: NodeId, op: Binary, first: NodeId, terms: &[Term]) -> Operand {
        let run = (self.storage.vectors.tap_kernel)(op, terms[0].weights.is_some());
        let terms = terms
            .iter()
            .map(|term| (self.operand(term.rows), term.weights.map(|weights| self.operand(weights))));
        let (terms, first, out) = (terms.collect(), self.operand(first), self.result(id));
        self.task(self.phases[id], Task::Taps(Taps { run, first, terms, out }));
        out
    }
}
