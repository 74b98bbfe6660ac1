//! Writes what one point of a loop computes, and stores it.

use std::collections::{HashMap, VecDeque};

use wavefold_ir::nests::{NodeId, NodeKind, Source};
use wavefold_ir::{Binary, Number, Op};

use super::graph::{ArrayId, Content, Sink, Target, Task, Value};
use super::index::{Index, Variable};
use super::moment::{Address, Moment};
use super::operations::{Element, Inset, arguments, is_view};
use crate::cell::scalars::{applied, loaded, number};
use crate::cell::{faults, lanes};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;

/// An expression holds at most this many operations, so that it can be read.
const LONGEST_EXPRESSION: usize = 5;

/// One point of a loop.
pub(super) struct Point<'a> {
    moment: &'a Moment<'a>,
    /// Within the block.
    row: Expr,
    output: Expr,
    pub term: Expr,
    pub rank: Expr,
    /// What notes a number that has not yet arrived, if the loop reads any with marks.
    pub attempt: Option<Expr>,
    /// Whether the point is the thread's own, rather than a repeat of another's whose results are dropped.
    pub is_own: Expr,
    known: HashMap<Element, Expr>,
}

impl<'a> Point<'a> {
    /// At one of the outputs of a block whose rows each have so many.
    pub fn new(moment: &'a Moment<'a>, at: &Expr, outputs: usize) -> Self {
        let (row, output) = match moment.frame.layout.arrangement.choice.owners.block_rows {
            1 => (Expr::Int(0), at.clone()),
            _ => (at / outputs, at % outputs),
        };
        Self {
            moment,
            row,
            output,
            term: Expr::Int(0),
            rank: Expr::Int(0),
            attempt: None,
            is_own: true.into(),
            known: HashMap::new(),
        }
    }

    fn index(&self, index: &Index) -> Expr {
        let digits = index.digits.iter().rev().map(|digit| {
            let whole = match &digit.variable {
                Variable::Output => self.output.clone(),
                Variable::Term => self.term.clone(),
                Variable::Rank => self.rank.clone(),
                Variable::Whole(inner) => self.index(inner),
                Variable::Column(node, at) => {
                    let named = &self.known[&Element { node: *node, index: Index::clone(at) }];
                    is_below(named, digit.range).select(Expr::from("int").call(exprs![named]), Expr::Int(0))
                }
            };
            let quotient = whole / digit.unit;
            (if digit.is_highest() { quotient } else { quotient % digit.length }) * digit.stride
        });
        digits.fold(Expr::Int(0), |sum, digit| sum + digit) + index.start
    }

    /// The position of an element within its row of a ring.
    fn position(&self, array: ArrayId, index: &Index) -> Expr {
        let layout = self.moment.frame.layout;
        let (owners, about) = (layout.arrangement.choice.owners, layout.graph.arrays[array]);
        self.index(&match about.content {
            Content::Result(at) => {
                let pitch = layout.spreads[at].tiling.padded_columns();
                let product = &layout.graph.products[at];
                let is_one_row = product.rows * product.heads == 1;
                if is_one_row {
                    index.clone()
                } else {
                    Inset { width: product.columns, pitch, start: 0 }.place(index)
                }
            }
            _ if layout.arrangement.rings[array].is_some_and(|it| it.is_sliced) => {
                index.divided(owners.span(about.elements)).1
            }
            _ => index.clone(),
        })
    }

