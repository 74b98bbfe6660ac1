//! Copies of statements, with new values for those that they define.

use std::collections::HashMap;

use super::writer::Writer;
use crate::program::{Carry, Elements, Loop, Statement, ValueId};
use crate::{Extent, Type};

/// The new value for each old one. Any other stays as it is.
type Names = HashMap<ValueId, ValueId>;

fn named(names: &Names, old: ValueId) -> ValueId {
    names.get(&old).copied().unwrap_or(old)
}

impl Writer {
    /// A new value with the label of an old one.
    pub fn define_like(&mut self, old: ValueId, ty: Type) -> ValueId {
        let new = self.define(ty);
        self.program.values[new].label = self.program.values[old].label.clone();
        new
    }

    pub fn copy(&mut self, body: &[Statement], names: &mut Names) -> Vec<Statement> {
        let copy = |statement: &Statement| {
            let args = Vec::from_iter(statement.args().into_iter().map(|arg| named(names, arg)));
            match statement {
                Statement::Loop(looped) => {
                    Statement::Loop(self.copy_loop(looped, looped.extent, &args, names))
                }
                _ => statement.renamed(self.renew(statement.results()[0], names), &args),
            }
        };
        body.iter().map(copy).collect()
    }

    /// The same iterations over other lists, from other initial values. `args` has those, in that order.
    pub fn copy_loop(&mut self, old: &Loop, extent: Extent, args: &[ValueId], names: &mut Names) -> Loop {
        let (lists, initials) = args.split_at(old.reads.len());
        let mut new = Loop { dilation: old.dilation, ..Loop::over(extent) };
        for (read, &list) in old.reads.iter().zip(lists) {
            new.reads.push(Elements { list, element: self.renew(read.element, names) });
        }
        old.carries.iter().for_each(|carry| _ = self.renew(carry.current, names));
        new.body = self.copy(&old.body, names);
        for (carry, &initial) in old.carries.iter().zip(initials) {
            let [current, next] = [carry.current, carry.next].map(|face| named(names, face));
            new.carries.push(Carry { initial, current, next, last: self.renew(carry.last, names) });
        }
        for result in &old.results {
            let list = self.define_like(result.list, self.ty(result.element).list(extent));
            names.insert(result.list, list);
            new.results.push(Elements { list, element: named(names, result.element) });
        }
        new
    }

    fn renew(&mut self, old: ValueId, names: &mut Names) -> ValueId {
        let new = self.define_like(old, self.ty(old).clone());
        names.insert(old, new);
        new
    }
}
