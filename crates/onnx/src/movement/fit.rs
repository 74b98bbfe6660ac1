//! Brings a value into the frame that an operator works in.

use std::cmp::Reverse;

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{DType, Extent, Layout, Number, Op};

use crate::context::Context;
use crate::data::{Axis, Data, Frame};
use crate::known::Known;
use crate::size::{Size, sizes};
use crate::term::Term;
use crate::value::Value;

impl Frame {
    /// A frame of this shape with these axes as its row, and lists wherever one of the operands varies. It keeps the
    /// order of their lists, so that its loops can fuse with those that made them.
    pub fn spanning(shape: &[Size], row: &[usize], operands: &[&Value]) -> Outcome<Self> {
        let mut frame = Self::repeating(shape).with_row(row)?;
        let mut frames: Vec<_> =
            operands.iter().filter_map(|value| value.as_data()).map(|data| &data.frame).collect();
        frames.sort_by_key(|frame| Reverse(frame.lists.len()));
        for axis in frames.iter().flat_map(|frame| frame.list_axes()).chain(0..shape.len()) {
            let varying: Vec<_> = operands.iter().filter(|operand| operand.varies(axis)).collect();
            if varying.is_empty() || !matches!(frame.axes[axis], Axis::Repeat(_)) {
                continue;
            }
            // Others can be seen through these factors if they have the same, or if the strides are fixed.
            let suits = |factors: &Vec<Extent>| {
                let is_fixed = factors[1..].iter().all(|extent| matches!(extent, Extent::Fixed(_)));
                Frame::size_of(factors) == shape[axis]
                    && (is_fixed || varying.iter().all(|other| other.factors(axis).as_ref() == Some(factors)))
            };
            frame = match varying.iter().filter_map(|operand| operand.factors(axis)).find(suits) {
                Some(factors) => frame.with_levels(axis, &factors),
                None => frame.with_level(axis)?,
            };
        }
        Ok(frame)
    }
}

