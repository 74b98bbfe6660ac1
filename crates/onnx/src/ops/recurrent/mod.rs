//! LSTM, GRU and RNN nodes: a map over the batch around a scan over time, for each direction.

mod cell;

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::DType;

use self::cell::{Cell, Family};
use super::constants::scalar;
use crate::call::Call;
use crate::context::Context;
use crate::data::{Data, Frame};
use crate::known::Known;
use crate::size::{Size, show, sizes};
use crate::term::Term;
use crate::value::Value;

pub(super) fn recurrent(call: &Call) -> Outcome<Vec<Value>> {
    let is_backward: &[bool] = match call.text_or("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(format!("its direction `{other}` is unknown")),
    };
    let [width, hidden] = check_weights(call, is_backward.len())?;
    let dtype = call.dtype_of(&[0, 1, 2, 3, 5, 6, 7])?;
    if !dtype.is_float() {
        return Err(format!("it needs floats, but has {dtype}"));
    }
    // From here on, the input is [time, batch, width] and a state is [direction, batch, hidden].
    let is_batch_first = call.flag("layout")?;
    let swapped =
        |value: &Value| call.transposed(value, if is_batch_first { &[1, 0, 2] } else { &[0, 1, 2] });
    let x = swapped(call.input(0)?)?;
    let (time, batch) = (x.size(0), x.size(1));
    let mut state_shape = [(is_backward.len() as i64).into(), batch.clone(), (hidden as i64).into()];
    state_shape.swap(0, usize::from(is_batch_first));
    let names: &[&str] =
        if Family::of(call) == Family::Lstm { &["`initial_h`", "`initial_c`"] } else { &["`initial_h`"] };
    let starts = names.iter().zip(5..).map(|(name, index)| match call.optional(index) {
        Some(start) => call.expect_shape(name, start, &state_shape).and_then(|()| swapped(start)),
        None => swapped(&Value::filled(&state_shape, dtype, 0.0)),
    });
    let starts: Vec<_> = starts.collect::<Outcome<_>>()?;

    let rows = Frame::repeating(&[1.into(), batch.clone(), 1.into()]);
    let rows = match x.factors(1) {
        Some(factors) => rows.with_levels(1, &factors),
        None => rows.with_level(1)?,
    };
    let of_width = |frame: &Frame, width: usize| frame.without(2, (width as i64).into()).with_row(&[2]);
    let steps = rows.without(0, time.clone()).with_levels(0, &[time.extent()?]);
    let mut shared = vec![call.fitted(&x, &of_width(&steps, width)?)?];
    if let Some(lengths) = call.optional(4) {
        call.expect_shape("`sequence_lens`", lengths, &[batch])?;
        if let Some(lengths) = call.checked_lengths(lengths, &time)? {
            shared.push(call.fitted_as(&lengths.unsqueezed(0).unsqueezed(2), &rows, &[])?);
        }
    }

    // For each direction, the outputs and then the final states.
    let mut results = vec![Vec::new(); 1 + starts.len()];
    for (direction, activations) in cell::activations(call, is_backward.len())?.into_iter().enumerate() {
        let (cell, mut operands) = (Cell::new(call, direction, hidden, activations)?, shared.clone());
        for start in &starts {
            operands.push(call.fitted(&call.at(start, 0, direction)?, &of_width(&rows, hidden)?)?);
        }
        let passes = raw::map(rows.lists.len(), &operands, &mut |operands| {
            let (own, start) = operands.split_at(shared.len());
            Ok(pass(&cell, own[0], own.get(1).copied(), start.into(), is_backward[direction]))
        })?;
        for (place, (all, tensor)) in results.iter_mut().zip(passes).enumerate() {
            let frame = of_width(if place == 0 { &steps } else { &rows }, hidden)?;
            all.push(Value::from(Data::new(tensor, frame, dtype)));
        }
    }
    // Both directions share a row, which is what the next layer takes.
    let outputs = call.divided(&call.concatenated(&results[0], 2)?, 2, hidden)?;
    let outputs = call.transposed(&outputs, if is_batch_first { &[1, 0, 2, 3] } else { &[0, 2, 1, 3] });
    let ends = results[1..].iter().map(|ends| swapped(&call.concatenated(ends, 0)?));
    [outputs].into_iter().chain(ends).collect()
}

