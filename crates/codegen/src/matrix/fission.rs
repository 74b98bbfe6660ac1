//! Makes up to four loops of one: a scan of the carries that the state does not affect, such as a stabiliser or a
//! normaliser, a map that computes the operands, the matrix step, and all the rest.
//!
//! Cheap work is repeated in each loop that needs it. Other values pass from loop to loop as lists.

use std::collections::{BTreeSet, HashMap};

use wavefold_ir::program::{Carry, Elements, Loop, Statement, ValueId};
use wavefold_ir::{DType, Layout, MatrixResult, MatrixStep, Number, Op, Shape};

use super::editor::Editor;
use super::operands::{Reordering, Separated};

/// The loops by their position.
const CARRIES: usize = 0;
const OPERANDS: usize = 1;
const REST: usize = 2;

/// What takes the place of the editor's loop.
pub(super) fn split(editor: Editor, separated: &Separated) -> Vec<Statement> {
    let (looped, state, affected) = (editor.looped, editor.state, editor.affected_carries());
    let is_affected = |carry: &Carry| affected.iter().any(|it| it.current == carry.current);
    let (later, earlier): (Vec<Carry>, Vec<_>) =
        looped.carries.iter().filter(|it| it.current != state.current).partition(|it| is_affected(it));
    let mut splitter = Splitter {
        follows_carries: editor.followers(&earlier),
        lists: looped.reads.iter().map(|read| (read.element, read.list)).collect(),
        parts: [(); 3].map(|()| Part { looped: Loop::over(looped.extent), names: HashMap::new() }),
        editor,
        separated,
    };
    splitter.carry(CARRIES, &earlier);
    for value in splitter.beside_carries(&earlier, &affected) {
        splitter.name(CARRIES, value);
    }
    let operands = Vec::from_iter(separated.operands.iter().map(|&value| {
        let element = splitter.name(OPERANDS, value);
        splitter.collect(OPERANDS, element)
    }));
    let matrix = splitter.matrix_scan(&operands);
    splitter.carry(REST, &later);
    for value in splitter.editor.effects() {
        splitter.name(REST, value);
    }
    for &Elements { list, element } in &looped.results {
        let element = splitter.name(REST, element);
        splitter.parts[REST].looped.results.push(Elements { list, element });
    }
    let [carries, operands, rest] = splitter.parts.map(|part| Statement::Loop(part.looped));
    let first = (!earlier.is_empty()).then_some(carries);
    first.into_iter().chain([operands]).chain(matrix).chain([rest]).collect()
}

struct Part {
    looped: Loop,
    /// What it calls the values of the user's loop that it has.
    names: HashMap<ValueId, ValueId>,
}

struct Splitter<'a> {
    editor: Editor<'a>,
    separated: &'a Separated,
    /// What is computed from the carries of the first loop.
    follows_carries: BTreeSet<ValueId>,
    /// For the values that are there for all steps.
    lists: HashMap<ValueId, ValueId>,
    parts: [Part; 3],
}

