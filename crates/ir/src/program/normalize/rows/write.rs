//! Writes a loop anew, with each free value in its division.

use std::collections::{BTreeMap, HashMap};

use super::demands::{Divisions, next_parts};
use super::division::Division;
use super::recipe::{Ingredient, Recipe};
use super::shapes::Shapes;
use crate::program::normalize::Ends;
use crate::program::normalize::editor::{Editor, Names, renamed};
use crate::program::normalize::selection::Selection;
use crate::program::{Carry, Loop, Statement, ValueId};
use crate::{Op, Shape, Type};

/// The new value of each part that is needed, by its position.
type Parts = BTreeMap<usize, ValueId>;

pub(super) fn write(
    editor: &mut Editor,
    looped: &mut Loop,
    shapes: &Shapes,
    divisions: &Divisions,
    ends: &mut Ends,
) {
    let old_carries = std::mem::take(&mut looped.carries);
    let mut carries = Vec::from_iter(old_carries.iter().map(|old| divide_carry(editor, divisions, old)));
    ends.before.extend(editor.finish());
    old_carries.iter().zip(&carries).for_each(|(old, new)| join_last(editor, divisions, old, new));
    ends.after.splice(0..0, editor.finish());

    let currents = old_carries.iter().zip(&carries).filter(|(old, _)| shapes.is_divided(old.current));
    let parts =
        currents.map(|(old, new)| (old.current, new.iter().map(|it| it.current).enumerate().collect()));
    let mut writer = Writer { editor, shapes, divisions, parts: parts.collect(), inputs: HashMap::new() };
    std::mem::take(&mut looped.body).into_iter().for_each(|statement| writer.statement(statement));
    for (old, new) in old_carries.iter().zip(&mut carries) {
        writer.editor.work_on(old.next);
        let Some(division) = divisions.of.get(&old.current) else {
            new[0].next = writer.as_it_was(old.next);
            continue;
        };
        for (carry, part) in
            new.iter_mut().zip(next_parts(shapes, old, division).expect("they were demanded"))
        {
            let shape = Some(writer.editor.shape(carry.current).clone());
            carry.next = writer.get(&Ingredient { shape, ..part });
        }
    }
    for result in &mut looped.results {
        writer.editor.work_on(result.element);
        result.element = writer.as_it_was(result.element);
    }
    looped.carries = carries.concat();
    editor.finish_loop(looped);
}

/// A carry for each part. Their next values are still to be filled in.
fn divide_carry(editor: &mut Editor, divisions: &Divisions, old: &Carry) -> Vec<Carry> {
    let is_plain = |division: &&Division| {
        editor.shape(old.current).0.len() <= 1 && **division == Division::whole(editor.elements(old.current))
    };
    let Some(division) = divisions.of.get(&old.current).filter(|it| !is_plain(it)) else { return vec![*old] };
    editor.work_on(old.current);
    let ordered = editor.take(old.initial, division.order.clone(), &Shape(vec![division.order.len()]));
    let each = division.parts.iter().map(|part| {
        let ty = Type::tensor(Shape(vec![part.len()]), editor.ty(old.current).dtype);
        let (current, last) = (editor.define(ty.clone()), editor.define(ty));
        editor.inherit_name(current, old.current);
        Carry { initial: editor.slice(ordered, part.start, part.len()), current, next: current, last }
    });
    each.collect()
}

fn join_last(editor: &mut Editor, divisions: &Divisions, old: &Carry, new: &[Carry]) {
    if new[0].last == old.last {
        return;
    }
    editor.work_on(old.last);
    let order = &divisions.of[&old.current].order;
    let joined = editor.concat(&Vec::from_iter(new.iter().map(|carry| carry.last)));
    let whole = editor.take(joined, order.inverse(), &Shape(vec![order.len()]));
    editor.define_by_reshape(old.last, whole);
}

struct Writer<'a> {
    editor: &'a mut Editor,
    shapes: &'a Shapes,
    divisions: &'a Divisions,
    parts: HashMap<ValueId, Parts>,
    /// The order in which each input or weight is made one row, for its users to slice.
    inputs: HashMap<ValueId, Division>,
}

