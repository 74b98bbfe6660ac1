//! Finds the selects without which a value would not count.
//!
//! In `select(is_live, f(x), 0)`, the backward pass keeps whatever `f` makes of padding, even NaN, out of all gradients.
//! A pass that takes `f` apart, or merges it with other work, must keep that so.

use std::collections::HashMap;

use super::editor::Editor;
use crate::Op;
use crate::program::{Loop, Statement, ValueId};

/// Passes leave a loop alone if a value has more, which keeps this analysis linear.
const MOST_GUARDS: usize = 16;

/// One side of the selects that have one scalar mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Guard {
    pub mask: ValueId,
    pub is_true: bool,
}

pub(super) struct Guards(HashMap<ValueId, Vec<Guard>>);

impl Guards {
    /// Those that lie on every way out of a loop's body.
    pub fn of_values(editor: &Editor, looped: &Loop) -> Option<Self> {
        Self::new(editor, looped, false)
    }

    /// Those that lie on every such way along which a gradient comes back.
    pub fn of_gradients(editor: &Editor, looped: &Loop) -> Option<Self> {
        Self::new(editor, looped, true)
    }

    fn new(editor: &Editor, looped: &Loop, needs_gradient: bool) -> Option<Self> {
        let mut guards = Self(looped.leaving().map(|value| (value, Vec::new())).collect());
        for statement in looped.body.iter().rev() {
            let Statement::Tensor { result, op, args } = statement else {
                // A look-up can fail, and so can an inner loop.
                let shared =
                    if needs_gradient { guards.shared(&statement.results()) } else { Some(Vec::new()) };
                shared
                    .iter()
                    .for_each(|shared| statement.uses().iter().for_each(|&it| guards.meet(it, shared)));
                continue;
            };
            let is_check = matches!(op, Op::Check(_));
            let Some(own) = (if is_check { Some(Vec::new()) } else { guards.shared(&[*result]) }) else {
                continue;
            };
            (own.len() <= MOST_GUARDS).then_some(())?;
            for (position, &arg) in args.iter().enumerate() {
                let mut all = own.clone();
                if *op == Op::Select && position > 0 && editor.elements(args[0]) == 1 {
                    all.push(Guard { mask: args[0], is_true: position == 1 });
                    all.sort();
                    all.dedup();
                }
                if !needs_gradient || op.passes_gradient(position) {
                    guards.meet(arg, &all);
                }
            }
        }
        Some(guards)
    }

    pub fn of(&self, value: ValueId) -> &[Guard] {
        self.0.get(&value).map_or(&[], Vec::as_slice)
    }

    /// None if none of the values has a use.
    fn shared(&self, values: &[ValueId]) -> Option<Vec<Guard>> {
        let used = values.iter().filter_map(|value| self.0.get(value).cloned());
        used.reduce(|shared, own| shared.into_iter().filter(|guard| own.contains(guard)).collect())
    }

    fn meet(&mut self, value: ValueId, guards: &[Guard]) {
        self.0.entry(value).or_insert_with(|| guards.to_vec()).retain(|guard| guards.contains(guard));
    }
}
