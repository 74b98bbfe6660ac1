//! Index maps as address expressions. A point is one expression per axis of a nest.

use wavefold_ir::nests::{Access, Nest, Pin, Source};
use wavefold_ir::schedule::Coordinate;
use wavefold_ir::{Affine, Extent, Var};

use super::kernel::KernelBuilder;
use crate::cuda::Expr;

impl KernelBuilder<'_, '_> {
    pub fn affine(&mut self, function: &Affine, point: &[Expr]) -> Expr {
        let terms = function.terms().fold(Expr::Int(0), |sum, (var, coefficient)| {
            let value = match var {
                Var::Axis(axis) => point[*axis].clone(),
                Var::Size(size) => self.extent(Extent::Named(*size)),
                Var::Quotient(inner, by) => self.affine(inner, point) / self.extent(*by),
                Var::Remainder(inner, by) => self.affine(inner, point) % self.extent(*by),
                Var::Multiple(inner, by) => self.affine(inner, point) * self.extent(Extent::Named(*by)),
                Var::LookedUp => point[point.len() - 1].clone(),
            };
            if coefficient < 0 { sum - value * -coefficient } else { sum + value * coefficient }
        });
        terms + function.offset()
    }

    /// The address of a tensor's first element.
    pub fn address(&mut self, access: &Access, point: &[Expr]) -> Expr {
        let (schedule, (access, column)) = (&self.context.schedule, self.context.buffers.locate(access));
        let tensor = self.position(schedule.coordinates(&access), point);
        self.storage(access.buffer)
            + tensor * schedule.nests.buffers[access.buffer].ty.shape.elements()
            + column
    }

    /// How many numbers lie between the tensors of neighbours along an axis, if that is the same everywhere.
    pub fn pitch(&mut self, access: &Access, axis: usize) -> Option<Expr> {
        let (schedule, (access, _)) = (&self.context.schedule, self.context.buffers.locate(access));
        let mut tensors = Expr::Int(0);
        for Coordinate { index, extent, wraps } in schedule.coordinates(&access) {
            let moves = index.axes().any(|own| own == axis);
            (!moves || index.is_linear() && !wraps).then_some(())?;
            let slope = index.terms().find(|(var, _)| **var == Var::Axis(axis)).map_or(0, |(_, slope)| slope);
            tensors = tensors * self.extent(extent) + slope;
        }
        Some(tensors * schedule.nests.buffers[access.buffer].ty.shape.elements())
    }

    /// How many places precede the one at some coordinates.
    pub fn position(&mut self, coordinates: impl IntoIterator<Item = Coordinate>, point: &[Expr]) -> Expr {
        coordinates.into_iter().fold(Expr::Int(0), |outer, coordinate| {
            let (index, extent) = (self.affine(&coordinate.index, point), self.extent(coordinate.extent));
            outer * &extent + if coordinate.wraps { index % extent } else { index }
        })
    }

    /// The address that a read yields.
    pub fn source(&mut self, source: &Source, point: &[Expr]) -> Expr {
        self.choose(source, point, &|code, access| code.address(access, point))
    }

    /// What `leaf` makes of the access that is read at a point.
    pub fn choose(
        &mut self,
        source: &Source,
        point: &[Expr],
        leaf: &dyn Fn(&mut Self, &Access) -> Expr,
    ) -> Expr {
        match source {
            Source::At(access) => leaf(self, access),
            Source::Pick { index, options, otherwise } => {
                let last = self.choose(otherwise, point, leaf);
                let options = options.iter().enumerate();
                options.rfold(last, |rest, (at, option)| {
                    self.equals(index, at, point).select(self.choose(option, point, leaf), rest)
                })
            }
        }
    }

    fn equals(&mut self, function: &Affine, value: usize, point: &[Expr]) -> Expr {
        match (&function.terms().collect::<Vec<_>>()[..], function.offset(), value) {
            // A comparison is far cheaper than a division.
            ([(Var::Quotient(inner, by), 1)], 0, 0) => self.affine(inner, point).less(self.extent(*by)),
            _ => self.affine(function, point).equals(value),
        }
    }

    pub fn pins_hold(&mut self, pins: &[Pin], point: &[Expr]) -> Expr {
        Expr::all(pins.iter().map(|(axis, value)| point[*axis].equals(self.affine(value, point))))
    }

    /// The number of points that some axes span.
    pub fn points(&mut self, nest: &Nest, axes: &[usize]) -> Expr {
        axes.iter().fold(1.into(), |count, &axis| count * self.extent(nest.axes[axis].extent))
    }

    /// A point's position among those that some axes span.
    pub fn flat_index(&mut self, nest: &Nest, axes: &[usize], point: &[Expr]) -> Expr {
        axes.iter().fold(0.into(), |outer, &axis| outer * self.extent(nest.axes[axis].extent) + &point[axis])
    }
}

/// The inverse of [`KernelBuilder::flat_index`]: sets `axes` of a point from its position.
pub(crate) fn split_index(
    code: &mut KernelBuilder,
    nest: &Nest,
    axes: &[usize],
    mut flat: Expr,
    point: &mut [Expr],
) {
    for (position, &axis) in axes.iter().enumerate().rev() {
        if position == 0 {
            point[axis] = flat.clone();
        } else {
            let extent = code.extent(nest.axes[axis].extent);
            (point[axis], flat) = (&flat % &extent, flat / extent);
        }
    }
}
