//! Parts of an axis, and axes put end to end. On lists these are views, and on a row they are slices.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Affine, Extent, Layout, Op};

use crate::context::Context;
use crate::data::{Axis, Data, Frame, MOST_PIECES};
use crate::size::Size;
use crate::value::Value;

/// A row is reversed piece by piece up to this length, and beyond it as a list.
const LONGEST_REVERSED: usize = 256;
/// Parts up to this long, such as the states of two directions, are listed element by element. Each element can then
/// be stored where it is computed.
const LONGEST_STACKED: i64 = 2;

/// The indices `start + i * stride + j * dilation` along an axis, for `i` below `count` and `j` below `size`.
#[derive(Clone)]
pub(crate) struct Windows {
    pub start: Size,
    pub count: Size,
    pub stride: i64,
    pub size: usize,
    pub dilation: i64,
}

impl Data {
    /// Replaces an axis by the windows along it, and adds the place within each as the last axis.
    /// They must lie within the axis.
    pub fn windows(&self, axis: usize, windows: &Windows) -> Outcome<Self> {
        let mut frame = self.frame.without(axis, windows.count.clone());
        frame.axes.push(Axis::Repeat(Extent::Fixed(windows.size).into()));
        if windows.count.is(0) {
            return Ok(Self::new(0.0, Frame::repeating(&frame.shape()), self.dtype));
        }
        match (&self.frame.axes[axis], windows.start.length(), windows.count.length()) {
            (Axis::Repeat(_), ..) => Ok(Self { frame, ..self.clone() }),
            (Axis::Levels(_), ..) => self.list_windows(axis, windows),
            (_, Some(start), Some(count))
                if windows.size == 1 && (windows.stride > 0 || count <= LONGEST_REVERSED) =>
            {
                let mut data = self.columns(axis, start, count, windows.stride)?;
                data.frame.axes.push(Axis::Repeat(1.into()));
                Ok(data)
            }
            // A few frames of a signal are slices of it.
            (_, Some(start), Some(count @ ..=MOST_PIECES))
                if self.frame.row_axes() == [axis] && windows.dilation == 1 && windows.size > 1 =>
            {
                let frames = raw::map_to_one(self.frame.lists.len(), &[self.term.tensor()], |row| {
                    let row = row[0].reshape([self.frame.width()]);
                    let starts = (0..count).map(|at| start + at * windows.stride as usize);
                    let frames: Vec<_> = starts.map(|start| row.slice(start..start + windows.size)).collect();
                    if count == 1 { Ok(frames[0]) } else { raw::stack(&frames) }
                })?;
                Ok(Self::new(frames, frame.with_row(&[self.frame.axes.len()])?.with_level(axis)?, self.dtype))
            }
            _ => self.unpacked(axis)?.list_windows(axis, windows),
        }
    }

    fn list_windows(&self, axis: usize, windows: &Windows) -> Outcome<Self> {
        let (mut shape, last) = (self.frame.shape(), self.frame.axes.len());
        shape[axis] = windows.count.clone();
        shape.push(Extent::Fixed(windows.size).into());
        let mut frame = Frame::repeating(&shape).with_row(&self.frame.row_axes())?;
        let mut index = vec![Affine::default(); self.frame.lists.len()];
        for other in self.frame.list_axes() {
            if other == axis {
                frame = frame.with_level(axis)?;
            } else {
                frame = frame.with_levels(other, &self.frame.factors(other));
                let pairs = self.frame.levels(other).iter().zip(frame.levels(other));
                pairs.for_each(|(&old, &new)| index[old] = Affine::axis(new));
            }
        }
        let frame = frame.with_level(last)?;
        let along = frame.index(axis)? * windows.stride + frame.index(last)? * windows.dilation;
        self.frame.spread(axis, along + windows.start.affine()?, &mut index);
        Ok(Self::new(raw::reindex(self.term.tensor(), frame.lists.clone(), index)?, frame, self.dtype))
    }

    /// Evenly spaced indices along an axis of the row.
    fn columns(&self, axis: usize, start: usize, count: usize, step: i64) -> Outcome<Self> {
        let data = if step < 0 { self.led_by(axis)? } else { self.clone() };
        let (order, width) = (data.frame.row_axes(), data.frame.width());
        let stride = data.frame.in_row(axis).map_or(1, |(_, stride)| stride);
        let rows = data.map_rows(|row| {
            let run = |first: usize, count: usize| (first * stride)..(first + count) * stride;
            if order[0] == axis && (step == 1 || count == 1) {
                row.reshape([width]).slice(run(start, count))
            } else if step < 0 {
                let (row, back) = (row.reshape([width]), step.unsigned_abs() as usize);
                Tensor::concat((0..count).map(|at| row.slice(run(start - at * back, 1))))
            } else {
                let own = |other| {
                    if other == axis {
                        Some((count, stride * step as usize))
                    } else {
                        data.frame.in_row(other)
                    }
                };
                let dimensions = order.iter().copied().filter_map(own).collect();
                raw::apply(Op::Rearrange(Layout { start: start * stride, dimensions }), &[row])
            }
        })?;
        Ok(Self::new(
            rows,
            data.frame.without(axis, Extent::Fixed(count).into()).with_row(&order)?,
            self.dtype,
        ))
    }
}

