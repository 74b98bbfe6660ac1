//! Takes a scan apart into loops that follow each other, so that each recurrence does only what its carries need.
//!
//! ```text
//! scan x:                            map x:    a = norm(x·W)
//!   h = f(norm(x·W), h·U)     =>     scan a:   h = f(a, h·U)
//!   g = f(h·V, g·R)                  scan h:   g = f(h·V, g·R)
//!   yield g·Head                     map g:    yield g·Head
//! ```
//!
//! The matmuls of a map are done for all steps at once, and scans that follow each other share a wavefront. What
//! passes between two of the loops is a *border*, and is stored for every step.

mod items;
mod stacked;
mod stages;

use std::collections::{BTreeMap, HashMap, HashSet};

pub(super) use self::stacked::Stacked;
use self::stages::Stages;
use super::editor::{Editor, Names, renamed};
use super::guards::{Guard, Guards};
use crate::program::{Carry, Elements, Loop, Statement, ValueId};
use crate::{Op, Shape, Unary};

/// The borders may be this many times as large as the operands and results of the work that they free.
const MOST_STORED: usize = 2;

pub(super) fn split(editor: &mut Editor, stacked: &Stacked, looped: Loop) -> Vec<Loop> {
    let Some(stages) = Stages::new(editor, stacked, &looped) else { return vec![looped] };
    let Some(mut fission) = Fission::new(editor, &looped, &stages) else { return vec![looped] };
    stages.all().into_iter().map(|stage| fission.write(editor, stage)).collect()
}

struct Fission<'a> {
    looped: &'a Loop,
    stages: &'a Stages,
    last: usize,
    borders: BTreeMap<ValueId, Border>,
}

#[derive(Default)]
struct Border {
    /// Its loop must see the guards that its users had, or it would make NaN of their zero gradients.
    guards: Vec<Guard>,
    /// Those of them without which not even its value is used, so that zeros will do.
    unused_without: Vec<Guard>,
    /// Once its loop is written.
    list: Option<ValueId>,
}

impl<'a> Fission<'a> {
    /// None if the borders would cost too much, or cannot be guarded.
    fn new(editor: &Editor, looped: &'a Loop, stages: &'a Stages) -> Option<Self> {
        let mut fission = Self { looped, stages, last: *stages.all().last()?, borders: BTreeMap::new() };
        let (of_values, of_gradients) =
            (Guards::of_values(editor, looped)?, Guards::of_gradients(editor, looped)?);
        // From the last, since a border's guards can be borders of earlier stages.
        for stage in stages.all().into_iter().rev() {
            for value in fission.named_by(stage) {
                let Some(own) = stages.of(value).filter(|&own| own < stage) else { continue };
                let guards = of_gradients.of(value).to_vec();
                let is_known = |guard: &Guard| stages.of(guard.mask).is_none_or(|known| known <= own);
                (editor.ty(value).lists.is_empty() && guards.iter().all(is_known)).then_some(())?;
                let unused_without = of_values.of(value).to_vec();
                fission.borders.insert(value, Border { guards, unused_without, list: None });
            }
        }
        let stored: usize = fission.borders.keys().map(|&value| editor.elements(value)).sum();
        (stored <= MOST_STORED * stages.freed).then_some(fission)
    }

    fn statements(&self, stage: usize) -> impl Iterator<Item = &'a Statement> {
        let (body, stages) = (&self.looped.body, self.stages);
        body.iter()
            .enumerate()
            .filter(move |&(at, _)| stages.of_statement(at) == Some(stage))
            .map(|(_, it)| it)
    }

    fn carries(&self, stage: usize) -> impl Iterator<Item = &'a Carry> {
        let stages = self.stages;
        self.looped.carries.iter().filter(move |carry| stages.of(carry.current) == Some(stage))
    }

    /// A result that any loop could compute is the last one's.
    fn results(&self, stage: usize) -> impl Iterator<Item = &'a Elements> {
        let (stages, last) = (self.stages, self.last);
        self.looped.results.iter().filter(move |it| stages.of(it.element).unwrap_or(last) == stage)
    }

    fn named_by(&self, stage: usize) -> HashSet<ValueId> {
        let leaving = self.carries(stage).map(|it| it.next).chain(self.results(stage).map(|it| it.element));
        let own = self.borders.iter().filter(|(value, _)| self.stages.of(**value) == Some(stage));
        let masks = own.flat_map(|(_, border)| &border.guards).map(|guard| guard.mask);
        self.statements(stage).flat_map(Statement::uses).chain(leaving).chain(masks).collect()
    }

    fn write(&mut self, editor: &mut Editor, stage: usize) -> Loop {
        let mut new = Loop::over(self.looped.extent);
        let mut names = self.read(editor, stage, &mut new);
        for (at, statement) in self.looped.body.iter().enumerate() {
            let mut statement = match self.stages.of_statement(at) {
                Some(own) if own == stage => statement.clone(),
                Some(_) => continue,
                None => {
                    let old = statement.results()[0];
                    names.insert(old, editor.define_like(old));
                    statement.renamed(names[&old], &statement.args())
                }
            };
            statement.rename_uses(&|value| renamed(&names, value));
            editor.push(statement);
        }
        new.carries.extend(self.carries(stage));
        new.results.extend(self.results(stage));
        new.dilation = if new.carries.is_empty() { 1 } else { self.looped.dilation };
        for (&value, border) in self.borders.iter_mut().filter(|(it, _)| self.stages.of(**it) == Some(stage))
        {
            editor.work_on(value);
            let element = border.guarded(editor, value, &names);
            let list = editor.define(editor.ty(element).list(new.extent));
            new.results.push(Elements { list, element });
            border.list = Some(list);
        }
        new.carries.iter_mut().for_each(|carry| carry.next = renamed(&names, carry.next));
        new.results.iter_mut().for_each(|result| result.element = renamed(&names, result.element));
        editor.finish_loop(&mut new);
        new
    }

    /// Has a new loop read all the old one's lists and the borders that it needs, and returns its names for them.
    fn read(&self, editor: &mut Editor, stage: usize, new: &mut Loop) -> Names {
        let (named, mut names) = (self.named_by(stage), HashMap::new());
        let borders = self.borders.iter().filter(|(value, _)| named.contains(value));
        let borders = borders.filter_map(|(&element, border)| Some(Elements { list: border.list?, element }));
        for Elements { list, element } in self.looped.reads.iter().copied().chain(borders) {
            names.insert(element, editor.define_like(element));
            new.reads.push(Elements { list, element: names[&element] });
        }
        editor.note_elements(new);
        names
    }
}

impl Border {
    fn guarded(&self, editor: &mut Editor, old: ValueId, names: &Names) -> ValueId {
        let mut value = old;
        for guard in &self.guards {
            let otherwise = match self.unused_without.contains(guard) {
                true => editor.filled(0.0, Shape::default(), value),
                false => editor.apply(Op::Unary(Unary::Detach), &[value]),
            };
            let mask = renamed(names, guard.mask);
            let mask = if editor.shape(mask).0.len() > editor.shape(value).0.len().min(1) {
                editor.reshape(mask, &Shape::default())
            } else {
                mask
            };
            let [yes, no] = if guard.is_true { [value, otherwise] } else { [otherwise, value] };
            value = editor.apply(Op::Select, &[mask, yes, no]);
            editor.inherit_name(value, old);
        }
        value
    }
}