impl Writer<'_> {
    fn statement(&mut self, mut statement: Statement) {
        match statement.results()[..] {
            [result] if self.shapes.is_view(result) => {}
            [result] if self.shapes.is_divided(result) => {
                self.editor.work_on(result);
                let (division, recipes) = (&self.divisions.of[&result], &self.divisions.recipes[&result]);
                let parts = recipes.iter().map(|(&at, recipe)| {
                    let part = self.follow(recipe, division.parts[at].len());
                    self.editor.inherit_name(part, result);
                    (at, part)
                });
                let parts = parts.collect();
                self.parts.insert(result, parts);
            }
            _ => {
                let names = Names::from_iter(statement.uses().into_iter().map(|it| (it, self.as_it_was(it))));
                statement.rename_uses(&|value| renamed(&names, value));
                self.editor.push(statement);
            }
        }
    }

    fn follow(&mut self, recipe: &Recipe, width: usize) -> ValueId {
        let args = Vec::from_iter(recipe.ingredients.iter().map(|ingredient| self.get(ingredient)));
        let value = match recipe.op.clone() {
            None => args[0],
            Some(Op::Binary(op)) => {
                args[1..].iter().fold(args[0], |all, &arg| self.editor.binary(op, all, arg))
            }
            Some(op) => self.editor.apply(op, &args),
        };
        if self.editor.elements(value) == width {
            return value;
        }
        // All its arguments only repeated one number.
        self.editor.take(value, Selection::new(0, [(width, 0)]), &Shape(vec![width]))
    }

    fn as_it_was(&mut self, value: ValueId) -> ValueId {
        if !self.shapes.is_view(value) && !self.shapes.is_divided(value) {
            return value;
        }
        let new = self.get(&Ingredient::as_it_was(self.editor, self.shapes, value));
        self.editor.inherit_name(new, value);
        new
    }

    fn get(&mut self, Ingredient { value, selection, shape }: &Ingredient) -> ValueId {
        let (value, row) = (*value, Shape(vec![selection.len()]));
        let is_divided = self.shapes.is_divided(value);
        if shape.is_none() && selection.len() == 1 {
            let only = if is_divided { self.parts[&value].get(&0).copied() } else { Some(value) };
            let is_scalar = |&only: &ValueId| self.editor.shape(only).0.is_empty();
            if let Some(scalar) = only.filter(|_| self.editor.elements(value) == 1).filter(is_scalar) {
                return scalar;
            }
        }
        let shape = shape.as_ref().unwrap_or(&row);
        if is_divided {
            self.gather(value, selection, shape)
        } else if self.shapes.stays(value) || *shape != row || self.editor.constant(value).is_some() {
            self.editor.take(value, selection.clone(), shape)
        } else {
            self.slice_of_input(value, selection)
        }
    }

    fn slice_of_input(&mut self, value: ValueId, selection: &Selection) -> ValueId {
        let (elements, demands) = (self.editor.elements(value), self.divisions.demands.get(&value));
        let division = self.inputs.entry(value).or_insert_with(|| {
            demands.map_or(Division::whole(elements), |demands| Division::ordered_for(elements, demands))
        });
        let Some(range) = division.locate(selection) else {
            return self.editor.take(value, selection.clone(), &Shape(vec![selection.len()]));
        };
        let row = self.editor.take(value, division.order.clone(), &Shape(vec![elements]));
        self.editor.slice(row, range.start, range.len())
    }

    /// Some elements of a value, from its parts.
    fn gather(&mut self, value: ValueId, wanted: &Selection, shape: &Shape) -> ValueId {
        let (division, parts) = (&self.divisions.of[&value], &self.parts[&value]);
        let located = division.locate(wanted);
        let range = located.clone().unwrap_or(0..division.order.len());
        let pieces = Vec::from_iter(division.parts_for(wanted).map(|at| {
            let part = &division.parts[at];
            let (start, end) = (range.start.max(part.start), range.end.min(part.end));
            self.editor.slice(parts[&at], start - part.start, end - start)
        }));
        let joined = self.editor.concat(&pieces);
        if located.is_some() {
            return self.editor.reshape(joined, shape);
        }
        let natural = self.editor.take(joined, division.order.inverse(), &Shape(vec![range.len()]));
        self.editor.take(natural, wanted.clone(), shape)
    }
}
