//! Recognises the nests that do nothing beyond the end of each row.

use super::{NestId, Nests, NodeId, NodeKind, Write};
use crate::{Binary, Op};

/// Two scalar reads of a cell. Unless `position < length`, every carry stays as it was and every other result is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLength {
    /// The element's position in its list.
    pub position: NodeId,
    /// The length of the row.
    pub length: NodeId,
    /// Whether the position only ever rises, so that a row that has ended stays idle.
    pub is_forward: bool,
}

impl Nests {
    /// Where a nest's rows end, if it runs over ragged lists.
    pub fn row_length(&self, id: NestId) -> Option<RowLength> {
        let nest = &self.nests[id];
        let is_idle_value = |write: &Write, value: NodeId| match &nest.cell[value].kind {
            NodeKind::Op(Op::Constant(number, _), _) => number.get() == 0.0,
            _ => nest.carry(value).is_some_and(|carry| carry.next == write.value && carry.distance == 1),
        };
        let mask_of = |write: &Write| match &nest.cell[write.value].kind {
            NodeKind::Op(Op::Select, args) if is_idle_value(write, args[2]) => Some(args[0]),
            _ => None,
        };
        let mask = mask_of(nest.writes.first()?)?;
        let (Some(Op::Binary(Binary::Less)), &[position, length]) =
            (nest.cell[mask].op(), nest.cell[mask].args())
        else {
            return None;
        };
        let (writers, positions) = (self.writers(), nest.cell[position].source()?);
        let counts = positions.accesses().all(|access| {
            writers[access.buffer]
                .is_some_and(|(nest, value)| self.nests[nest].cell[value].kind == NodeKind::Position)
        });
        let is_per_row = nest.cell[length].source()?.axes().is_disjoint(&positions.axes());
        let is_forward = positions
            .as_access()
            .is_some_and(|access| access.index.iter().all(|index| index.as_axis().is_some()));
        (counts && is_per_row && nest.writes.iter().all(|write| mask_of(write) == Some(mask)))
            .then_some(RowLength { position, length, is_forward })
    }
}
