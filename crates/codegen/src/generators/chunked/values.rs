//! Writes the [work on rows](crate::matrix::rows) for one thread's octet.

use std::collections::HashMap;

use wavefold_ir::nests::{NodeId, NodeKind, Source};
use wavefold_ir::{Binary, DType, Layout, Op, Unary};

use super::scan::Scan;
use crate::cell::{lanes, scalars};
use crate::context::Context;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;
use crate::matrix::rows::{Need, OCTET, Rows, Taken};

/// An octet, or one number for a whole row.
#[derive(Clone)]
pub(super) struct Computed {
    pub expr: Expr,
    pub is_octet: bool,
}

impl Computed {
    pub fn octet(self) -> Expr {
        if self.is_octet { self.expr } else { wf("Lanes").of(exprs![OCTET]).call(vec![self.expr]) }
    }
}

/// The argument of an operation that leaves a row as it is, or else clears it by a mask.
struct Passed {
    row: Taken,
    mask: Option<Taken>,
}

/// Rounding to 16 bits counts as nothing, since a tile does that anyway.
fn passed(rows: Rows, element: DType, node: NodeId) -> Option<Passed> {
    let mut taken = rows.takes(rows.whole(node))?.into_iter();
    let (mask, row) = match rows.cell[node].op()? {
        Op::Rearrange(_) | Op::Slice { .. } => (None, taken.next()?),
        &Op::Cast(to) if to == element => (None, taken.next()?),
        Op::Select => {
            let (mask, row, other) = (taken.next()?, taken.next()?, taken.next()?);
            let is_zero =
                matches!(rows.cell[other.need.node].op(), Some(Op::Constant(it, _)) if it.get() == 0.0);
            (is_zero && !mask.need.is_row).then_some((Some(mask), row))?
        }
        _ => return None,
    };
    row.need.is_row.then_some(Passed { row, mask })
}

/// The dtype in which memory holds an operand, if a copy can bring it to its tile.
pub(super) fn fetched_read(context: &Context, scan: &Scan, rows: Rows, node: NodeId) -> Option<DType> {
    let Some(source) = rows.cell[node].source() else {
        let row = passed(rows, scan.element, node)?.row.need.node;
        let is_rounded = matches!(rows.cell[node].op(), Some(Op::Cast(_)));
        return fetched_read(context, scan, rows, row).filter(|&held| !is_rounded || held == scan.element);
    };
    Some(if is_narrow(context, source) { scan.element } else { DType::F32 })
}

fn is_narrow(context: &Context, source: &Source) -> bool {
    source.accesses().all(|access| context.buffers.is_narrow(context.buffers.host(access.buffer)))
}

/// The result that a stored value is, if a copy can take it from its tile.
pub(super) fn copied_result(rows: Rows, element: DType, node: NodeId) -> Option<NodeId> {
    if let Some(Op::Matrix(..)) = rows.cell[node].op() {
        return Some(node);
    }
    copied_result(rows, element, passed(rows, element, node).filter(|it| it.mask.is_none())?.row.need.node)
}

/// The values of one step. An *index* counts a value's rows if rows are wanted of it, and otherwise its numbers.
pub(super) struct Evaluator<'a> {
    pub rows: Rows<'a>,
    point: Vec<Expr>,
    /// Of the octet within its row.
    column: Expr,
    /// Those of the matrix step.
    pub results: HashMap<NodeId, Expr>,
    /// What takes the place of the first octet of 16-bit numbers that is read, and the address of that.
    pub staged: Option<Expr>,
    pub staged_from: Option<Expr>,
    /// The addresses of the other octets.
    pub loaded_from: Vec<Expr>,
    /// Each with its position.
    known: Vec<(Need, Expr, Computed)>,
}

impl<'a> Evaluator<'a> {
    pub fn new(rows: Rows<'a>, point: Vec<Expr>, column: Expr) -> Self {
        let (results, staged, staged_from, loaded_from, known) = Default::default();
        Self { rows, point, column, results, staged, staged_from, loaded_from, known }
    }

    pub fn value(&mut self, code: &mut KernelBuilder, need: Need, index: &Expr) -> Computed {
        let (width, count) = (self.width(need), self.rows.cell[need.node].shape.elements());
        let layout = Layout { start: 0, dimensions: vec![(count / width, width), (width, 1)] };
        self.taken(code, need, index, &Taken { need, layout })
    }

    /// The address that an operand is fetched from, and whether its masks let it be.
    pub fn fetched(
        &mut self,
        code: &mut KernelBuilder,
        element: DType,
        node: NodeId,
        index: &Expr,
    ) -> (Expr, Expr) {
        let (mut need, mut index, mut is_wanted) = (self.rows.whole(node), index.clone(), Expr::from(true));
        let mut position = &index * self.rows.width;
        while let Some(Passed { row, mask }) = passed(self.rows, element, need.node) {
            if let Some(mask) = mask {
                is_wanted = is_wanted.and(wf("holds").call(vec![self.taken(code, need, &index, &mask).expr]));
            }
            position = self.position(need, &index, &row.layout, 1);
            (need, index) = (row.need, self.position(need, &index, &row.layout, self.rows.width));
        }
        let source = self.rows.cell[need.node].source().expect("it can be fetched");
        (code.source(source, &self.point) + position + &self.column, is_wanted)
    }

    fn width(&self, need: Need) -> usize {
        if need.is_row { self.rows.width } else { 1 }
    }