    /// The terms of some tasks, from the values of their loop.
    pub fn compute(&mut self, code: &mut KernelBuilder, values: &[&Value], tasks: &[&Task]) -> Vec<Expr> {
        let (frame, cell) = (self.moment.frame, &self.moment.frame.layout.graph.step.cell);
        let mut values = values.to_vec();
        // What a task of this loop computes comes before the others' reads of it, which then need no memory.
        values.sort_by_key(|value| (value.element.node, &value.element.index, value.array.is_some()));
        values.dedup_by_key(|value| &value.element);
        let roots = Vec::from_iter(
            tasks.iter().map(|task| Element { node: task.node, index: task.points.element.clone() }),
        );
        let arguments_of =
            |value: &Value| if value.array.is_none() { arguments(cell, &value.element) } else { Vec::new() };

        let mut uses = HashMap::<Element, usize>::from_iter(roots.iter().map(|root| (root.clone(), 2)));
        for value in values.iter().rev() {
            let node = value.element.node;
            // A view is its argument, and a gather needs its columns twice.
            let own = *uses.entry(value.element.clone()).or_default();
            let times = match cell[node].op() {
                _ if is_view(cell, node) => own,
                Some(Op::Gather) => 2,
                _ => 1,
            };
            arguments_of(value).into_iter().for_each(|argument| *uses.entry(argument).or_default() += times);
        }
        // A repeat must not read a state while its owner overwrites it. Integers may be indices, for which 0 will not do.
        let is_overwritten = |array: ArrayId| {
            let mut sinks = tasks.iter().flat_map(|task| &task.targets).map(|target| target.sink);
            frame.layout.arrangement.rings[array].is_some_and(|ring| ring.slots == 1)
                && frame.layout.graph.arrays[array].dtype.is_float()
                && sinks.any(|sink| sink == Sink::Array(array))
        };
        let (mut sizes, mut waiting) = (HashMap::new(), VecDeque::from(values));
        while let Some(value) = waiting.pop_front() {
            let (element, args) = (&value.element, arguments_of(value));
            // What is gathered may come before its columns in the cell.
            let columns =
                element.index.columns().into_iter().map(|(node, at)| Element { node, index: at.clone() });
            if !columns.chain(args.clone()).all(|needed| self.known.contains_key(&needed)) {
                waiting.push_back(value);
                continue;
            }
            let formula = match value.array {
                Some(array) if is_overwritten(array) => {
                    let zero = number(Number::of(0.0, cell[element.node].dtype));
                    self.is_own.clone().select(self.read(code, array, &element.index), zero)
                }
                Some(array) => self.read(code, array, &element.index),
                None => self.formula(code, element, args.iter().map(|arg| self.known[arg].clone()).collect()),
            };
            let is_plain =
                matches!(formula, Expr::Name(_)) || matches!(cell[element.node].op(), Some(Op::Constant(..)));
            let size = 1 + args.iter().filter_map(|arg| sizes.get(arg)).sum::<usize>();
            let is_inlined =
                uses[element] == 1 && size < LONGEST_EXPRESSION && cell[element.node].label.name.is_none();
            let held = if is_plain || is_inlined {
                sizes.insert(element, if is_plain { 0 } else { size });
                formula
            } else {
                code.constant(&lanes::name(code.context, frame.nest, element.node), formula)
            };
            self.known.insert(element.clone(), held);
        }
        roots.iter().map(|root| self.known[root].clone()).collect()
    }

    fn read(&self, code: &mut KernelBuilder, array: ArrayId, index: &Index) -> Expr {
        let (frame, about) = (self.moment.frame, self.moment.frame.layout.graph.arrays[array]);
        let address =
            self.moment.address(code, Address::Read(array), &self.row).expect("another loop wrote it");
        let k_slices = if let Content::Result(at) = about.content {
            frame.layout.spreads[at].tiling.depth.blocks
        } else {
            1
        };
        let position = self.position(array, index);
        match &self.attempt {
            Some(attempt) if frame.layout.arrangement.is_marked(array) => {
                let args = exprs![
                    address + position,
                    frame.slot_numbers(array) / k_slices,
                    frame.mark(array, &self.moment.t)
                ];
                attempt.dot("sum_of_marked_slices").of(exprs![k_slices]).call(args)
            }
            _ if k_slices == 1 => loaded(address.at(position), about.dtype),
            _ => wf("sum_of_k_slices")
                .of(exprs![k_slices])
                .call(exprs![address + position, frame.slot_numbers(array) / k_slices]),
        }
    }

