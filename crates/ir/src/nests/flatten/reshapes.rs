//! Reshapes that need no operation, because memory has no shape.

use std::collections::HashSet;

use super::{Flattener, resolve};
use crate::Op;
use crate::nests::{Access, BufferId, Source};
use crate::program::{Program, Statement, ValueId};

fn is_reshape(program: &Program, op: &Op, args: &[ValueId]) -> bool {
    args.first().is_some_and(|&arg| op.is_reshape_of(&program.ty(arg).shape))
}

/// The values that some operation other than a reshape takes. To read one of them as a row too would load it twice.
pub(super) fn used_in_shape(program: &Program) -> HashSet<ValueId> {
    let bodies = program.body.iter().flat_map(Statement::loops).flat_map(|looped| &looped.body);
    let args = bodies.chain(&program.body).filter_map(|statement| match statement {
        Statement::Tensor { op, args, .. } if !is_reshape(program, op, args) => Some(args),
        _ => None,
    });
    args.flatten().copied().collect()
}

impl Flattener<'_> {
    /// Where the result of a reshape lies already: a row in an input or a weight, or where it was before another reshape.
    pub(super) fn without_reshape(&self, result: ValueId, op: &Op, args: &[ValueId]) -> Option<Source> {
        is_reshape(self.program, op, args).then_some(())?;
        let (shape, source) = (&self.program.ty(result).shape, self.source(args[0]));
        let source =
            source.redirect(&mut |access| Source::At(self.before_reshape(access).unwrap_or(access.clone())));
        let fits = |access: &Access| match self.out.is_temporary(access.buffer) {
            true => self.out.buffers[access.buffer].ty.shape == *shape,
            false => shape.0.len() <= 1 && !self.used_in_shape.contains(&args[0]),
        };
        let is_there = source.accesses().all(fits);
        // A value that the open cell has yet to store can be found only if it is no choice.
        let is_stored =
            source.as_access().is_some() || source.accesses().all(|it| !self.out.is_temporary(it.buffer));
        (is_there && is_stored && !self.program.may_round.contains(&result)).then_some(source)
    }

    /// Remembers where the argument of a reshape lies, if that is a row which some nest computes.
    pub(super) fn note_reshape(&mut self, buffer: BufferId, op: &Op, args: &[ValueId]) {
        if is_reshape(self.program, op, args)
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
