//! The operators that read at indices.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{DType, Extent};

use super::constants::scalar;
use super::slicing::from_front;
use crate::call::{self, Call};
use crate::context::Context;
use crate::data::{Data, Frame};
use crate::known::Known;
use crate::limits::{MOST_OPERANDS, SIZE_COST};
use crate::size::{Size, show};
use crate::value::{Value, check_shape};

pub(super) fn gather(call: &Call) -> Outcome<Value> {
    let (x, indices) = (call.input(0)?, call.input(1)?);
    let axis = call.axis_or(0, x.rank())?;
    call.indexed(x, axis, indices)
}

pub(super) fn gather_elements(call: &Call) -> Outcome<Value> {
    let (x, indices) = (call.input(0)?, call.input(1)?);
    let axis = call.axis_or(0, x.rank())?;
    if indices.rank() != x.rank() {
        return Err(format!("{} and {} differ in rank", show(&x.shape()), show(&indices.shape())));
    }
    let mut table = x.clone();
    for other in (0..x.rank()).filter(|&other| other != axis) {
        x.size(other).require_at_least(&indices.size(other))?;
        table = call.range(&table, other, &0.into(), &indices.size(other), 1)?;
    }
    call.along(&table, axis, indices)
}

pub(super) fn gather_nd(call: &Call) -> Outcome<Value> {
    let (x, indices) = (call.input(0)?, call.input(1)?);
    let misfit = || format!("{} cannot be indexed by {}", show(&x.shape()), show(&indices.shape()));
    let last = indices.rank().checked_sub(1).ok_or_else(misfit)?;
    let (shared, depth) =
        (usize::try_from(call.int_or("batch_dims", 0)?).map_err(|_| misfit())?, indices.length(last)?);
    if shared > last || depth == 0 || depth > x.rank().saturating_sub(shared) {
        return Err(misfit());
    }
    let mut table = (shared..last).fold(x.clone(), |table, _| table.unsqueezed(shared));
    for component in 0..depth {
        let index = call.at(indices, last, component)?;
        let index = (index.rank()..table.rank()).fold(index, |index, rank| index.unsqueezed(rank));
        table = call.squeezed(&call.looked_up(&table, last, &index)?, last)?;
    }
    Ok(table)
}

pub(super) fn reverse_sequence(call: &Call) -> Outcome<Value> {
    let (x, lengths) = (call.ranked(2)?, call.input(1)?);
    let [batch, time] = call::axes(&[call.int_or("batch_axis", 1)?, call.int_or("time_axis", 0)?], 2)?[..]
    else {
        return Err("it needs a batch axis and a time axis".into());
    };
    call.expect_shape("`sequence_lens`", lengths, &[x.size(batch)])?;
    let lengths = (1..x.rank())
        .fold(lengths.clone(), |lengths, rank| lengths.unsqueezed(if rank == 1 { time } else { rank }));
    let indices = call.zipped(&call.positions_in(x, time)?, &lengths, |at, length| {
        at.less(length).select(length - 1.0 - at, at)
    })?;
    call.along(x, time, &indices)
}

