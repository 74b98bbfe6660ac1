//! Instructions that take the rows of all the points of a strip together.

use wavefold_ir::nests::{NodeId, NodeKind};
use wavefold_ir::{DType, Op, Reduction};

use super::Emitter;
use crate::compiler::address::AddressMap;
use crate::compiler::cell::code::{Action, Kernel, Operand, Task};
use crate::kernels::scalar::Operation;
use crate::kernels::{Direction, Formula, Reducing, RowKernel};

impl Emitter<'_> {
    /// Whether an argument is one number for a whole row of its user, or for several of its rows.
    fn repeats(&self, arg: NodeId, user: NodeId) -> bool {
        let [own, users] = [arg, user].map(|id| self.spec(id));
        let spans_rows = own.rows == 1 && (users.rows > 1 || own.is_shared && !users.is_shared);
        self.cell[arg].shape.width() == 1 && (self.cell[user].shape.width() > 1 || spans_rows)
    }

    fn kernel(&mut self, id: NodeId, run: RowKernel, args: &[NodeId], is_elementwise: bool) -> Kernel {
        let taken = [0, 1, 2].map(|index| *args.get(index).unwrap_or(&args[0]));
        let width = self.cell[if is_elementwise { id } else { args[0] }].shape.width();
        let words = |value: NodeId| self.cell[value].dtype.words() as u8;
        Kernel {
            run,
            words: is_elementwise.then(|| [words(taken[0]), words(taken[1]), words(taken[2]), words(id)]),
            repeats: taken.map(|arg| is_elementwise && self.repeats(arg, id)),
            args: taken.map(|arg| self.operand(arg)),
            width,
            rounded_width: width,
            dtype: DType::F32,
        }
    }

    pub(super) fn formula(&mut self, id: NodeId, formula: Formula, args: &[NodeId]) -> Operand {
        let run = (self.storage.vectors.row_kernel)(formula).expect("fusion keeps to formulas with kernels");
        let (mut kernel, out) = (self.kernel(id, run, args, true), self.result(id));
        // A vector that is stored in part cannot be read again until it has reached the cache.
        if self.has_room(out)
            && kernel.args.iter().zip(kernel.repeats).all(|(&arg, repeats)| repeats || self.has_room(arg))
        {
            kernel.rounded_width = self.whole_vectors(kernel.width);
        }
        self.instruction(self.phases[id], Action::Kernel(kernel), out)
    }

    pub(super) fn reduce(&mut self, id: NodeId, how: Reduction, factors: &[NodeId]) -> Operand {
        let reducing =
            Reducing { op: how.combine(), of_products: factors.len() == 2, direction: Direction::Along };
        let kernel = self.kernel(id, (self.storage.vectors.reduction_kernel)(reducing), factors, false);
        let out = self.result(id);
        self.instruction(self.phases[id], Action::Kernel(kernel), out)
    }

    pub(super) fn plain(&mut self, id: NodeId) -> Operand {
        let (node, spec, storage) = (&self.cell[id], self.spec(id), self.storage);
        let args: Vec<_> = node.args().iter().map(|&arg| self.operand(arg)).collect();
        match &node.kind {
            NodeKind::Read(source) => self.read(id, source),
            // These have no elements.
            NodeKind::Op(Op::Rearrange(_) | Op::Slice { .. } | Op::Constant(..), _) => self.slot(spec),
            &NodeKind::Op(Op::Check(fault), _) => {
                let fault = storage.schedule.nests.faults[fault].clone();
                self.task(spec.phase, Task::Check { value: args[0], fault });
                args[0]
            }
            NodeKind::Op(Op::Concat, _) => {
                let (out, mut column) = (self.result(id), 0);
                for part in args {
                    self.copy(spec.phase, part, Operand { column, width: part.width, ..out });
                    column += part.width;
                }
                out
            }
            NodeKind::Op(op, _) => {
                let dtype = node.args().first().map_or(node.dtype, |&arg| self.cell[arg].dtype);
                let action = match self.typed_kernel(id, op) {
                    Some(kernel) => Action::Kernel(kernel),
                    None => Action::Other(Operation { op: op.clone(), dtype }.into(), args),
                };
                let out = self.result(id);
                self.instruction(spec.phase, action, out)
            }
            NodeKind::ListReduction(..) => unreachable!("a reduction is no cell"),
            NodeKind::Position => {
                let out = self.slot(spec);
                self.task(spec.phase, Task::Position { out });
                out
            }
            NodeKind::Lookup(lookup) => {
                let (map, out) = (AddressMap::new(&lookup.source, self.loops, storage), self.slot(spec));
                let (length, fault) =
                    (lookup.length.get(storage.sizes), storage.schedule.nests.faults[lookup.fault].clone());
                self.task(spec.phase, Task::Lookup { index: args[0], map, length, fault, out });
                out
            }
        }
    }

    fn typed_kernel(&mut self, id: NodeId, op: &Op) -> Option<Kernel> {
        let args = self.cell[id].args();
        let dtype = self.cell[*args.last()?].dtype;
        let kernel =
            self.kernel(id, (self.storage.vectors.typed_kernel)(op, dtype)?, args, op.is_elementwise());
        let dtype = if let &Op::Cast(to) = op { to } else { dtype };
        (kernel.width > 0).then_some(Kernel { dtype, ..kernel })
    }
}
