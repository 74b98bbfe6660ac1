//! Reshapes that need no operation, because memory has no shape.

use super::{Flattener, resolve};
use crate::nests::{Access, BufferId, Source};
use crate::program::ValueId;
use crate::{Layout, Op};

impl Flattener<'_> {
    fn is_reshape(&self, op: &Op, args: &[ValueId]) -> bool {
        matches!(op, Op::Rearrange(layout) if layout.takes_same(&Layout::dense(&self.program.ty(args[0]).shape)))
    }

    /// Where the result of a reshape lies already: a row in an input or a weight, or where it was before another reshape.
    pub(super) fn without_reshape(&self, result: ValueId, op: &Op, args: &[ValueId]) -> Option<Source> {
        self.is_reshape(op, args).then_some(())?;
        let (shape, source) = (&self.program.ty(result).shape, self.source(args[0]));
        let source =
            source.redirect(&mut |access| Source::At(self.before_reshape(access).unwrap_or(access.clone())));
        let fits = |access: &Access| match self.out.is_temporary(access.buffer) {
            true => self.out.buffers[access.buffer].ty.shape == *shape,
            false => shape.0.len() <= 1,
        };
        let is_there = source.accesses().all(fits);
        // A value that the open cell has yet to store can be found only if it is no choice.
        let is_stored =
            source.as_access().is_some() || source.accesses().all(|it| !self.out.is_temporary(it.buffer));
        (is_there && is_stored && !self.program.may_round.contains(&result)).then_some(source)
    }

    /// Remembers where the argument of a reshape lies, if that is a row which some nest computes.
    pub(super) fn note_reshape(&mut self, buffer: BufferId, op: &Op, args: &[ValueId]) {
        if self.is_reshape(op, args)
            && self.program.ty(args[0]).shape.0.len() <= 1
            && let Source::At(row) = self.source(args[0]).redirect(&mut |it| resolve(&self.aliases, it))
            && self.out.is_temporary(row.buffer)
        {
            self.reshaped.insert(buffer, row);
        }
    }

    pub(super) fn before_reshape(&self, access: &Access) -> Option<Access> {
        Some(self.reshaped.get(&access.buffer)?.substitute(&|axis| access.index[axis].clone()))
    }
}
