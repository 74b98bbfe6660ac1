//! Checks shapes, index maps, carries and the single writer of each temporary.

use super::{Access, BufferKind, Lookup, Nest, Nests, Node, NodeKind};
use crate::{Affine, Extent, Op, Verify, ensure};

impl Verify for Nests {
    fn verify(&self) -> Result<(), String> {
        let mut writes = self.buffers.map(|_| 0);
        for (id, nest) in self.nests.iter() {
            self.verify_nest(nest).map_err(|problem| format!("in {id}, {problem}"))?;
            nest.writes.iter().for_each(|write| writes[write.target.buffer] += 1);
        }
        for (id, buffer) in
            self.buffers.iter().filter(|(_, buffer)| !buffer.ty.lists.contains(&Extent::Fixed(0)))
        {
            let is_right = match buffer.kind {
                BufferKind::Input(_) | BufferKind::Weights(_) => writes[id] == 0,
                BufferKind::Temporary | BufferKind::Export => writes[id] == 1,
                BufferKind::Output(_) => writes[id] > 0,
            };
            ensure!(is_right, "{id} has {} writes", writes[id]);
        }
        Ok(())
    }
}

impl Nests {
    fn verify_nest(&self, nest: &Nest) -> Result<(), String> {
        let check = |access: &Access, node: &Node| {
            let ty = &self.buffers[access.buffer].ty;
            let is_seen_as_row = !self.is_temporary(access.buffer)
                && node.shape.0.len() <= 1
                && node.shape.elements() == ty.shape.elements();
            ensure!(
                (ty.shape == node.shape || is_seen_as_row)
                    && ty.dtype == node.dtype
                    && ty.lists.len() == access.index.len(),
                "{} has another type",
                access.buffer
            );
            let inside = access.index.iter().flat_map(Affine::axes).all(|axis| axis < nest.axes.len());
            ensure!(inside, "{} is indexed by an axis that the nest lacks", access.buffer);
            Ok(())
        };
        for (id, node) in nest.cell.iter() {
            ensure!(node.args().iter().all(|&arg| arg < id), "{id} comes before an argument");
            match &node.kind {
                NodeKind::Position => {
                    ensure!(nest.axes.len() == 1 && nest.cell.len() == 1, "{id} shares its nest");
                }
                NodeKind::Read(source) | NodeKind::Lookup(Lookup { source, .. }) => {
                    source.accesses().try_for_each(|access| {
                        ensure!(
                            !matches!(self.buffers[access.buffer].kind, BufferKind::Output(_)),
                            "{id} reads an output"
                        );
                        check(access, node)
                    })?
                }
                NodeKind::ListReduction(reduction, args) => {
                    let shapes: Vec<_> = args.iter().map(|&arg| &nest.cell[arg].shape).collect();
                    ensure!(reduction.summand.shape(&shapes)? == node.shape, "{id} has the wrong shape");
                    let is_view = |op: &Op| {
                        matches!(op, Op::Rearrange(_) | Op::Slice { .. } | Op::Concat | Op::Constant(..))
                    };
                    ensure!(
                        nest.cell.iter().all(|(other, node)| other == id
                            || node.source().is_some()
                            || node.op().is_some_and(is_view)),
                        "{id} shares its nest"
                    );
                }
                NodeKind::Op(op, args) => {
                    let shapes: Vec<_> = args.iter().map(|&arg| &nest.cell[arg].shape).collect();
                    ensure!(op.result_shape(&shapes)? == node.shape, "{id} has the wrong shape");
                    let dtypes: Vec<_> = args.iter().map(|&arg| nest.cell[arg].dtype).collect();
                    ensure!(
                        op.result_dtype(&dtypes)?.computed_as() == node.dtype,
                        "{id} has the wrong dtype"
                    );
                }
            }
        }
        ensure!(nest.carries == nest.find_carries(), "the stated carries are not those that the cell has");
        nest.writes.iter().try_for_each(|write| {
            let Access { buffer, index } = &write.target;
            let is_dense = *index == Affine::identity(nest.levels())
                && write.only_at.is_empty()
                && self.buffers[*buffer].ty.lists == nest.extents()[..nest.levels()];
            ensure!(is_dense || !self.is_temporary(*buffer), "{buffer} is not written once per point");
            check(&write.target, &nest.cell[write.value])
        })
    }
}