    /// Where a layout puts the start of its user's row, or its one number, counted in some `unit`.
    fn position(&self, user: Need, index: &Expr, layout: &Layout, unit: usize) -> Expr {
        let mut runs = layout.runs();
        if let Some((length, stride)) = runs.last_mut().filter(|_| user.is_row) {
            (*length, *stride) = (*length / self.rows.width, *stride * self.rows.width);
        }
        runs.retain(|&(length, _)| length > 1);
        let mut below: usize = runs.iter().map(|&(length, _)| length).product();
        let terms = runs.iter().enumerate().map(|(at, &(length, stride))| {
            below /= length;
            (if at == 0 { index / below } else { index / below % length }) * (stride / unit)
        });
        terms.fold(Expr::Int(0), |sum, term| sum + term) + layout.start / unit
    }

    fn taken(&mut self, code: &mut KernelBuilder, user: Need, index: &Expr, taken: &Taken) -> Computed {
        let (need, node) = (taken.need, &self.rows.cell[taken.need.node]);
        let unit = if node.source().is_some() { 1 } else { self.width(need) };
        let position = self.position(user, index, &taken.layout, unit);
        if let Some((.., known)) = self.known.iter().find(|(other, at, _)| (*other, at) == (need, &position))
        {
            return known.clone();
        }
        let (hint, computed) = match &node.kind {
            NodeKind::Read(source) => {
                let tensor = code.source(source, &self.point);
                let expr = match need.is_row {
                    true => self.octet_at(tensor + &position + &self.column, is_narrow(code.context, source)),
                    false => wf("loaded").call(vec![tensor.at(&position)]),
                };
                let buffer = source.accesses().last().expect("a source has one").buffer;
                (
                    format!("{} in", code.context.schedule.nests.buffers[buffer].name),
                    Computed { expr, is_octet: need.is_row },
                )
            }
            NodeKind::Op(op, _) => (op.name(), self.operation(code, need, op, &position)),
            _ => unreachable!("the scan has checked its work"),
        };
        let computed = match computed.expr {
            Expr::Name(_) | Expr::Float(_) => computed,
            expr => {
                Computed { expr: code.constant(node.label.name.as_ref().unwrap_or(&hint), expr), ..computed }
            }
        };
        self.known.push((need, position, computed.clone()));
        computed
    }

    fn octet_at(&mut self, address: Expr, is_narrow: bool) -> Expr {
        if let Some(staged) = self.staged.take_if(|_| is_narrow) {
            self.staged_from = Some(address);
            return staged;
        }
        self.loaded_from.push(address.clone());
        wf("load_octet").call(vec![address])
    }

    fn operation(&mut self, code: &mut KernelBuilder, need: Need, op: &Op, index: &Expr) -> Computed {
        let taken = match op {
            Op::Matrix(..) => {
                return Computed { expr: self.results[&need.node].clone(), is_octet: need.is_row };
            }
            &Op::Constant(number, _) => return Computed { expr: scalars::number(number), is_octet: false },
            _ => self.rows.takes(need).expect("the scan has checked its work"),
        };
        if *op == Op::Concat {
            return self.joined(code, need, index, &taken);
        }
        let mut args = Vec::from_iter(taken.iter().map(|taken| self.taken(code, need, index, taken)));
        let (is_octet, dtype) = (args.iter().any(|arg| arg.is_octet), self.rows.cell[need.node].dtype);
        let expr = match op {
            Op::Rearrange(_) | Op::Slice { .. } => return args.swap_remove(0),
            Op::Reduce(how) => {
                let reduce = wf("reduce_row").of(exprs![wf(&format!("{how:?}")), self.rows.width]);
                return Computed { expr: reduce.call(vec![args.swap_remove(0).octet()]), is_octet: false };
            }
            _ if !is_octet => {
                scalars::applied(code, op, dtype, args.into_iter().map(|arg| arg.expr).collect())
            }
            Op::Binary(Binary::Div) if !args[1].is_octet && !code.context.divides_exactly => {
                let inverse = wf("quotient").call(vec![Expr::Float(1.0), args[1].expr.clone()]);
                &args[0].expr * Computed { expr: inverse, is_octet: false }.octet()
            }
            Op::Unary(Unary::Exp) => wf("fast_exp").call(vec![args.swap_remove(0).expr]),
            _ => lanes::elementwise(code.context, op, dtype, args.into_iter().map(Computed::octet).collect()),
        };
        Computed { expr, is_octet }
    }

    /// Every part is computed, at a place that it has, so that the threads of a warp do not diverge.
    fn joined(&mut self, code: &mut KernelBuilder, need: Need, index: &Expr, parts: &[Taken]) -> Computed {
        let (cell, unit) = (self.rows.cell, self.width(need));
        let places = |node: NodeId| cell[node].shape.width() / unit;
        let (outer, place) = match cell[need.node].shape.rows() {
            1 => (Expr::Int(0), index.clone()),
            _ => (index / places(need.node), index % places(need.node)),
        };
        let (mut start, mut chosen): (usize, Option<Expr>) = (0, None);
        for part in parts {
            let own = places(part.need.node);
            let within = (&place + (start.next_multiple_of(own) - start)) % own;
            let value = self.taken(code, need, &(&outer * own + within), part);
            let value = if need.is_row { value.octet() } else { value.expr };
            chosen = Some(chosen.map_or(value.clone(), |earlier| place.less(start).select(earlier, value)));
            start += own;
        }
        Computed { expr: chosen.expect("a join has parts"), is_octet: need.is_row }
    }
}
