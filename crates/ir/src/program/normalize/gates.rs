//! Joins the gates that have a matrix each. The backward pass then has one operand and one sum over steps for them all.
//!
//! ```text
//! i = x·Wi + bi + h·Ui          all = x·concat(Wi, Wf) + concat(bi, bf) + h·concat(Ui, Uf)
//! f = x·Wf + bf + h·Uf    =>    i = all[..n]
//!                               f = all[n..]
//! ```

use std::collections::{HashMap, HashSet};

use super::editor::{Editor, Names, renamed};
use super::flow::use_counts;
use super::guards::Guards;
use super::selection::Selection;
use crate::program::{Loop, Statement, ValueId};
use crate::{Binary, Op, Shape};

/// A join is at most this many times as wide as its narrowest gate, so that a thread can hold a column of each.
const MOST_GATES: usize = 8;

/// A sum with matmuls among its terms, whose parts have no other use.
#[derive(Default)]
struct Gate {
    matmuls: Vec<ValueId>,
    others: Vec<ValueId>,
}

/// Matmuls of one operand.
struct Join {
    operand: ValueId,
    members: Vec<Member>,
}

struct Member {
    gate: ValueId,
    matmul: ValueId,
    matrix: ValueId,
}

pub(super) fn join(editor: &mut Editor, looped: &mut Loop) {
    let Some(guards) = Guards::of_gradients(editor, looped) else { return };
    let mut gates = gates(editor, looped);
    let joins = joins(editor, looped, &gates, &guards);
    // Joins that feed the same gates are added whole.
    let mut sums: Vec<Vec<Join>> = Vec::new();
    let (mut sum_with_gates, mut sums_of_gate) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    for join in joins.into_iter().filter(|join| join.members.len() > 1) {
        let fed = Vec::from_iter(join.members.iter().map(|member| member.gate));
        let at = *sum_with_gates.entry(fed.clone()).or_insert_with(|| {
            fed.iter().for_each(|&gate| sums_of_gate.entry(gate).or_default().push(sums.len()));
            sums.push(Vec::new());
            sums.len() - 1
        });
        for member in &join.members {
            gates.entry(member.gate).or_default().matmuls.retain(|&matmul| matmul != member.matmul);
        }
        sums[at].push(join);
    }
    if sums.is_empty() {
        return;
    }
    // A join is written where its first gate was, and needs the weights of the later ones there.
    looped.body.sort_by_key(|statement| {
        !statement.results().iter().all(|&value| editor.is_weight(value)) || statement.results().is_empty()
    });
    let (mut written, mut names) = (HashMap::new(), HashMap::new());
    editor.rewrite(looped, |editor, operation| {
        let (gate, mut terms) = (operation.result, Vec::new());
        for &at in sums_of_gate.get(&gate)? {
            let whole =
                *written.entry(at).or_insert_with(|| write_sum(editor, &sums[at], &mut gates, &names));
            let before = sums[at][0].members.iter().take_while(|member| member.gate != gate);
            let start = before.map(|member| editor.shape(member.gate).width()).sum();
            terms.push(editor.slice(whole, start, editor.shape(gate).width()));
        }
        let Gate { matmuls, others } = &gates[&gate];
        terms.extend(matmuls.iter().chain(others).map(|&term| renamed(&names, term)));
        let sum = terms.into_iter().reduce(|sum, term| editor.binary(Binary::Add, sum, term))?;
        names.insert(gate, sum);
        Some(sum)
    });
}

/// By the value of each.
fn gates(editor: &Editor, looped: &Loop) -> HashMap<ValueId, Gate> {
    let (uses, mut gates) = (use_counts(looped), HashMap::<ValueId, Gate>::new());
    for statement in &looped.body {
        let Statement::Tensor { result, op, args } = statement else { continue };
        let is_dense = |[_, matrix]: [ValueId; 2]| editor.shape(matrix).0.len() == 2;
        if editor.as_linear(*result).is_some_and(is_dense) && editor.ty(*result).dtype.is_float() {
            gates.insert(*result, Gate { matmuls: vec![*result], others: Vec::new() });
        } else if *op == Op::Binary(Binary::Add) {
            let mut sum = Gate::default();
            for &arg in args {
                let is_own = uses[&arg] == 1 && editor.shape(arg) == editor.shape(*result);
                match is_own.then(|| gates.remove(&arg)).flatten() {
                    Some(part) if sum.matmuls.is_empty() && sum.others.is_empty() => sum = part,
                    Some(part) => {
                        sum.matmuls.extend(part.matmuls);
                        sum.others.extend(part.others);
                    }
                    None => sum.others.push(arg),
                }
            }
            gates.extend((!sum.matmuls.is_empty()).then_some((*result, sum)));
        }
    }
    gates
}

