//! Cuts each value's elements into axes, so that a loop which runs through a whole digit of an operand is an axis of both.
//!
//! ```text
//! gates[256] = ...                      gates[g:4, u:64] = ...
//! f[64] = sigmoid gates[64 + i]    =>   f[u:64] = sigmoid (move gates, taking g from 1)
//! ```

use wavefold_ir::{Binary, Number, Op, Reduction};

use super::body::{Axis, Body, Operation, Position, Use, Value, axes_of, elements};
use super::flatten::{Flat, Operand};
use super::view::Run;

pub(super) fn factor(values: &[Flat]) -> Body {
    let mut factorer =
        Factorer { values, cuts: settled_cuts(values), body: Body::default(), uses: Vec::new() };
    for (id, flat) in values.iter().enumerate() {
        let made = factorer.value(id);
        factorer.body.name(made.value, flat.name.as_ref());
        factorer.uses.push(made);
    }
    factorer.body.pruned()
}

impl Flat {
    fn elements(&self) -> usize {
        self.cuts[self.cuts.len() - 1] / self.reduced
    }
}

impl Operand {
    /// Whether one of its loops runs through a digit of the value's positions that no other touches.
    fn is_whole(&self, at: usize, elements: usize) -> bool {
        let Run { length, stride } = self.runs[at];
        let window = |at: usize| self.window.as_ref().filter(|(own, _)| *own == at);
        if stride == 0 || window(at).is_some() || !elements.is_multiple_of(length * stride) {
            return false;
        }
        let others = self.runs.iter().enumerate().filter(|&(other, _)| other != at);
        let below = others.filter(|(_, run)| !run.stride.is_multiple_of(length * stride));
        let reach = below.map(|(at, run)| (window(at).map_or(run.length, |it| it.1.len()) - 1) * run.stride);
        self.start % (length * stride) + reach.sum::<usize>() < stride
    }
}

/// Adds a cut if it divides the next and is a multiple of the one before.
fn try_cut(cuts: &mut Vec<usize>, cut: usize) -> bool {
    let Err(at) = cuts.binary_search(&cut) else { return false };
    let fits = at < cuts.len() && cut.is_multiple_of(cuts[at - 1]) && cuts[at].is_multiple_of(cut);
    if fits {
        cuts.insert(at, cut);
    }
    fits
}

/// Hands the cuts within each whole digit to its other end, until none is new.
fn settled_cuts(values: &[Flat]) -> Vec<Vec<usize>> {
    /// A value, and the iterations that one step along the digit passes over there.
    type End = (usize, usize);
    // A state and its next value are one variable, so they have one set of cuts.
    let owner = |id: usize| match values[id].op {
        Some(Operation::Next(_)) => values[id].operands[0].value,
        _ => id,
    };
    let mut digits: Vec<([End; 2], usize)> = Vec::new();
    for (id, flat) in values.iter().enumerate() {
        for operand in &flat.operands {
            let source = &values[operand.value];
            let whole =
                operand.runs.iter().enumerate().filter(|(at, _)| operand.is_whole(*at, source.elements()));
            digits.extend(whole.map(|(at, run)| {
                ([(owner(id), flat.cuts[at]), (operand.value, run.stride * source.reduced)], run.length)
            }));
        }
    }
    let mut cuts = Vec::from_iter(values.iter().map(|flat| flat.cuts.clone()));
    loop {
        let mut has_grown = false;
        for &([user, source], length) in digits.iter().chain(digits.iter().rev()) {
            for [(from, from_unit), (to, to_unit)] in [[user, source], [source, user]] {
                let steps = cuts[from].iter().filter(|cut| cut.is_multiple_of(from_unit));
                let steps = steps.map(|cut| cut / from_unit).filter(|&step| length.is_multiple_of(step));
                for step in Vec::from_iter(steps) {
                    has_grown |= try_cut(&mut cuts[to], step * to_unit);
                }
            }
        }
        if !has_grown {
            return (0..values.len()).map(|id| cuts[owner(id)].clone()).collect();
        }
    }
}

struct Factorer<'a> {
    values: &'a [Flat],
    cuts: Vec<Vec<usize>>,
    body: Body,
    /// Each value so far, with each axis named by the position of its cut. It lacks those along which it repeats.
    uses: Vec<Use>,
}

/// How an operand moves along one axis of its user.
struct Stride {
    axis: Axis,
    stride: usize,
    is_whole: bool,
}

