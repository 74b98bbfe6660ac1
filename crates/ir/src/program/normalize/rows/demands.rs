//! Follows the demands from the end of a body to its start, and divides each value for them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::division::{Demands, Division};
use super::recipe::{Ingredient, Recipe};
use super::shapes::{Shapes, is_across_gates};
use crate::Op;
use crate::program::normalize::editor::{Editor, Operation};
use crate::program::normalize::selection::Selection;
use crate::program::{Carry, Loop, ValueId};

/// A carry's parts make demands of their own. One that has not settled after so many rounds, as a delay line, is whole.
const MOST_ROUNDS: usize = 4;

#[derive(Default)]
pub(super) struct Divisions {
    /// Those of the free values.
    pub of: HashMap<ValueId, Division>,
    /// For each operation, the recipe of each part that is needed.
    pub recipes: HashMap<ValueId, BTreeMap<usize, Recipe>>,
    pub demands: HashMap<ValueId, Demands>,
}

impl Divisions {
    /// Fails with values that must stay.
    pub fn new(editor: &Editor, looped: &Loop, shapes: &Shapes) -> Result<Self, Vec<ValueId>> {
        let carries = Vec::from_iter(looped.carries.iter().filter(|carry| shapes.is_divided(carry.current)));
        let whole = |carry: &Carry| Division::whole(editor.elements(carry.current));
        let mut chosen = HashMap::from_iter(carries.iter().map(|carry| (carry.current, whole(carry))));
        let mut abandoned = HashSet::new();
        for round in 1.. {
            let (divisions, failed) = Self::for_carries(editor, looped, shapes, chosen.clone());
            let mut is_settled = true;
            for carry in carries.iter().filter(|carry| shapes.is_jointed(carry.current)) {
                let Some(demands) = divisions.demands.get(&carry.current) else { continue };
                let better = Division::ordered_for(editor.elements(carry.current), demands).cut_for(demands);
                if abandoned.contains(&carry.current) || better == chosen[&carry.current] {
                    continue;
                }
                let is_last = round >= MOST_ROUNDS || next_parts(shapes, carry, &better).is_none();
                abandoned.extend(is_last.then_some(carry.current));
                chosen.insert(carry.current, if is_last { whole(carry) } else { better });
                is_settled = false;
            }
            if is_settled {
                return if failed.is_empty() { Ok(divisions) } else { Err(failed) };
            }
        }
        unreachable!("each round after the last abandons a carry")
    }

    fn for_carries(
        editor: &Editor,
        looped: &Loop,
        shapes: &Shapes,
        carries: HashMap<ValueId, Division>,
    ) -> (Self, Vec<ValueId>) {
        let (mut all, mut failed) = (Self { of: carries, ..Self::default() }, Vec::new());
        for carry in &looped.carries {
            match all.of.get(&carry.current).and_then(|division| next_parts(shapes, carry, division)) {
                Some(parts) => parts.iter().for_each(|part| all.demand(part)),
                None => all.demand_as_it_was(editor, shapes, carry.next),
            }
        }
        looped.results.iter().for_each(|result| all.demand_as_it_was(editor, shapes, result.element));
        for statement in looped.body.iter().rev() {
            match statement.results()[..] {
                [result] if shapes.is_view(result) => {}
                [result] if shapes.is_divided(result) => {
                    let operation =
                        editor.operation(result).expect("only operations and carries are divided");
                    failed.extend(all.divide(editor, shapes, operation).is_none().then_some(result));
                }
                _ => statement.uses().into_iter().for_each(|used| all.demand_as_it_was(editor, shapes, used)),
            }
        }
        (all, failed)
    }

    fn demand(&mut self, ingredient: &Ingredient) {
        self.demands.entry(ingredient.value).or_default().insert(ingredient.selection.clone());
    }

    fn demand_as_it_was(&mut self, editor: &Editor, shapes: &Shapes, value: ValueId) {
        let ingredient = Ingredient::as_it_was(editor, shapes, value);
        if shapes.is_divided(ingredient.value) {
            self.demand(&ingredient);
        }
    }

    /// Takes the first division for which every part that is needed has a recipe. None if the value must stay.
    fn divide(&mut self, editor: &Editor, shapes: &Shapes, operation: &Operation) -> Option<()> {
        let (result, elements) = (operation.result, editor.elements(operation.result));
        let mut demands = self.demands.remove(&result).unwrap_or_default();
        if matches!(operation.op, Op::Check(_)) {
            demands.insert(Selection::range(0..elements));
        }
        let mut is_shifted = false;
        let candidates = match operation.op {
            Op::Concat => {
                let joined = by_arguments(editor, operation);
                is_shifted = demands.iter().any(|demand| joined.is_straddled_by(demand));
                vec![joined.clone().cut_for(&demands), joined]
            }
            Op::Reduce(_) if !is_across_gates(editor, &operation.op, operation.args[0]) => {
                vec![Division::whole(elements).cut_at(0..elements)]
            }
            _ => {
                let ordered = Division::ordered_for(elements, &demands);
                let cut = shapes.is_jointed(result).then(|| ordered.clone().cut_for(&demands));
                cut.into_iter().chain([ordered, Division::whole(elements)]).collect()
            }
        };
        let (division, recipes) = candidates.into_iter().find_map(|division| {
            let needed = BTreeSet::from_iter(demands.iter().flat_map(|demand| division.parts_for(demand)));
            let recipes = needed.into_iter().map(|part| {
                let recipe = match operation.op {
                    Op::Concat => part_of_join(editor, shapes, operation, &division, part),
                    _ => Recipe::new(editor, shapes, operation, &division.selection(part)?),
                };
                Some((part, recipe?))
            });
            let recipes = recipes.collect::<Option<BTreeMap<_, _>>>()?;
            Some((division, recipes))
        })?;
        recipes.values().flat_map(|recipe| &recipe.ingredients).for_each(|it| self.demand(it));
        self.of.insert(result, division);
        self.recipes.insert(result, recipes);
        // Its demands count all the same, since they may cut a carry where the join is cut.
        (!is_shifted).then_some(())
    }
}

/// What each part of a carry becomes.
pub(super) fn next_parts(shapes: &Shapes, carry: &Carry, division: &Division) -> Option<Vec<Ingredient>> {
    (0..division.parts.len())
        .map(|part| Ingredient::new(shapes, carry.next, division.selection(part)?, None))
        .collect()
}

/// A join's elements with those of each argument together. If it has several rows, its arguments are equally wide.
fn by_arguments(editor: &Editor, join: &Operation) -> Division {
    let (whole, first) = (editor.shape(join.result), editor.shape(join.args[0]).width());
    let order = match whole.rows() {
        1 => Selection::whole(whole),
        rows => Selection::new(0, [(join.args.len(), first), (rows, whole.width()), (first, 1)]),
    };
    Division::in_order(order).cut_at(ends(editor, join))
}

fn ends(editor: &Editor, join: &Operation) -> impl Iterator<Item = usize> {
    join.args.iter().scan(0, |end, &arg| {
        *end += editor.elements(arg);
        Some(*end)
    })
}

fn part_of_join(
    editor: &Editor,
    shapes: &Shapes,
    join: &Operation,
    division: &Division,
    part: usize,
) -> Option<Recipe> {
    let range = &division.parts[part];
    let (&arg, end) = join.args.iter().zip(ends(editor, join)).find(|&(_, end)| range.end <= end)?;
    let start = range.start + editor.elements(arg) - end;
    let ingredient = Ingredient::new(shapes, arg, Selection::range(start..start + range.len()), None)?;
    Some(Recipe { op: None, ingredients: vec![ingredient] })
}