/// Each has its members in the order of their gates.
fn joins(editor: &Editor, looped: &Loop, gates: &HashMap<ValueId, Gate>, guards: &Guards) -> Vec<Join> {
    let (mut joins, mut open) = (Vec::<Join>::new(), HashMap::<_, Vec<usize>>::new());
    for gate in looped.body.iter().flat_map(Statement::results) {
        let mut operands = HashSet::new();
        for &matmul in gates.get(&gate).into_iter().flat_map(|it| &it.matmuls) {
            let [operand, matrix] = editor.as_linear(matmul).expect("gates have only such matmuls");
            if !operands.insert(operand) {
                continue;
            }
            let candidates = open.entry((operand, guards.of(gate))).or_default();
            let has_room = |at: &&usize| {
                let matrices = joins[**at].members.iter().map(|member| member.matrix).chain([matrix]);
                let widths = Vec::from_iter(matrices.map(|matrix| editor.shape(matrix).width()));
                let least = widths.iter().copied().min().unwrap_or(1);
                widths.iter().all(|width| width.is_multiple_of(least))
                    && widths.iter().sum::<usize>() <= MOST_GATES * least
            };
            let at = candidates.iter().rev().take(MOST_GATES).find(has_room).copied().unwrap_or_else(|| {
                candidates.push(joins.len());
                joins.push(Join { operand, members: Vec::new() });
                joins.len() - 1
            });
            joins[at].members.push(Member { gate, matmul, matrix });
        }
    }
    joins
}

/// The sum of some joins, with the biases that their gates still have.
fn write_sum(
    editor: &mut Editor,
    joins: &[Join],
    gates: &mut HashMap<ValueId, Gate>,
    names: &Names,
) -> ValueId {
    let mut terms = Vec::new();
    for Join { operand, members } in joins {
        let matrix = side_by_side(editor, &Vec::from_iter(members.iter().map(|member| member.matrix)));
        terms.push(editor.apply(Op::MatMul, &[renamed(names, *operand), matrix]));
    }
    let members = &joins[0].members;
    // One for each join, as Linears have them.
    for _ in joins {
        let biases = Vec::from_iter(members.iter().map(|member| {
            let (others, row) = (&mut gates.get_mut(&member.gate)?.others, row_of(editor, member));
            let at = others.iter().position(|&it| editor.is_weight(it) && *editor.shape(it) == row)?;
            Some(others.remove(at))
        }));
        if biases.iter().any(Option::is_some) {
            let or_zeros = |(bias, member): (Option<ValueId>, &Member)| {
                bias.unwrap_or_else(|| editor.filled(0.0, row_of(editor, member), member.gate))
            };
            let biases = Vec::from_iter(biases.into_iter().zip(members).map(or_zeros));
            terms.push(side_by_side(editor, &biases));
        }
    }
    terms.into_iter().reduce(|sum, term| editor.binary(Binary::Add, sum, term)).expect("there is a join")
}

fn row_of(editor: &Editor, member: &Member) -> Shape {
    Shape(vec![editor.shape(member.gate).width()])
}

/// The join of some weights, which is one view if they were cut from one tensor at equal distances.
fn side_by_side(editor: &mut Editor, parts: &[ValueId]) -> ValueId {
    let shape = editor.shape(parts[0]).clone();
    let views =
        Vec::from_iter(parts.iter().map(|&it| editor.through_views(it, Selection::whole(editor.shape(it)))));
    let as_one_view = || {
        let (source, first) = &views[0];
        let distance = views[1].1.start().checked_sub(first.start())?;
        let is_in_step = views.iter().enumerate().all(|(at, (other, selection))| {
            let shifted = Selection::new(first.start() + at * distance, first.runs().iter().copied());
            other == source && *selection == shifted
        });
        is_in_step.then_some(())?;
        let stacked = [(parts.len(), distance)].into_iter().chain(first.runs().iter().copied());
        let by_rows = [(shape.rows(), shape.width()), (parts.len(), shape.elements()), (shape.width(), 1)];
        Some((*source, Selection::new(0, by_rows).after(&Selection::new(first.start(), stacked))?))
    };
    match as_one_view() {
        Some((source, all)) => editor.take(source, all, &shape.with_width(parts.len() * shape.width())),
        None => editor.concat(parts),
    }
}
