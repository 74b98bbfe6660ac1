//! Sums of matmuls, whose kernel takes whole vectors of everything but the left sides.

use wavefold_ir::nests::NodeId;
use wavefold_ir::{Binary, DType, Layout};

use super::Emitter;
use crate::compiler::cell::code::{Action, Factors, Kernel, MatMuls, Operand, Task};
use crate::compiler::cell::expression::Strided;
use crate::compiler::cell::slots::SlotSpec;
use crate::kernels::{Direction, LONGEST_SUM, Packing, Reducing};

impl Emitter<'_> {
    /// A value from each of whose rows whole vectors can be read.
    fn with_room(&mut self, id: NodeId) -> Operand {
        let operand = self.operand(id);
        if self.has_room(operand) {
            return operand;
        }
        if !self.roomy.contains_key(&id) {
            let copy = self.slot(self.spec(id));
            self.copy(self.phases[id], operand, copy);
            self.roomy.insert(id, copy);
        }
        self.roomy[&id]
    }

    /// A matmul as the product of each row with each column of a matrix that is the same for a whole block.
    pub(super) fn dots(&mut self, id: NodeId) -> Operand {
        let (&[left, matrix], vectors) = (self.cell[id].args(), self.storage.vectors) else {
            unreachable!("a matmul has two arguments")
        };
        let ([_, k, n], stored) =
            (self.cell[matrix].shape.as_matrix().expect("verified"), self.operand(matrix));
        let pitch = if self.storage.holds_packed(&self.cell[matrix]) {
            Packing::new(k, n, vectors).panel
        } else {
            stored.row
        };
        let transposed = Strided {
            slot: stored.slot,
            layout: Layout { start: stored.column, dimensions: vec![(n, 1), (k, pitch)] },
        };
        let columns = self.densified(&transposed, DType::F32, self.spec(matrix)).slot;

        let (left, out) = (self.operand(left), self.result(id));
        let run = (vectors.reduction_kernel)(Reducing {
            op: Binary::Add,
            of_products: true,
            direction: Direction::Along,
        });
        for column in 0..n {
            let args = [left, Operand { slot: columns, column: column * k, width: k, rows: 1, row: k }, left];
            let kernel = Kernel {
                run,
                args,
                repeats: [false; 3],
                width: k,
                rounded_width: k,
                dtype: DType::F32,
                words: None,
            };
            self.instruction(self.phases[id], Action::Kernel(kernel), Operand { column, width: 1, ..out });
        }
        out
    }

    pub(super) fn sum(&mut self, id: NodeId, terms: &[NodeId], addend: Option<NodeId>) -> Operand {
        let (cell, storage, phases) = (self.cell, self.storage, self.phases);
        let dimensions = |term: NodeId| {
            cell[cell[term].args()[1]].shape.as_matrix().expect("verified matmuls have a matrix")
        };
        let [blocks, _, n] = dimensions(terms[0]);
        let format = storage.format(&cell[cell[terms[0]].args()[1]]);
        let run = storage.vectors.matmul_kernel(format).expect("matrices are packed for a kernel");
        let mut sum = addend.map(|addend| self.with_room(addend));
        // What is computed ahead is the addend of the rest.
        for group in terms.chunk_by(|&a, &b| phases[a] == phases[b]) {
            let factors = group.iter().map(|&term| {
                let (left, matrix, [_, k, _]) =
                    (cell[term].args()[0], cell[term].args()[1], dimensions(term));
                let panel =
                    storage.holds_packed(&cell[matrix]).then(|| Packing::new(k, n, storage.vectors).panel);
                let right = if panel.is_some() { self.operand(matrix) } else { self.with_room(matrix) };
                Factors { left: self.operand(left), right, k, panel }
            });
            let (factors, phase, is_last) =
                (factors.collect(), phases[group[0]], group.last() == terms.last());
            let is_own = |&term: &NodeId| self.loops.rows > 1 && !self.spec(cell[term].args()[1]).is_shared;
            let has_own_matrices = group.iter().any(is_own);

            let (spec, columns) = (
                self.spec(if is_last { id } else { group[0] }),
                blocks.saturating_sub(1) * n + self.whole_vectors(n),
            );
            // The last vector of a narrow row may spill into the next, if that is stored later and only once.
            let may_spill =
                blocks == 1 && n < storage.vectors.lanes && dimensions(group[0])[1] <= LONGEST_SUM;
            let row = if may_spill || columns <= spec.row { spec.row } else { self.whole_vectors(columns) };
            let can_be_stored = is_last && (spec.rows == 1 || columns == spec.width);
            let target = can_be_stored.then(|| self.target(id, columns)).flatten();
            let out = target.unwrap_or_else(|| self.slot(SlotSpec { row, ..spec }));
            let addend = sum.replace(out);
            self.task(
                phase,
                Task::MatMuls(MatMuls {
                    run,
                    format,
                    terms: factors,
                    addend,
                    blocks,
                    n,
                    has_own_matrices,
                    out,
                }),
            );
        }
        sum.expect("a sum has a term")
    }
}
