//! The same elements under other axes. Most reshapes only regroup the factors that the axes are made of.

use std::ops::Range;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{Extent, Layout};

use crate::context::Context;
use crate::data::{Axis, Data, Frame};
use crate::size::{Size, show};
use crate::value::{Value, check_shape};

impl Value {
    /// The same elements with an axis of length 1 before this one.
    pub fn unsqueezed(mut self, axis: usize) -> Self {
        match &mut self {
            Self::Known(known) => known.shape.insert(axis, 1),
            Self::Data(data) => data.frame.axes.insert(axis, Axis::Repeat(1.into())),
        }
        self
    }

    /// The same with as many in front as make this rank.
    pub fn with_rank(self, rank: usize) -> Self {
        (self.rank()..rank).fold(self, |value, _| value.unsqueezed(0))
    }
}

impl Context<'_> {
    /// Removes an axis, which must have a length of 1.
    pub fn squeezed(&self, value: &Value, axis: usize) -> Outcome<Value> {
        self.agree(&value.size(axis), &1.into())?;
        let mut value = self.at(value, axis, 0)?;
        match &mut value {
            Value::Known(known) => drop(known.shape.remove(axis)),
            Value::Data(data) => drop(data.frame.axes.remove(axis)),
        }
        Ok(value)
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn transposed(&self, value: &Value, order: &[usize]) -> Outcome<Value> {
        Ok(match value {
            Value::Known(known) => {
                let dense = known.layout().dimensions;
                let dimensions = order.iter().map(|&axis| dense[axis]).collect();
                self.rearranged(known, &Layout { start: 0, dimensions })?.into()
            }
            Value::Data(data) => {
                let axes = order.iter().map(|&axis| data.frame.axes[axis].clone()).collect();
                Data::new(data.term, Frame { axes, lists: data.frame.lists.clone() }, data.dtype).into()
            }
        })
    }

    /// Takes one axis to another place.
    pub fn with_axis_moved(&self, value: &Value, from: usize, to: usize) -> Outcome<Value> {
        let mut order: Vec<_> = (0..value.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transposed(value, &order)
    }

    /// Repeats a value along the axes that it lacks or has as 1.
    pub fn expanded(&self, value: &Value, shape: &[Size]) -> Outcome<Value> {
        /// A larger constant is not worth its room.
        const LARGEST_FOLDED: usize = 1024;
        let shape = self.broadcast(&[value.shape(), shape.into()])?;
        check_shape(&shape)?;
        let value = value.clone().with_rank(shape.len());
        let lengths: Option<Vec<_>> = shape.iter().map(Size::length).collect();
        match (&value, lengths) {
            (Value::Known(known), Some(lengths))
                if lengths.iter().product::<usize>() <= LARGEST_FOLDED.max(known.count()) =>
            {
                Ok(self.rearranged(known, &known.broadcast_layout(&lengths))?.into())
            }
            _ => {
                let mut data = self.data(&value)?;
                for (axis, size) in data.frame.axes.iter_mut().zip(shape) {
                    if let Axis::Repeat(own) = axis {
                        *own = size;
                    }
                }
                Ok(data.into())
            }
        }
    }

    /// The same elements in a shape of dimensions. The axis `free`, if there is one, takes what the others leave.
    pub fn reshaped(&self, value: &Value, shape: &[Size], free: Option<usize>) -> Outcome<Value> {
        let misfit = || {
            let shown: Vec<_> = (0..shape.len())
                .map(|axis| if Some(axis) == free { (-1).into() } else { shape[axis].clone() })
                .collect();
            format!("{} cannot be reshaped to {}", show(&value.shape()), show(&shown))
        };
        let given = Size::product(
            shape.iter().enumerate().filter(|&(axis, _)| Some(axis) != free).map(|(_, size)| size),
        )?;
        let (total, mut shape) = (Size::product(&value.shape())?, shape.to_vec());
        let left = total.exactly_over(&given);
        match (free, &left) {
            (Some(free), Some(left)) => shape[free] = left.clone(),
            (Some(_), None) if total.fixed().is_some() && given.fixed().is_some() || given.is(0) => {
                return Err(misfit());
            }
            (Some(_), None) => {}
            (None, _) => self.agree(&total, &given).map_err(|_| misfit())?,
        }
        check_shape(&shape)?;
        match (value, shape.iter().map(Size::length).collect::<Option<Vec<_>>>()) {
            (Value::Known(known), Some(lengths)) => Ok(known.clone().reshaped(lengths).into()),
            _ if total.is(0) || given.is(0) => Ok(Value::filled(&shape, value.dtype(), 0.0)),
            _ => {
                let data = self.regrouped(self.data(value)?, &shape, free);
                data.map(Value::from).map_err(|problem| format!("{}: {problem}", misfit()))
            }
        }
    }

    /// Makes the axes from both ends inwards, out of single factors. What remains is the free axis.
    fn regrouped(&self, mut data: Data, shape: &[Size], free: Option<usize>) -> Outcome<Data> {
        let factors = data.frame.axes.drain(..).flat_map(|axis| match axis {
            Axis::Levels(levels) => levels.into_iter().map(|level| Axis::Levels(vec![level])).collect(),
            Axis::Repeat(size) if size.is(1) => Vec::new(),
            other => vec![other],
        });
        data.frame.axes = factors.collect();
        let Some(middle) = free.or(shape.iter().position(|size| !size.is(1))).or(shape.len().checked_sub(1))
        else {
            let ones = Frame::repeating(&vec![1.into(); data.frame.axes.len()]);
            return Ok(Data { frame: Frame::default(), ..self.moved(&data.into(), ones)? });
        };
        for (done, size) in shape[middle + 1..].iter().rev().enumerate() {
            let unused = 0..data.frame.axes.len() - done;
            data = self.grouped(data, unused, size, End::Back)?;
        }
        let behind = shape.len() - middle - 1;
        for (done, size) in shape[..middle].iter().enumerate() {
            let unused = done..data.frame.axes.len() - behind;
            data = self.grouped(data, unused, size, End::Front)?;
        }
        let unused = middle..data.frame.axes.len() - behind;
        let data = self.merged(data, unused)?;
        if free.is_some() { Ok(data) } else { self.resized(data, middle, &shape[middle]) }
    }

    /// Makes one axis of this size from the factors at one end of the unused ones.
    fn grouped(&self, mut data: Data, mut unused: Range<usize>, size: &Size, end: End) -> Outcome<Data> {
        let (mut needed, mut taken) = (size.clone(), 0);
        while !needed.is(1) {
            if unused.is_empty() {
                self.agree(&needed, &1.into())?;
                break;
            }
            let next = if end == End::Front { unused.start } else { unused.end - 1 };
            let factor = data.frame.size(next);
            let is_fixed = |size: &Size| size.fixed().is_some();
            if let Some(rest) = needed.exactly_over(&factor) {
                (needed, taken) = (rest, taken + 1);
                if end == End::Front { unused.start += 1 } else { unused.end -= 1 }
            } else if let Some(rest) = factor.exactly_over(&needed) {
                data = self.split(
                    data,
                    next,
                    if end == End::Front { [needed.clone(), rest] } else { [rest, needed.clone()] },
                )?;
                unused.end += 1;
            } else if is_fixed(&needed) && is_fixed(&factor) && unused.len() > 1 {
                data =
                    self.merged(data, if end == End::Front { next..next + 2 } else { next - 1..next + 1 })?;
                unused.end -= 1;
            } else if let (Some(inner), None, End::Back) = (needed.fixed(), factor.fixed(), end) {
                let outer = factor.over(inner)?;
                self.agree(&outer.scaled(inner), &factor)?;
                data = self.split(data, next, [outer, needed.clone()])?;
                unused.end += 1;
            } else {
                // Sizes under two names, which a call can only satisfy by making them equal.
                data = self.resized(data, next, &needed)?;
                (needed, taken) = (1.into(), taken + 1);
                if end == End::Front { unused.start += 1 } else { unused.end -= 1 }
            }
        }
        self.merged(
            data,
            if end == End::Front {
                unused.start - taken..unused.start
            } else {
                unused.end..unused.end + taken
            },
        )
    }

    /// The same tensor with one dimension under another name.
    fn resized(&self, mut data: Data, axis: usize, size: &Size) -> Outcome<Data> {
        if data.frame.size(axis) == *size {
            return Ok(data);
        }
        self.agree(&data.frame.size(axis), size)?;
        match data.frame.axes[axis] {
            Axis::Repeat(_) => data.frame.axes[axis] = Axis::Repeat(size.clone()),
            Axis::Levels(_) => {
                let frame = data.frame.without(axis, size.clone()).with_level(axis)?;
                data = Data::new(data.viewed(&frame)?, frame, data.dtype);
            }
            Axis::Row { .. } => {}
        }
        Ok(data)
    }

    /// Cuts an axis into an outer and an inner one.
    fn split(&self, mut data: Data, axis: usize, [outer, inner]: [Size; 2]) -> Outcome<Data> {
        let parts = match (&data.frame.axes[axis], outer.length(), inner.length()) {
            (Axis::Repeat(_), ..) => [outer, inner].map(Axis::Repeat),
            (&Axis::Row { stride, .. }, Some(outer), Some(inner)) => {
                [Axis::Row { length: outer, stride: stride * inner }, Axis::Row { length: inner, stride }]
            }
            _ => {
                let factors = [outer.extent()?, inner.extent()?];
                let mut frame = Frame::repeating(&data.frame.shape()).with_row(&data.frame.row_axes())?;
                for other in data.frame.list_axes() {
                    let own = if other == axis { factors.into() } else { data.frame.factors(other) };
                    frame = frame.with_levels(other, &own);
                }
                data = Data::new(data.viewed(&frame)?, frame, data.dtype);
                [0, 1].map(|part| Axis::Levels(vec![data.frame.levels(axis)[part]]))
            }
        };
        data.frame.axes.splice(axis..=axis, parts);
        Ok(data)
    }

    /// Makes one axis of some neighbours, or one of length 1 of none.
    fn merged(&self, mut data: Data, axes: Range<usize>) -> Outcome<Data> {
        let size = Size::product(&data.frame.shape()[axes.clone()])?;
        let is_in_row = axes.clone().any(|axis| data.frame.in_row(axis).is_some());
        let merged = match size.length() {
            _ if axes.len() == 1 => return Ok(data),
            _ if data.frame.axes[axes.clone()].iter().all(|axis| matches!(axis, Axis::Repeat(_))) => {
                Axis::Repeat(size)
            }
            Some(length) if is_in_row => {
                let mut order = data.frame.row_axes();
                let place = order.iter().position(|axis| axes.contains(axis)).unwrap_or(0);
                order.retain(|axis| !axes.contains(axis));
                order.splice(place..place, axes.clone());
                let frame = axes
                    .clone()
                    .fold(data.frame.clone(), |frame, axis| frame.without(axis, frame.size(axis)));
                let frame = frame.with_row(&order)?;
                if frame != data.frame {
                    data = self.moved(&data.into(), frame)?;
                }
                let strides =
                    axes.clone().filter_map(|axis| data.frame.in_row(axis)).map(|(_, stride)| stride);
                Axis::Row { length, stride: strides.min().unwrap_or(1) }
            }
            _ => {
                data = axes.clone().try_fold(data, |data, axis| data.unpacked(axis))?;
                let frame = axes.clone().try_fold(data.frame.clone(), Frame::with_level)?;
                data = Data::new(data.viewed(&frame)?, frame, data.dtype);
                Axis::Levels(axes.clone().flat_map(|axis| data.frame.levels(axis).to_vec()).collect())
            }
        };
        data.frame.axes.splice(axes, [merged]);
        Ok(data)
    }

    /// The same elements with some neighbouring axes as one.
    pub fn flattened(&self, value: &Value, axes: Range<usize>) -> Outcome<Value> {
        match value {
            Value::Data(data) if !value.is_empty() => self.merged(data.clone(), axes).map(Value::from),
            _ => {
                let mut shape = value.shape();
                let size = Size::product(&shape[axes.clone()])?;
                shape.splice(axes, [size]);
                self.reshaped(value, &shape, None)
            }
        }
    }

    /// The same elements with one axis as two, of which the inner has this length.
    pub fn divided(&self, value: &Value, axis: usize, inner: usize) -> Outcome<Value> {
        let mut shape = value.shape();
        shape.insert(axis + 1, Extent::Fixed(inner).into());
        self.reshaped(value, &shape, Some(axis))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Front,
    Back,
}
