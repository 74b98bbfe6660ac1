//! The operators that give the same elements another shape.

use wavefold_dsl::raw::Outcome;

use crate::call::{self, Call};
use crate::size::{Size, show, sizes};
use crate::value::Value;

pub(super) fn reshape(call: &Call) -> Outcome<Value> {
    let (x, given, allows_zero) = (call.input(0)?, call.required_sizes(1, "shape")?, call.flag("allowzero")?);
    let free = given.iter().position(|size| size.is(-1));
    let shape = given.iter().enumerate().map(|(axis, size)| match size.fixed() {
        _ if Some(axis) == free => Ok(1.into()),
        Some(0) if !allows_zero && axis < x.rank() => Ok(x.size(axis)),
        Some(0) if !allows_zero => Err(format!("{} has no dimension {axis} to copy", show(&x.shape()))),
        _ => size.dimension(),
    });
    call.reshaped(x, &shape.collect::<Outcome<Vec<_>>>()?, free)
}

pub(super) fn flatten(call: &Call) -> Outcome<Value> {
    let (x, given) = (call.input(0)?, call.int_or("axis", 1)?);
    let axis = if given == x.rank() as i64 { x.rank() } else { call::axis(given, x.rank())? };
    call.flattened(&call.flattened(x, axis..x.rank())?, 0..axis)
}

pub(super) fn squeeze(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let mut axes = match call.axes(1, x.rank())?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes,
        None => {
            // The rank cannot differ from call to call.
            for size in x.shape().iter().filter(|size| size.fixed().is_none()) {
                call.squeezes_by_size.set(true);
                size.require_at_least(&2.into())?;
            }
            (0..x.rank()).filter(|&axis| x.size(axis).is(1)).collect()
        }
    };
    axes.sort();
    axes.into_iter().try_rfold(x.clone(), |x, axis| call.squeezed(&x, axis))
}

pub(super) fn unsqueeze(call: &Call) -> Outcome<Value> {
    let (x, given) = (call.input(0)?, call.constants(1, "axes")?.ok_or_else(|| call::missing("axes"))?);
    let mut axes = call::axes(&given, x.rank() + given.len())?;
    axes.sort();
    Ok(axes.into_iter().fold(x.clone(), Value::unsqueezed))
}

pub(super) fn transpose(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let order =
        call.ints("perm")?.map_or(Ok((0..x.rank()).rev().collect()), |perm| call::axes(perm, x.rank()))?;
    if order.len() != x.rank() {
        return Err(format!("its `perm` has {} axes, but its input has {}", order.len(), x.rank()));
    }
    call.transposed(x, &order)
}

pub(super) fn expand(call: &Call) -> Outcome<Value> {
    let shape: Vec<_> =
        call.required_sizes(1, "shape")?.iter().map(Size::dimension).collect::<Outcome<_>>()?;
    call.expanded(call.input(0)?, &shape)
}

pub(super) fn tile(call: &Call) -> Outcome<Value> {
    let (x, repeats) = (call.input(0)?, call.required_sizes(1, "repeats")?);
    if repeats.len() != x.rank() {
        return Err(format!("it has {} repeats for {} axes", repeats.len(), x.rank()));
    }
    repeats.iter().enumerate().filter(|(_, count)| !count.is(1)).try_fold(x.clone(), |x, (axis, count)| {
        let mut shape = x.shape();
        shape.insert(axis, count.dimension()?);
        call.flattened(&call.expanded(&x.unsqueezed(axis), &shape)?, axis..axis + 2)
    })
}

pub(super) fn depth_to_space(call: &Call) -> Outcome<Value> {
    let (x, block) = image_and_block(call)?;
    let depth = x.length(1)? / block / block;
    // The channels are cut into the rows and columns of a block, and the depth that remains.
    let (lengths, order) = match call.text_or("mode", "DCR")? {
        "DCR" => ([block, block, depth], [0, 3, 4, 1, 5, 2]),
        "CRD" => ([depth, block, block], [0, 1, 4, 2, 5, 3]),
        mode => return Err(format!("its `mode` of `{mode}` is unknown")),
    };
    let shape = [vec![x.size(0)], sizes(&lengths), vec![x.size(2), x.size(3)]].concat();
    let blocks = call.transposed(&call.reshaped(x, &shape, None)?, &order)?;
    call.flattened(&call.flattened(&blocks, 4..6)?, 2..4)
}

pub(super) fn space_to_depth(call: &Call) -> Outcome<Value> {
    let (x, block) = image_and_block(call)?;
    let blocks = call.divided(&call.divided(x, 3, block)?, 2, block)?;
    let order = match call.text_or("mode", "DCR")? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        "CRD" => [0, 1, 3, 5, 2, 4],
        mode => return Err(format!("its `mode` of `{mode}` is unknown")),
    };
    call.flattened(&call.transposed(&blocks, &order)?, 1..4)
}

fn image_and_block<'a>(call: &'a Call) -> Outcome<(&'a Value, usize)> {
    match (call.input(0)?, call.required_int("blocksize")?) {
        (x, _) if x.rank() != 4 => Err(format!("its input must have 4 axes, but is {}", show(&x.shape()))),
        (x, block @ 1..=0xffff) => Ok((x, block as usize)),
        (_, block) => Err(format!("its `blocksize` is {block}")),
    }
}