impl Context<'_> {
    /// The indices `start + i * step` along an axis, for `i` below `count`. They must lie within it.
    pub fn range(&self, value: &Value, axis: usize, start: &Size, count: &Size, step: i64) -> Outcome<Value> {
        let step = if count.is_at_most(1) { 1 } else { step };
        if start.is(0) && step == 1 && *count == value.size(axis) {
            return Ok(value.clone());
        }
        if let (Value::Known(known), Some(start), Some(count)) = (value, start.fixed(), count.length()) {
            if step < 0 || count == 0 {
                return Ok(self
                    .taken(known, axis, &[count], |at| (start + at as i64 * step) as usize)?
                    .into());
            }
            let mut layout = known.layout().narrowed(axis, start as usize..start as usize + count);
            layout.dimensions[axis].1 *= step as usize;
            return Ok(self.rearranged(known, &layout)?.into());
        }
        let windows =
            Windows { start: start.clone(), count: count.clone(), stride: step, size: 1, dilation: 1 };
        let mut data = self.listed(value, axis)?.windows(axis, &windows)?;
        data.frame.axes.pop();
        Ok(data.into())
    }

    /// One index along an axis, which stays with a length of 1.
    pub fn at(&self, value: &Value, axis: usize, index: usize) -> Outcome<Value> {
        self.range(value, axis, &Extent::Fixed(index).into(), &1.into(), 1)
    }

    pub fn reversed(&self, value: &Value, axis: usize) -> Outcome<Value> {
        self.range(value, axis, &(&value.size(axis) + -1), &value.size(axis), -1)
    }

    /// A value as part of the model. A constant gets this axis as a list.
    pub fn listed(&self, value: &Value, axis: usize) -> Outcome<Data> {
        match value {
            Value::Known(_) if axis + 1 == value.rank() && value.varies(axis) => {
                self.moved(value, Frame::dense(&value.shape(), value.rank())?)
            }
            _ => self.data(value),
        }
    }

    /// Joins at least two parts that are not empty. `shape` is theirs, except along the axis.
    pub fn joined(&self, parts: &[Value], axis: usize, shape: &[Size]) -> Outcome<Data> {
        let sizes: Vec<_> = parts.iter().map(|part| part.size(axis)).collect();
        let total =
            sizes.iter().try_fold(Size::default(), |total, size| (&total + size).bounded())?.dimension()?;
        let mut row = self.common_row(&parts.iter().collect::<Vec<_>>(), shape);
        let is_last = shape[axis + 1..].iter().all(|size| size.is(1));
        let is_narrow = sizes.iter().all(|size| size.is(1));
        let is_in_row =
            total.fixed().is_some() && (row.contains(&axis) || row.is_empty() && is_last && is_narrow);
        row.retain(|&other| other != axis);

        // The frame of the other axes, from the parts with this one taken away.
        let others = Vec::from_iter(parts.iter().map(|part| part.apart_from(&[axis])));
        let mut shape = shape.to_vec();
        shape[axis] = 1.into();
        let common = Frame::spanning(&shape, &row, &others.iter().collect::<Vec<_>>())?;
        row.insert(0, axis);
        let frame = |size: &Size| match common.without(axis, size.clone()) {
            frame if is_in_row => frame.with_row(&row),
            frame => frame.with_outer_level(axis),
        };
        let pieces: Vec<_> = parts
            .iter()
            .zip(&sizes)
            .map(|(part, size)| self.fitted(part, &frame(size)?))
            .collect::<Outcome<_>>()?;

        let whole = if is_in_row {
            raw::map_to_one(common.lists.len(), &pieces, |rows| Ok(Tensor::concat(rows.to_vec())))?
        } else if sizes.iter().all(|size| size.fixed().is_some_and(|length| length <= LONGEST_STACKED)) {
            let elements = pieces.iter().zip(&sizes).flat_map(|(&piece, size)| {
                (0..size.length().unwrap_or(0)).map(move |at| raw::as_list(piece).at(at))
            });
            raw::stack(&Vec::from_iter(elements))?
        } else {
            let list = pieces[1..].iter().try_fold(pieces[0], |front, &back| raw::join(front, back))?;
            raw::reindex(list, vec![total.extent()?], Affine::identity(1))?
        };
        Ok(Data::new(whole, frame(&total)?, parts[0].dtype()))
    }

    /// The row in which operands of one rank best meet: that of the first of the largest that has one.
    pub fn common_row(&self, operands: &[&Value], shape: &[Size]) -> Vec<usize> {
        let frames = || operands.iter().filter_map(|operand| operand.as_data()).map(|data| &data.frame);
        let spread = |frame: &&Frame| std::cmp::Reverse(frame.lists.len() + frame.row_axes().len());
        let leader = frames().filter(|frame| frame.width() > 1).min_by_key(spread);
        let widest = frames().map(|frame| frame.lists.len()).max().unwrap_or(0);
        match leader {
            Some(leader) => {
                // A large tensor's lists stay lists, rather than follow a small one into its row.
                let stays = |&axis: &usize| {
                    shape[axis].fixed().is_some()
                        && (leader.lists.len() + 1 >= widest
                            || frames().all(|frame| frame.levels(axis).is_empty()))
                };
                leader.row_axes().into_iter().filter(stays).collect()
            }
            None => {
                let last =
                    (0..shape.len()).rfind(|&axis| operands.iter().any(|operand| operand.varies(axis)));
                last.into_iter().filter(|&axis| frames().all(|frame| frame.levels(axis).is_empty())).collect()
            }
        }
    }
}