/// Returns the width of the input and of the state.
fn check_weights(call: &Call, directions: usize) -> Outcome<[usize; 2]> {
    let [x, w, r] = [0, 1, 2].map(|index| match call.input(index)? {
        value if value.rank() == 3 => Ok(value),
        value => Err(format!(
            "`{}` has shape {}, but must have rank 3",
            ["X", "W", "R"][index],
            show(&value.shape())
        )),
    });
    let (x, w, r) = (x?, w?, r?);
    let width = w.length(2).or(x.length(2))?;
    let hidden = call.int("hidden_size")?.map_or_else(|| r.length(2).map(|hidden| hidden as i64), Ok)?;
    let hidden =
        u32::try_from(hidden).ok().filter(|&hidden| hidden > 0).ok_or("its `hidden_size` is out of range")?
            as usize;
    let rows = Family::of(call).gates() * hidden;
    call.expect_shape("`W`", w, &sizes(&[directions, rows, width]))?;
    call.expect_shape("`R`", r, &sizes(&[directions, rows, hidden]))?;
    call.expect_shape("`X`", x, &[x.size(0), x.size(1), (width as i64).into()])?;
    for (index, name, length) in [(3, "`B`", 2 * rows), (7, "`P`", 3 * hidden)] {
        if let Some(value) = call.optional(index) {
            call.expect_shape(name, value, &sizes(&[directions, length]))?;
        }
    }
    Ok([width, hidden])
}

/// The outputs of one sequence in one direction, and then its final state.
fn pass(
    cell: &Cell,
    xs: Tensor,
    length: Option<Tensor>,
    start: Vec<Tensor>,
    is_backward: bool,
) -> Vec<Tensor> {
    let step = |state: Vec<Tensor>, x| {
        let state = cell.step(&state, x);
        (state.clone(), state[0])
    };
    let (end, hs) = match length.map(|length| raw::ragged(xs, length)) {
        None if is_backward => raw::as_list(xs).scan_right(start, step),
        None => raw::as_list(xs).scan(start, step),
        Some(xs) => {
            let (end, hs) = if is_backward { xs.scan_right(start, step) } else { xs.scan(start, step) };
            (end, hs.padded())
        }
    };
    [vec![raw::of_list(hs)], end].concat()
}

impl Context<'_> {
    /// A vector of lengths that fails the call unless each is from 0 to `bound`. None if each is known to be `bound`.
    pub fn checked_lengths(&self, lengths: &Value, bound: &Size) -> Outcome<Option<Value>> {
        if !lengths.dtype().is_integer() {
            return Err(format!("its `sequence_lens` must be integers, but are {}", lengths.dtype()));
        }
        let count = lengths.as_known().map_or(1, Known::count);
        if (0..count).all(|at| lengths.size_at(at).as_ref() == Some(bound)) {
            return Ok(None);
        }
        let frame = Frame::spanning(&lengths.shape(), &[], &[lengths])?;
        let given = self.operand(lengths, &frame)?.tensor();
        // The layers of a stack must read one list of lengths to be rolled into one.
        let mut checked = self.checked_lengths.borrow_mut();
        let is_same = |(old, size, data): &&(Tensor, Size, Data)| {
            raw::are_same(*old, given) && size == bound && data.frame == frame
        };
        if let Some((.., data)) = checked.iter().find(is_same) {
            return Ok(Some(data.clone().into()));
        }
        let longest = self.operand(&scalar(bound.clone()), &Frame::default())?;
        let complaint =
            format!("a sequence length is out of range: it must be a whole number from 0 to {bound}");
        let result = raw::map_to_one(frame.lists.len(), &[given], |length| {
            let length = Term::from(length[0]).computed_as(DType::I64);
            let fits = length.less(0.0).select(0.0, length.at_most(longest));
            raw::as_mask(fits.tensor()).assert(&complaint);
            Ok(length.tensor().named("length"))
        })?;
        let data = Data::new(result, frame, DType::I64);
        checked.push((given, bound.clone(), data.clone()));
        Ok(Some(data.into()))
    }
}