    /// An element from those of its arguments or, if it has several terms, one of those.
    fn formula(
        &self,
        code: &mut KernelBuilder,
        Element { node: id, index }: &Element,
        mut args: Vec<Expr>,
    ) -> Expr {
        let (frame, cell) = (self.moment.frame, &self.moment.frame.layout.graph.step.cell);
        let (node, width) = (&cell[*id], |id: NodeId| cell[id].shape.width());
        let column = || self.index(&index.divided(width(*id)).1);
        let op = match &node.kind {
            NodeKind::Op(op, _) => op,
            NodeKind::Lookup(lookup) => {
                let checked = faults::checked_index(code, lookup, args.swap_remove(0));
                // A variable stays even if nothing reads it, and so the check does.
                let point =
                    [frame.point(code, &self.row, &self.moment.t), vec![code.variable("index", checked)]]
                        .concat();
                return loaded(code.source(&lookup.source, &point).at(self.index(index)), node.dtype);
            }
            other => unreachable!("{other:?} is an array"),
        };
        match op {
            Op::Constant(constant, _) => number(*constant),
            Op::Columns(_) => wf("i64").call(exprs![column()]),
            Op::Rearrange(_) | Op::Slice { .. } | Op::Reduce(_) | Op::RunningSum { .. } => {
                args.swap_remove(0)
            }
            Op::MatMul => applied(code, &Op::Binary(Binary::Mul), node.dtype, args),
            Op::ArgSort => wf("count_if_before").call(exprs![&args[1], &args[0], self.term.less(column())]),
            Op::Gather => is_below(&args[1], width(node.args()[0]))
                .select(args.swap_remove(0), number(Number::of(0.0, node.dtype))),
            Op::Scatter { how, .. } => {
                let nothing = number(Number { scalar: how.identity(node.dtype), dtype: node.dtype });
                args[1].equals(column()).select(args.swap_remove(0), nothing)
            }
            _ => applied(code, op, node.dtype, args),
        }
    }

    /// Writes one element to all that a task writes. Of the blocks that repeat a loop, the first writes to global memory.
    pub fn store(
        &self,
        code: &mut KernelBuilder,
        targets: &[Target],
        written: &Index,
        value: &Expr,
        is_split: bool,
    ) {
        let (frame, arrangement) = (self.moment.frame, &self.moment.frame.layout.arrangement);
        for target in targets {
            let address = self.moment.address(code, Address::Written(target.sink), &self.row);
            let (is_first, index) =
                (Expr::from(is_split).or(frame.part.equals(0)), target.place(written.clone()));
            let (is_due, position) = match target.sink {
                Sink::Fault(fault) => {
                    code.when(value.equals(0), |code| faults::raise(code, fault));
                    continue;
                }
                Sink::Store(store) => (
                    is_first.and(frame.destination(code, store, &self.row, &self.moment.t).1),
                    self.index(&index),
                ),
                Sink::Array(array) => {
                    let is_shared = !arrangement.is_far(&frame.layout.graph, array);
                    (is_first.or(is_shared.into()), self.position(array, &index))
                }
            };
            let Some(address) = address else { continue };
            code.when(is_due, |code| match target.sink {
                Sink::Array(array) if arrangement.is_marked(array) => {
                    // The mark would make 0 of the least number that is not.
                    let is_flag = frame.layout.graph.arrays[array].content == Content::Liveness;
                    let value = if is_flag { wf("to_bool").call(exprs![value]) } else { value.clone() };
                    code.run(
                        frame
                            .mark(array, &self.moment.t)
                            .dot("store_marked")
                            .call(exprs![address + position, value]),
                    );
                }
                _ => code.assign(&address.at(position), value.clone()),
            });
        }
    }

    /// One element of what a state starts from.
    pub fn initial(&self, code: &mut KernelBuilder, source: &Source) -> Expr {
        self.moment.frame.tensor(code, source, &self.row, &Expr::Int(0)).at(&self.output)
    }
}

pub(super) fn is_below(index: &Expr, length: impl Into<Expr>) -> Expr {
    wf("is_below").call(exprs![index, length.into()])
}