impl Context<'_> {
    /// A value as the operand of a loop over a frame of the same rank. It stays a number, or outside the lists, or
    /// of width 1, where it does not vary.
    pub fn operand(&self, value: &Value, frame: &Frame) -> Outcome<Term> {
        let mut data = self.gathered(value, frame, &[frame.width()])?;
        if !data.frame.row_axes().is_empty()
            || data.term.number().is_none() && raw::ty(data.term.tensor())?.shape.0.len() > 1
        {
            let width = if data.frame.row_axes().is_empty() { 1 } else { frame.width() };
            data.term = relaid(&data, frame, &[width])?.into();
        }
        if data.frame.lists.is_empty() { Ok(data.term) } else { data.viewed(frame).map(Term::from) }
    }

    /// A value with exactly the lists of a frame, and whole rows of this shape.
    pub fn fitted_as(&self, value: &Value, frame: &Frame, leaf: &[usize]) -> Outcome<Tensor> {
        let mut data = self.gathered(value, frame, leaf)?;
        data.term = match data.term.number() {
            // As weights, the initial states of like layers can be stacked.
            Some(number) => {
                self.spend(frame.width())?;
                self.weight(&Known::filled(leaf.into(), number), leaf.into(), 0)?.into()
            }
            None => relaid(&data, frame, leaf)?.into(),
        };
        data.viewed(frame)
    }

    /// The same with flat rows.
    pub fn fitted(&self, value: &Value, frame: &Frame) -> Outcome<Tensor> {
        self.fitted_as(value, frame, &[frame.width()])
    }

    /// Applies an operation to the tensors that these fixed axes make, at each index of the others. The operands have
    /// one shape, and the operation gives tensors of shape `lengths`.
    pub fn on_tensors(
        &self,
        operands: &[&Value],
        axes: &[usize],
        lengths: &[usize],
        dtype: DType,
        operation: impl Fn(&[Tensor]) -> Tensor,
    ) -> Outcome<Value> {
        let mut shape = operands[0].shape();
        let given: Vec<_> = axes.iter().map(|&axis| operands[0].length(axis)).collect::<Outcome<_>>()?;
        axes.iter().for_each(|&axis| shape[axis] = 1.into());
        let points = Vec::from_iter(operands.iter().map(|operand| operand.apart_from(axes)));
        let points = Frame::spanning(&shape, &[], &Vec::from_iter(&points))?;
        let framed = |lengths: &[usize]| {
            let sized = axes.iter().zip(sizes(lengths));
            sized.fold(points.clone(), |frame, (&axis, size)| frame.without(axis, size)).with_row(axes)
        };
        let tensors = operands.iter().map(|operand| self.fitted_as(operand, &framed(&given)?, &given));
        let tensors: Vec<_> = tensors.collect::<Outcome<_>>()?;
        let results = raw::map_to_one(points.lists.len(), &tensors, |tensors| Ok(operation(tensors)))?;
        Ok(Data::new(results, framed(lengths)?, dtype).into())
    }

    /// A value in another frame of its shape.
    pub fn moved(&self, value: &Value, frame: Frame) -> Outcome<Data> {
        Ok(Data::new(self.fitted(value, &frame)?, frame, value.dtype()))
    }

    /// A value as part of the model. A constant gets its last axis as its row.
    pub fn data(&self, value: &Value) -> Outcome<Data> {
        match value {
            Value::Data(data) => Ok(data.clone()),
            Value::Known(known) if known.count() == 0 => {
                Ok(Data::new(0.0, Frame::repeating(&value.shape()), known.dtype))
            }
            Value::Known(known) => {
                let frame = Frame::dense(&value.shape(), value.rank().saturating_sub(1))?;
                self.held(known, &frame, &[frame.width()])
            }
        }
    }

    /// A value whose axes lie in the row if they do in `frame`, unless it does not vary along them.
    fn gathered(&self, value: &Value, frame: &Frame, leaf: &[usize]) -> Outcome<Data> {
        if value.is_empty() {
            return Err("an empty tensor cannot meet values that depend on the inputs".into());
        }
        for (size, wanted) in value.shape().iter().zip(frame.shape()).filter(|(size, _)| !size.is(1)) {
            self.agree(size, &wanted)?;
        }
        let mut data = match value {
            Value::Known(known) => self.held(known, frame, leaf)?,
            Value::Data(data) => data.clone(),
        };
        for axis in data.frame.row_axes().into_iter().filter(|&axis| frame.in_row(axis).is_none()) {
            data = data.unpacked(axis)?;
        }
        for axis in frame.row_axes().into_iter().rev() {
            if let (Axis::Levels(_), Some((length, _))) = (&data.frame.axes[axis], frame.in_row(axis)) {
                data = data.packed(axis, length)?;
            }
        }
        Ok(data)
    }

    /// A constant as a weight that is laid out for `frame`.
    fn held(&self, known: &Known, frame: &Frame, leaf: &[usize]) -> Outcome<Data> {
        let shape = sizes(&known.shape);
        if let Some(number) = known.uniform() {
            return Ok(Data::new(number, Frame::repeating(&shape), known.dtype));
        }
        if let Some(sizes) = known.needs_sizes().then(|| known.sizes()).flatten() {
            let integers: Vec<_> = sizes.iter().map(size_as_tensor).collect::<Outcome<_>>()?;
            let row = if let [single] = integers[..] { single } else { Tensor::concat(integers) };
            let numbers = Term::from(row).computed_as(known.dtype);
            return Ok(Data::new(numbers, Frame::dense(&shape, 0)?, known.dtype));
        }
        let (lists, row) = (frame.list_axes(), frame.row_axes());
        let own = lists
            .iter()
            .try_fold(Frame::repeating(&shape).with_row(&row)?, |own, &axis| own.with_level(axis))?;
        let dense = known.layout().dimensions;
        let dimensions = lists.iter().chain(&row).map(|&axis| dense[axis]).collect();
        let ordered = self.rearranged(known, &Layout { start: 0, dimensions })?;
        let mut dimensions: Vec<_> = own.list_axes().iter().map(|&axis| known.shape[axis]).collect();
        dimensions.extend(if own.width() == frame.width() { leaf.to_vec() } else { vec![own.width()] });
        Ok(Data::new(self.weight(&ordered, dimensions, own.lists.len())?, own, known.dtype))
    }
}

/// Rows in the order of `frame`, repeated along the axes that they lack, in the shape `leaf`.
fn relaid(data: &Data, frame: &Frame, leaf: &[usize]) -> Outcome<Tensor> {
    let rows = data.term.tensor();
    let is_in_order = data.frame.row_axes() == frame.row_axes() || leaf == [1];
    if is_in_order && raw::ty(rows)?.shape.0 == leaf {
        return Ok(rows);
    }
    let dimensions = frame.row_axes().into_iter().filter_map(|axis| {
        Some((frame.in_row(axis)?.0, data.frame.in_row(axis).map_or(0, |(_, stride)| stride)))
    });
    let order = Op::Rearrange(Layout { start: 0, dimensions: dimensions.collect() });
    data.map_rows(|row| if is_in_order { row } else { raw::apply(order.clone(), &[row]) }.reshape(leaf))
}

/// The value of a size in each call, as a scalar `I64`.
fn size_as_tensor(size: &Size) -> Outcome<Tensor> {
    // Counting takes room, so only the run-time sizes are counted, and the model does the rest.
    let counted = |extent: Extent| raw::reindex(raw::counts(extent)?, Vec::new(), vec![extent.into()]);
    let mut sum = Term::from(0.0);
    for (sizes, factor) in size.products() {
        let mut product = Term::from(Number::integer(factor, DType::I64));
        for &size in sizes {
            product = product * counted(Extent::Named(size))?;
        }
        sum = sum + product;
    }
    Ok(sum.tensor())
}