impl Factorer<'_> {
    /// The loops of a value, outermost first.
    fn axes(&self, id: usize) -> Vec<Axis> {
        let pairs = self.cuts[id].windows(2).enumerate().rev();
        pairs.map(|(name, pair)| Axis { name, length: pair[1] / pair[0] }).collect()
    }

    fn value(&mut self, id: usize) -> Use {
        let (flat, axes) = (&self.values[id], self.axes(id));
        let mut args = Vec::from_iter(flat.operands.iter().map(|operand| self.operand(id, operand)));
        let (cuts, dtype) = (&self.cuts[id], flat.dtype);
        let dense =
            Position { strides: axes.iter().map(|it| cuts[it.name]).collect(), ..Position::default() };
        let op = match flat.op.clone() {
            None => return args.swap_remove(0),
            Some(Operation::Map(op)) => return self.body.map(op, args, dtype),
            Some(Operation::Reduce(how)) => {
                let (reduced, kept): (Vec<_>, Vec<_>) =
                    axes.iter().partition(|it| cuts[it.name] < flat.reduced);
                let present = axes_of(&args);
                let repeats =
                    elements(&Vec::from_iter(reduced.into_iter().filter(|it| !present.contains(it))));
                let total = self.body.reduce(how, args, &kept);
                let times = if how == Reduction::Sum { repeats as f64 } else { 1.0 };
                let times = self.body.constant(Number::of(times, dtype));
                return self.body.map(Op::Binary(Binary::Mul), vec![times, total], dtype);
            }
            Some(Operation::Move { .. }) => {
                let is_taken = |axis: &Axis| cuts[axis.name] < flat.reduced;
                let units = Vec::from_iter(args[0].axes.iter().map(|it| is_taken(it).then(|| cuts[it.name])));
                if units.iter().all(Option::is_none) {
                    return args.swap_remove(0);
                }
                let axes = Vec::from_iter(axes_of(&args).into_iter().filter(|axis| !is_taken(axis)));
                let position = Position { strides: vec![0; axes.len()], ..Position::default() };
                return self.body.add(Value { op: Operation::Move { position, units }, args, axes, dtype });
            }
            Some(op) => positioned(op, dense),
        };
        self.body.add(Value { op, args, axes, dtype })
    }

    fn operand(&mut self, user: usize, operand: &Operand) -> Use {
        let (source, given) = (&self.values[operand.value], &self.values[user].cuts);
        let strides = self.axes(user).into_iter().map(|axis| {
            let unit = self.cuts[user][axis.name];
            let at = given.partition_point(|&cut| cut <= unit) - 1;
            let stride = operand.runs[at].stride * (unit / given[at]);
            Stride { axis, stride, is_whole: operand.is_whole(at, source.elements()) }
        });
        let mut strides = Vec::from_iter(strides.filter(|it| it.stride > 0));
        strides.sort_by_key(|it| std::cmp::Reverse(it.stride));
        let skipped =
            operand.window.as_ref().map_or(0, |(at, window)| window.start * operand.runs[*at].stride);
        let size = source.elements();
        let (start, wrap) =
            ((operand.start + size - skipped % size) % size, operand.window.as_ref().map(|_| size));

        if let Some(op @ (Operation::Load(..) | Operation::Index(_))) = &source.op {
            let position = Position { start, strides: strides.iter().map(|it| it.stride).collect(), wrap };
            let (op, axes) = (positioned(op.clone(), position), strides.iter().map(|it| it.axis).collect());
            let made = self.body.add(Value { op, args: Vec::new(), axes, dtype: source.dtype });
            self.body.name(made.value, source.name.as_ref());
            return made;
        }

        let unit_of = |axis: Axis| self.cuts[operand.value][axis.name] / source.reduced;
        let meets =
            |it: &Stride, own: Axis| it.is_whole && (it.stride, it.axis.length) == (unit_of(own), own.length);
        let mut arg = self.uses[operand.value].clone();
        let (mut axes, mut steps, mut units) = (Vec::new(), Vec::new(), Vec::new());
        for own in &mut arg.axes {
            let shared = strides.iter().find(|it| meets(it, *own)).map(|it| it.axis);
            units.push(shared.is_none().then(|| unit_of(*own)));
            *own = shared.unwrap_or(Axis { name: self.cuts[user].len() + own.name, ..*own });
            axes.extend(shared);
            steps.extend(shared.map(|_| 0));
        }
        if units.iter().all(Option::is_none) {
            return arg;
        }
        let source_axes = self.axes(operand.value);
        for it in strides.iter().filter(|it| !source_axes.iter().any(|&own| meets(it, own))) {
            axes.push(it.axis);
            steps.push(it.stride);
        }
        let op = Operation::Move { position: Position { start, strides: steps, wrap: None }, units };
        self.body.add(Value { op, args: vec![arg], axes, dtype: source.dtype })
    }
}

fn positioned(mut op: Operation, given: Position) -> Operation {
    if let Operation::Index(position)
    | Operation::Load(_, position)
    | Operation::Lookup(_, position)
    | Operation::Store(_, position) = &mut op
    {
        *position = given;
    }
    op
}
