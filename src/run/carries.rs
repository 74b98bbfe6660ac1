//! The names that a stream is given, and which outputs it can carry to which inputs.

use wavefold_ir::program::{InputId, OutputId, ValueId};
use wavefold_ir::{Extent, Sizes, join};

use crate::error::quoted;
use crate::model::extents;
use crate::{Error, Model, Result};

/// The input and the output of a carry. Without `sizes`, only their fixed dimensions are compared.
pub(crate) fn carry(
    model: &Model,
    sizes: Option<&Sizes>,
    input: &str,
    output: &str,
) -> Result<(InputId, OutputId)> {
    let (program, to, from) = (model.program(), input_named(model, input)?, output_named(model, output)?);
    let dimensions = |value: ValueId| {
        let settled = |extent: Extent| sizes.map_or(extent, |sizes| Extent::Fixed(extent.get(sizes)));
        Vec::from_iter(extents(program.ty(value)).map(settled))
    };
    let (wanted, given) = (dimensions(program.inputs[to].value), dimensions(program.outputs[from].value));
    let differ = |pair| matches!(pair, (Extent::Fixed(a), &Extent::Fixed(b)) if a != b);
    if wanted.len() != given.len() || wanted.iter().copied().zip(&given).any(differ) {
        let [wanted, given] =
            [wanted, given].map(|shape| join(shape.iter().map(|it| it.show(&program.sizes)), ", "));
        return Err(Error::argument(format!(
            "output `{output}` of shape [{given}] cannot be carried to input `{input}` of shape [{wanted}]"
        )));
    }
    Ok((to, from))
}

pub(crate) fn input_named(model: &Model, name: &str) -> Result<InputId> {
    let inputs =
        || model.program().inputs.iter().filter(|(_, it)| !it.is_weight && !model.is_hidden(&it.name));
    let names = inputs().map(|(_, input)| &input.name);
    let found = inputs().find_map(|(id, input)| (input.name == name).then_some(id));
    found.ok_or_else(|| Error::argument(format!("there is no input `{name}` among [{}]", quoted(names))))
}

pub(super) fn output_named(model: &Model, name: &str) -> Result<OutputId> {
    let outputs = &model.program().outputs;
    let names = outputs.values().map(|output| &output.name);
    let found = outputs.iter().find_map(|(id, output)| (output.name == name).then_some(id));
    found.ok_or_else(|| Error::argument(format!("there is no output `{name}` among [{}]", quoted(names))))
}