impl Splitter<'_> {
    fn like(&mut self, value: ValueId) -> ValueId {
        let values = &mut self.editor.program.values;
        values.push(values[value].clone())
    }

    /// What the first loop does besides its carries: the work on them that gives no more numbers than it takes.
    fn beside_carries(&self, earlier: &[Carry], affected: &[Carry]) -> Vec<ValueId> {
        let (editor, follows_state) = (&self.editor, self.editor.followers(affected));
        let mut inside = editor.needed(&Vec::from_iter(earlier.iter().map(|it| it.next)), None);
        inside.extend(earlier.iter().map(|it| it.current));
        let mut found = Vec::new();
        for statement in &editor.looped.body {
            let result = statement.results()[0];
            let carried =
                Vec::from_iter(statement.uses().into_iter().filter(|it| self.follows_carries.contains(it)));
            let is_no_larger =
                carried.iter().any(|&it| editor.shape(result).elements() <= editor.shape(it).elements());
            if is_no_larger
                && carried.iter().all(|it| inside.contains(it))
                && !follows_state.contains(&result)
            {
                inside.insert(result);
                found.push(result);
            }
        }
        found
    }

    fn carry(&mut self, part: usize, carries: &[Carry]) {
        for carry in carries {
            let current = self.like(carry.current);
            self.parts[part].names.insert(carry.current, current);
        }
        for carry in carries {
            let [current, next] = [carry.current, carry.next].map(|value| self.name(part, value));
            self.parts[part].looped.carries.push(Carry { current, next, ..*carry });
        }
    }

    /// The list of a part's own value.
    fn collect(&mut self, part: usize, element: ValueId) -> ValueId {
        let ty = self.editor.program.ty(element).list(self.editor.looped.extent);
        let list = self.editor.define(ty);
        self.parts[part].looped.results.push(Elements { list, element });
        list
    }

    /// A value of the user's loop, under the name by which a part has it.
    fn name(&mut self, part: usize, value: ValueId) -> ValueId {
        if let Some(&known) = self.parts[part].names.get(&value) {
            return known;
        }
        if let Some(&replacement) = self.separated.replacements.get(&value) {
            return self.name(part, replacement);
        }
        let name = if let Some(list) = self.list_for(part, value) {
            let element = self.like(value);
            self.parts[part].looped.reads.push(Elements { list, element });
            element
        } else if let Some(statement) = self.editor.definition(value).cloned() {
            let args = Vec::from_iter(statement.uses().into_iter().map(|arg| self.name(part, arg)));
            let result = self.like(value);
            self.parts[part].looped.body.push(statement.renamed(result, &args));
            result
        } else {
            value
        };
        self.parts[part].names.insert(value, name);
        name
    }

    /// The list that a part reads a value from, unless it computes the value itself.
    fn list_for(&mut self, part: usize, value: ValueId) -> Option<ValueId> {
        let is_computed = self.editor.definition(value).is_some() || self.follows_carries.contains(&value);
        let earlier = (0..part).find(|&earlier| self.parts[earlier].names.contains_key(&value));
        if !is_computed || self.lists.contains_key(&value) && earlier.is_some() {
            return self.lists.get(&value).copied();
        }
        let is_cheap = self.editor.operation(value).is_some_and(|(op, _)| {
            op.is_elementwise() && !matches!(op, Op::Check(_))
                || matches!(
                    op,
                    Op::Constant(..) | Op::Rearrange(_) | Op::Slice { .. } | Op::Concat | Op::Reduce(_)
                )
        });
        let earlier =
            earlier.filter(|&it| !is_cheap || it == CARRIES && self.follows_carries.contains(&value))?;
        let element = self.guarded(earlier, value);
        let list = self.collect(earlier, element);
        self.lists.insert(value, list);
        Some(list)
    }

    /// A value that leaves its loop, as zeros in the steps that do not use it. Otherwise the zeros that come back as its
    /// gradient there could meet the infinite slopes of padding.
    fn guarded(&mut self, part: usize, value: ValueId) -> ValueId {
        let Separated { operands, replacements, guards, .. } = self.separated;
        let (mut element, dtype) = (self.name(part, value), self.editor.program.ty(value).dtype);
        // The first loop's carries have the value itself.
        let is_done = |carry: &&Carry| self.follows_carries.contains(&carry.current);
        let mut used = self.editor.effects();
        used.retain(|&value| {
            self.editor.looped.carries.iter().filter(is_done).all(|carry| carry.next != value)
        });
        used.extend(self.editor.looped.results.iter().map(|result| result.element));
        used.extend(operands);
        for &guard in guards.iter().filter(|_| dtype.is_float()) {
            let mut needed = self.editor.needed(&used, Some(guard));
            let replacing = replacements.iter().filter(|(old, _)| needed.contains(old)).map(|(_, &new)| new);
            needed.extend(self.editor.needed(&Vec::from_iter(replacing), Some(guard)));
            if !needed.contains(&value) {
                let (mask, mut body) = (self.editor.as_guard(guard), Vec::new());
                let mut guard = self.name(part, mask);
                if self.editor.shape(value).0.is_empty() {
                    guard = self.push(&mut body, Op::Rearrange(Layout::dense(&Shape::default())), &[guard]);
                }
                let zero = self.push(&mut body, Op::Constant(Number::of(0.0, dtype), Shape::default()), &[]);
                element = self.push(&mut body, Op::Select, &[guard, element, zero]);
                self.parts[part].looped.body.extend(body);
            }
        }
        element
    }

    fn push(&mut self, body: &mut Vec<Statement>, op: Op, args: &[ValueId]) -> ValueId {
        let result = self.editor.define_result(&op, args);
        body.push(Statement::Tensor { result, op, args: args.into() });
        result
    }

    /// The scan, with what its state needs before and after it.
    fn matrix_scan(&mut self, lists: &[ValueId]) -> Vec<Statement> {
        let (Separated { step, operands, reading, reordering, .. }, state) =
            (self.separated, self.editor.state);
        let (mut statements, mut looped) = (Vec::new(), Loop::over(self.editor.looped.extent));
        let (initial, current, last) = match reordering {
            None => (state.initial, self.like(state.current), state.last),
            Some(reordering) => {
                let initial = self.reordered(&mut statements, reordering, step);
                (initial, self.like(initial), self.like(initial))
            }
        };
        let mut args = vec![self.push(&mut looped.body, Op::Matrix(*step, MatrixResult::Before), &[current])];
        for (&list, &operand) in lists.iter().zip(operands) {
            let element = self.like(operand);
            looped.reads.push(Elements { list, element });
            args.push(element);
        }
        let [element, next] = [MatrixResult::Reading, MatrixResult::After]
            .map(|result| self.push(&mut looped.body, Op::Matrix(*step, result), &args));
        let list = self.editor.define(self.editor.program.ty(element).list(looped.extent));
        self.lists.insert(*reading, list);
        looped.results.push(Elements { list, element });
        looped.carries.push(Carry { initial, current, next, last });
        statements.push(Statement::Loop(looped));
        if let Some(Reordering { back, .. }) = reordering {
            let args = vec![self.push(&mut statements, Op::Rearrange(back.clone()), &[last])];
            let op = Op::Rearrange(Layout::dense(self.editor.shape(state.last)));
            statements.push(Statement::Tensor { result: state.last, op, args });
        }
        statements
    }

    /// The user's initial state as heads by keys by values, padded with zeros.
    fn reordered(
        &mut self,
        body: &mut Vec<Statement>,
        reordering: &Reordering,
        step: &MatrixStep,
    ) -> ValueId {
        let Reordering { there, shape, .. } = reordering;
        let mut state = self.push(body, Op::Rearrange(there.clone()), &[self.editor.state.initial]);
        let by_key = [shape.rows(), shape.width(), step.values];
        let by_head = [step.heads, shape.0[1] * step.values, step.keys * step.values];
        for [rows, width, padded] in [by_key, by_head].into_iter().filter(|[_, width, padded]| width < padded)
        {
            let zeros = Op::Constant(Number::of(0.0, DType::F32), Shape(vec![rows, padded - width]));
            let shaped = self.push(body, Op::Rearrange(Layout::dense(&Shape(vec![rows, width]))), &[state]);
            let zeros = self.push(body, zeros, &[]);
            state = self.push(body, Op::Concat, &[shaped, zeros]);
        }
        state
    }
}
