//! Finds the values that gradients flow through.

use std::collections::BTreeSet;

use petgraph::graphmap::DiGraphMap;
use petgraph::visit::{Dfs, Reversed};

use crate::program::{InputId, OutputId, Program, Statement, ValueId};
use crate::{Arena, Binary, Op, Reduction, Unary};

/// The values that change smoothly with one of the sources, and one of the sinks with them.
pub(super) fn active_values(
    program: &Program,
    sources: impl Iterator<Item = ValueId>,
    sinks: impl Iterator<Item = ValueId>,
) -> BTreeSet<ValueId> {
    let mut flows = DiGraphMap::<ValueId, ()>::from_edges(edges(&program.body));
    program.values.ids().for_each(|value| _ = flows.add_node(value));
    let (mut forward, mut backward) = (Dfs::empty(&flows), Dfs::empty(Reversed(&flows)));
    (forward.stack, backward.stack) = (sources.collect(), sinks.collect());
    while forward.next(&flows).is_some() {}
    while backward.next(Reversed(&flows)).is_some() {}
    let is_active =
        |value: &ValueId| forward.discovered.contains(value) && backward.discovered.contains(value);
    program.values.ids().filter(is_active).collect()
}

/// For each output, the inputs that it changes smoothly with.
pub fn smooth_inputs(program: &Program) -> Arena<OutputId, BTreeSet<InputId>> {
    let mut flows = DiGraphMap::<ValueId, ()>::from_edges(edges(&program.body));
    program.values.ids().for_each(|value| _ = flows.add_node(value));
    let is_float = |value| program.ty(value).dtype.is_float();
    program.outputs.map(|output| {
        let mut search = Dfs::new(Reversed(&flows), output.value);
        while search.next(Reversed(&flows)).is_some() {}
        let is_source =
            |value| is_float(value) && is_float(output.value) && search.discovered.contains(&value);
        program.inputs.iter().filter(|(_, input)| is_source(input.value)).map(|(id, _)| id).collect()
    })
}

/// Whether the gradient of all outputs, given zeros for those that are not `used`, is that of the `used` ones.
///
/// It is not if only the zeros pass through some function, since they would make NaN of an infinite slope.
pub fn zeros_can_seed(program: &Program, wanted: &[InputId], used: &[OutputId]) -> bool {
    let active = |outputs: &[OutputId]| {
        let sources = wanted.iter().map(|&input| program.inputs[input].value);
        active_values(program, sources, outputs.iter().map(|&output| program.outputs[output].value))
    };
    let idle = &active(&Vec::from_iter(program.outputs.ids())) - &active(used);
    let bodies = program.body.iter().flat_map(Statement::loops).map(|looped| &looped.body);
    bodies.flatten().chain(&program.body).all(|statement| match statement {
        Statement::Tensor { result, op, .. } => !idle.contains(result) || has_constant_slopes(op),
        _ => true,
    })
}

fn has_constant_slopes(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(Unary::Neg)
            | Op::Binary(Binary::Add | Binary::Sub)
            | Op::Reduce(Reduction::Sum)
            | Op::Cast(_)
            | Op::Concat
            | Op::Rearrange(_)
            | Op::Select
            | Op::Slice { .. }
    )
}

fn edges(body: &[Statement]) -> Vec<(ValueId, ValueId)> {
    let of = |statement: &Statement| match statement {
        Statement::Tensor { result, op, args } => {
            let smooth = args.iter().enumerate().filter(|&(position, _)| op.passes_gradient(position));
            smooth.map(|(_, &arg)| (arg, *result)).collect()
        }
        Statement::View { result, args, .. } | Statement::ListReduction { result, args, .. } => {
            args.iter().map(|&arg| (arg, *result)).collect()
        }
        &Statement::Lookup { result, list, .. } => vec![(list, result)],
        Statement::Loop(looped) => {
            let mut all = edges(&looped.body);
            all.extend(looped.reads.iter().map(|read| (read.list, read.element)));
            all.extend(looped.results.iter().map(|result| (result.element, result.list)));
            // By way of `current`, so that it is active whenever any face of its carry is.
            all.extend(looped.carries.iter().flat_map(|carry| {
                [carry.initial, carry.next]
                    .map(|from| (from, carry.current))
                    .into_iter()
                    .chain([(carry.current, carry.last)])
            }));
            all
        }
    };
    body.iter().flat_map(of).collect()
}
