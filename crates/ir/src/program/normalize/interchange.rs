//! Puts the batch outside a scan whose step is a row of maps over it, as an imported graph's is. The other passes then
//! see one cell.
//!
//! ```text
//! scan xs, carrying hs:                map h0, row of transposed xs:
//!   ps = map h in hs: h·U        =>      scan x in row, carrying h:
//!   next hs = map p, x: p + x              next h = h·U + x
//! ```

use std::collections::{BTreeSet, HashMap};

use super::editor::{Editor, Names, renamed};
use crate::program::{Carry, Elements, Loop, Statement, ValueId, View};
use crate::{Affine, Extent, Op};

pub(super) fn batches_outermost(editor: &mut Editor, body: Vec<Statement>) -> Vec<Statement> {
    let each = body.into_iter().flat_map(|statement| {
        let Statement::Loop(mut looped) = statement else { return vec![statement] };
        if let Some(interchanged) = batch_outermost(editor, &looped) {
            // A row may be a batch itself.
            return batches_outermost(editor, interchanged);
        }
        looped.body = batches_outermost(editor, std::mem::take(&mut looped.body));
        vec![Statement::Loop(looped)]
    });
    each.collect()
}

/// The statements that take a scan's place, if its rows never meet, and each multiplies but has no scan of its own.
fn batch_outermost(editor: &mut Editor, scan: &Loop) -> Option<Vec<Statement>> {
    let batch = *editor.ty(scan.carries.first()?.current).lists.first()?;
    let inner = Vec::from_iter(scan.body.iter().flat_map(Statement::loops));
    let multiplies = |statement: &Statement| matches!(statement, Statement::Tensor { op: Op::MatMul, .. });
    let is_cell =
        inner.iter().all(|it| it.carries.is_empty()) && inner.iter().flat_map(|it| &it.body).any(multiplies);
    (is_cell && ![batch, scan.extent].contains(&Extent::Fixed(0))).then_some(())?;
    let mut interchange = Interchange {
        editor,
        own: scan.own_values(),
        before: Vec::new(),
        map: Loop::over(batch),
        scan: Loop { dilation: scan.dilation, ..Loop::over(scan.extent) },
        rows: HashMap::new(),
    };
    interchange.open(scan)?;
    scan.body.iter().try_for_each(|statement| interchange.statement(statement))?;
    interchange.close(scan)
}

struct Interchange<'a> {
    editor: &'a mut Editor,
    /// The values that the old scan defines, unless they have moved `before` it.
    own: BTreeSet<ValueId>,
    before: Vec<Statement>,
    map: Loop,
    scan: Loop,
    /// For each of its own lists over the batch, one row's element.
    rows: Names,
}

impl Interchange<'_> {
    fn is_batched(&self, value: ValueId) -> bool {
        self.editor.ty(value).lists.first() == Some(&self.map.extent)
    }

    fn element_like(&mut self, list: ValueId) -> ValueId {
        self.editor.work_on(list);
        let element = self.editor.define(self.editor.ty(list).element().expect("it is a list").1);
        self.editor.inherit_name(element, list);
        element
    }

    /// Has the map go through a list from outside the scan.
    fn read(&mut self, list: ValueId) -> ValueId {
        let element = self.element_like(list);
        self.map.reads.push(Elements { list, element });
        element
    }

    fn open(&mut self, old: &Loop) -> Option<()> {
        for &Elements { mut list, mut element } in &old.reads {
            if self.is_batched(element) {
                let transposed = self.editor.define_like(list);
                self.editor.program.values[transposed].ty.lists.swap(0, 1);
                self.before.push(transpose(list, transposed, [self.map.extent, old.extent]));
                let row = self.element_like(element);
                self.rows.insert(element, row);
                (list, element) = (self.read(transposed), row);
            }
            self.scan.reads.push(Elements { list, element });
        }
        for carry in &old.carries {
            self.is_batched(carry.current).then_some(())?;
            let (initial, current, last) =
                (self.read(carry.initial), self.element_like(carry.current), self.element_like(carry.last));
            self.rows.insert(carry.current, current);
            self.scan.carries.push(Carry { initial, current, next: current, last });
            self.map.results.push(Elements { list: carry.last, element: last });
        }
        Some(())
    }

    fn statement(&mut self, statement: &Statement) -> Option<()> {
        match statement {
            Statement::View { result, args, .. } if args.iter().all(|arg| !self.own.contains(arg)) => {
                self.own.remove(result);
                self.before.push(statement.clone());
            }
            Statement::View { result, view: View::Reindex { extents, index }, args }
                if extents.first() == Some(&self.map.extent) =>
            {
                let row = self.rows.get(&args[0]).copied();
                let (outer, index) = index.split_at_checked(usize::from(row.is_some()))?;
                let keeps_rows = outer.iter().all(|it| *it == Affine::axis(0));
                (keeps_rows && index.iter().flat_map(Affine::axes).all(|axis| axis > 0)).then_some(())?;
                let index = index.iter().map(|it| it.substitute(&|axis| Affine::axis(axis - 1))).collect();
                let (view, args) =
                    (View::Reindex { extents: extents[1..].into(), index }, vec![row.unwrap_or(args[0])]);
                let row = if view == (View::Reindex { extents: Vec::new(), index: Vec::new() }) {
                    args[0]
                } else {
                    let row = self.element_like(*result);
                    self.scan.body.push(Statement::View { result: row, view, args });
                    row
                };
                self.rows.insert(*result, row);
            }
            Statement::Loop(map) if map.extent == self.map.extent => self.inline(map)?,
            _ => {
                statement.uses().iter().all(|value| !self.rows.contains_key(value)).then_some(())?;
                self.scan.body.push(statement.clone());
            }
        }
        Some(())
    }

    fn inline(&mut self, map: &Loop) -> Option<()> {
        map.outside_values().iter().all(|value| !self.rows.contains_key(value)).then_some(())?;
        let mut names = Names::new();
        for read in &map.reads {
            let row = if self.own.contains(&read.list) {
                *self.rows.get(&read.list)?
            } else {
                self.read(read.list)
            };
            names.insert(read.element, row);
        }
        for mut statement in map.body.iter().cloned() {
            statement.rename_uses(&|value| renamed(&names, value));
            self.scan.body.push(statement);
        }
        self.rows.extend(map.results.iter().map(|result| (result.list, renamed(&names, result.element))));
        Some(())
    }

    fn close(mut self, old: &Loop) -> Option<Vec<Statement>> {
        for (new, old) in self.scan.carries.iter_mut().zip(&old.carries) {
            new.next = *self.rows.get(&old.next)?;
        }
        let mut after = Vec::new();
        for result in &old.results {
            let transposed = self.editor.define_like(result.list);
            let element = *self.rows.get(&result.element)?;
            self.editor.program.values[transposed].ty.lists.swap(0, 1);
            let list = self.element_like(transposed);
            self.scan.results.push(Elements { list, element });
            self.map.results.push(Elements { list: transposed, element: list });
            after.push(transpose(transposed, result.list, [old.extent, self.map.extent]));
        }
        self.map.body.push(Statement::Loop(self.scan));
        Some([self.before, vec![Statement::Loop(self.map)], after].concat())
    }
}

fn transpose(list: ValueId, result: ValueId, extents: [Extent; 2]) -> Statement {
    let view = View::Reindex { extents: extents.into(), index: vec![Affine::axis(1), Affine::axis(0)] };
    Statement::View { result, view, args: vec![list] }
}