impl Context<'_> {
    /// The slices of `x` at these indices along an axis, whose place their axes take.
    pub fn indexed(&self, x: &Value, axis: usize, indices: &Value) -> Outcome<Value> {
        let mut shape = x.shape();
        shape.splice(axis..=axis, indices.shape());
        check_shape(&shape)?;
        // Along a run-time size, each index that is checked here becomes a condition of every self.
        let are_few = |given: &&Known| given.count() <= MOST_OPERANDS || x.size(axis).fixed().is_some();
        if let Some(given) = indices.as_known().filter(|given| given.dtype.is_integer()).filter(are_few) {
            self.spend(given.count().saturating_mul(SIZE_COST))?;
            let given = given.sizes().ok_or("an index is out of range")?;
            let length = x.size(axis);
            let place = |index: &Size| {
                let place = from_front(index, &length)?;
                let checks =
                    place.require_at_least(&0.into()).and_then(|()| length.require_at_least(&(&place + 1)));
                checks
                    .map(|()| place)
                    .map_err(|_| format!("index {index} is out of range for a dimension of {length}"))
            };
            let places: Vec<_> = given.iter().map(place).collect::<Outcome<_>>()?;
            let fixed: Option<Vec<_>> = places.iter().map(Size::length).collect();
            if let (Some(known), Some(fixed), Some(indices)) = (x.as_known(), fixed, indices.as_known()) {
                return Ok(self.taken(known, axis, &indices.shape, |at| fixed[at])?.into());
            }
            let step = if let [first, second, ..] = &places[..] { (second - first).fixed() } else { Some(1) };
            if let Some(step) =
                step.filter(|&step| step != 0 && places.windows(2).all(|pair| (&pair[1] - &pair[0]).is(step)))
            {
                let (first, count) =
                    (places.first().cloned().unwrap_or_default(), Extent::Fixed(places.len()).into());
                return self.reshaped(&self.range(x, axis, &first, &count, step)?, &shape, None);
            }
        }
        let table = (0..indices.rank()).fold(x.clone(), |table, _| table.unsqueezed(axis));
        let behind = x.rank() - axis;
        let indices =
            (0..behind).fold(indices.clone(), |indices, _| indices.clone().unsqueezed(indices.rank()));
        let (rank, axis) = (table.rank(), table.rank() - behind);
        self.squeezed(&self.looked_up(&table, axis, &indices.with_rank(rank))?, axis)
    }

    /// Replaces the index of each element along one axis by that in `indices`, which broadcasts along the others.
    pub fn along(&self, x: &Value, axis: usize, indices: &Value) -> Outcome<Value> {
        let found =
            self.looked_up(&x.clone().unsqueezed(axis), axis + 1, &indices.clone().unsqueezed(axis + 1))?;
        self.squeezed(&found, axis + 1)
    }

    /// The element of `table` along `axis` at each index. Both have one rank, and broadcast along the other axes.
    fn looked_up(&self, table: &Value, axis: usize, indices: &Value) -> Outcome<Value> {
        if !indices.dtype().is_integer() {
            return Err("its indices must be integers".into());
        }
        let length = table.size(axis);
        let indices = self.elementwise(&[indices, &scalar(length.clone())], DType::I64, |x| {
            let at = x[0].computed_as(DType::I64);
            at.less(0.0).select(at + x[1], at)
        })?;
        let mut shape = table.shape();
        shape[axis] = 1.into();
        let shape = self.broadcast(&[shape, indices.shape()])?;
        check_shape(&shape)?;

        let data = self.listed(table, axis)?;
        let row = data.frame.row_axes().into_iter().filter(|&other| other != axis && !indices.varies(other));
        let element: Value = Data { frame: data.frame.without(axis, 1.into()), ..data.clone() }.into();
        let frame = Frame::spanning(&shape, &Vec::from_iter(row), &[&indices, &element])?;
        // Repeated for each index, a large table would pass the limit on the numbers in a list.
        let (own, shared): (Vec<_>, Vec<_>) =
            frame.list_axes().into_iter().partition(|&it| element.varies(it));
        let outer =
            shared.iter().fold(frame.clone(), |outer, &other| outer.without(other, frame.size(other)));
        let lists = outer.without(axis, length.clone()).with_levels(axis, &[length.extent()?]);
        let table = self.fitted(&data.into(), &lists)?;
        let index = self.operand(&indices, &frame)?.tensor();
        let index = if raw::ty(index)?.lists.is_empty() {
            raw::reindex(index, frame.lists.clone(), Vec::new())?
        } else {
            index
        };
        let complaint = format!("an index is out of range for a dimension of {length}");
        let is_own = |level| own.iter().any(|&other| frame.levels(other).contains(&level));
        let found =
            look_up_each(table, index, &Vec::from_iter((0..frame.lists.len()).map(is_own)), &complaint)?;
        Ok(Data::new(found, frame, element.dtype()).into())
    }
}

/// Looks up lists of indices. `has_level` says for each of their levels whether there is a table for each element.
fn look_up_each(tables: Tensor, indices: Tensor, has_level: &[bool], complaint: &str) -> Outcome<Tensor> {
    match has_level {
        [] => Ok(raw::look_up(tables, indices, complaint)),
        [true, inner @ ..] => {
            raw::map_to_one(1, &[tables, indices], |it| look_up_each(it[0], it[1], inner, complaint))
        }
        [false, inner @ ..] => {
            raw::map_to_one(1, &[indices], |it| look_up_each(tables, it[0], inner, complaint))
        }
    }
}
