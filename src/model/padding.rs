//! Inputs of indices whose padding may hold anything.
//!
//! An array of floats may be given for integers, and the padding of its ragged rows may be NaN. No integer stands for that.
//! But if an input is used for nothing but look-ups, -1 does: a look-up that is live refuses it, and any other never sees it.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::program::{InputId, Program, Statement, ValueId};
use wavefold_ir::{DType, Op};

/// The inputs that only serve as indices of look-ups, and that a select may discard on their way there.
pub(super) fn padded_indices(program: &Program) -> BTreeSet<InputId> {
    let integers = program
        .inputs
        .iter()
        .filter(|(_, input)| !input.is_weight && program.ty(input.value).dtype == DType::I64);
    let integers: Vec<_> = integers.collect();
    if integers.is_empty() {
        return BTreeSet::new();
    }
    let mut uses =
        Uses { read: program.outputs.values().map(|output| output.value).collect(), ..Uses::default() };
    uses.visit(&program.body);
    let (read, selected) = (uses.origins(&uses.read), uses.origins(&uses.selected));
    let padded =
        integers.iter().filter(|(_, input)| selected.contains(&input.value) && !read.contains(&input.value));
    padded.map(|&(id, _)| id).collect()
}

#[derive(Default)]
struct Uses {
    /// For each value, those whose numbers it takes unchanged.
    copied_from: BTreeMap<ValueId, Vec<ValueId>>,
    /// The values that are returned or computed with.
    read: Vec<ValueId>,
    /// The sides of selects.
    selected: Vec<ValueId>,
}

impl Uses {
    fn visit(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Tensor { result, op: Op::Select, args } => {
                    let (condition, sides) = args.split_at(1);
                    self.read.extend(condition);
                    self.selected.extend(sides);
                    self.copy(*result, sides);
                }
                Statement::Tensor { args, .. } | Statement::ListReduction { args, .. } => {
                    self.read.extend(args)
                }
                Statement::View { result, args, .. } => self.copy(*result, args),
                Statement::Lookup { result, list, .. } => self.copy(*result, &[*list]),
                Statement::Loop(looped) => {
                    looped.reads.iter().for_each(|read| self.copy(read.element, &[read.list]));
                    looped.results.iter().for_each(|result| self.copy(result.list, &[result.element]));
                    for carry in &looped.carries {
                        self.copy(carry.current, &[carry.initial, carry.next]);
                        self.copy(carry.last, &[carry.current]);
                    }
                    self.visit(&looped.body);
                }
            }
        }
    }

    fn copy(&mut self, value: ValueId, from: &[ValueId]) {
        self.copied_from.entry(value).or_default().extend(from);
    }

    /// These values, and all whose numbers can reach them unchanged.
    fn origins(&self, values: &[ValueId]) -> BTreeSet<ValueId> {
        let (mut found, mut pending) = (BTreeSet::new(), values.to_vec());
        while let Some(value) = pending.pop() {
            if found.insert(value) {
                pending.extend(self.copied_from.get(&value).into_iter().flatten());
            }
        }
        found
    }
}
