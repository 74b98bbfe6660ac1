//! Counts through the rows of many points as if they were one tensor.
//!
//! Only the first point of a block needs 64 bits. What lies a little further is found with an [`Index`].

use super::index::{Atom, Index, Inside, gcd};
use super::lanes::Domain;
use crate::cuda::Expr;
use crate::emit::KernelBuilder;

/// The rows of a point, with some that do not exist if that makes them a multiple of `run` and wastes little.
pub(crate) fn padded_rows(rows: usize, run: usize) -> usize {
    const MOST_WASTE: usize = 10;
    Some(rows.next_multiple_of(run)).filter(|padded| padded - rows <= rows / MOST_WASTE).unwrap_or(rows)
}

#[derive(Clone)]
pub(crate) struct Cursor<'c> {
    /// The point, apart from the axes that it counts through.
    point: &'c [Expr],
    axes: &'c [usize],
    points: Expr,
    first_point: Expr,
    /// The row of that point at which the block starts.
    pub first_row: Index,
    rows: usize,
    padded: usize,
}

impl<'c> Cursor<'c> {
    /// At the start of a `tile` of `height` rows. Each of the `points` has `rows`, which take the room of `padded`.
    pub fn new(
        code: &mut KernelBuilder,
        (point, axes, points): (&'c [Expr], &'c [usize], Expr),
        [rows, padded]: [usize; 2],
        tile: Expr,
        height: usize,
    ) -> Self {
        let step = gcd(padded as i64, height as i64) as usize;
        let (steps, in_point) = (code.index("steps before", tile * (height / step)), padded / step);
        let first_point = code.index("first point", &steps / in_point);
        let first_row = Index::named(code, "first row", steps % in_point, in_point) * step;
        Self { point, axes, points, first_point, first_row, rows, padded }
    }

    /// The row that lies this far into the tile, and what a thread with that row has.
    pub fn row(&self, distance: Index, lanes: usize) -> (Index, Domain<'c>) {
        let (further_points, row) = (self.first_row.clone() + distance).divided(self.padded);
        let mut domain = self.domain(further_points, lanes);
        (row.below(self.rows, &mut domain.guards), domain)
    }

    /// That of a thread whose elements lie some points after the first.
    pub fn domain(&self, further_points: Index, lanes: usize) -> Domain<'c> {
        let end = (further_points.largest() > 0).then(|| self.points.clone());
        let (point, axes, first_point) = (self.point, self.axes, self.first_point.clone());
        Domain { lanes, point, axes, first_point, further_points, end, guards: Vec::new() }
    }
}

impl<'d> Domain<'d> {
    /// For elements at one point.
    pub fn at(point: &'d [Expr], lanes: usize, guards: Vec<Inside>) -> Self {
        Self { lanes, point, axes: &[], first_point: 0.into(), further_points: 0.into(), end: None, guards }
    }
}

impl Index {
    /// Declares a variable for a number that is below `count`.
    pub fn named(code: &mut KernelBuilder, hint: &str, value: Expr, count: usize) -> Self {
        if count == 1 { 0.into() } else { Self::of_name(&code.typed("int", hint, value), count) }
    }

    /// A variable of the kernel that is below `count`.
    pub fn of_name(name: &Expr, count: usize) -> Self {
        let Expr::Name(name) = name else { unreachable!("{name:?} is no variable") };
        Self::variable(name, count)
    }

    /// The inverse of those two.
    pub fn as_name(&self) -> Expr {
        match self.as_atom() {
            Some(Atom::Variable { name, .. }) => Expr::Name(name.to_string()),
            _ if self.terms.is_empty() => self.offset.into(),
            _ => unreachable!("{self:?} is no variable"),
        }
    }

    /// Itself where it is below `count`. Adds that condition to the guards, unless it always holds.
    pub fn below(&self, count: usize, guards: &mut Vec<Inside>) -> Self {
        let never = || (Some(Inside { of: Self::from(-1).into(), count: 1 }), Self::default());
        let (condition, index) = self.inside(0, count).unwrap_or_else(never);
        guards.extend(condition);
        index
    }
}
