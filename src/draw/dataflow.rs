//! Nests and buffers as a graph in DOT. An edge is a read or a write, labelled with its index.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::join;
use wavefold_ir::nests::{Access, BufferId, BufferKind, Nests};
use wavefold_ir::schedule::Schedule;

use super::printable;

const MOST_INDICES: usize = 4;

pub(super) fn draw(name: &str, schedule: &Schedule) -> String {
    let nests = &schedule.nests;
    let mut lines = vec![
        format!("graph [label={}, labelloc=t, fontname=monospace]", label([name.into()])),
        "node [shape=box, style=filled, fontname=monospace, fontsize=11]".into(),
        "edge [fontname=monospace, fontsize=10]".into(),
    ];
    for (id, buffer) in nests.buffers.iter() {
        let (kind, colour) = match buffer.kind {
            BufferKind::Input(_) => ("input", "#c7e9c0"),
            BufferKind::Weights(_) => ("weight", "#e5e5e5"),
            BufferKind::Output(_) => ("output", "#fdd0a2"),
            BufferKind::Temporary | BufferKind::Export => ("temporary", "#ffffff"),
        };
        let lists = join(buffer.ty.lists.iter().map(|extent| extent.show(&nests.sizes)), ", ");
        let lists = if buffer.ty.lists.is_empty() { lists } else { format!("[{lists}] of ") };
        let text =
            label([format!("{kind} {id}"), buffer.name.clone(), format!("{lists}{}", buffer.ty.shape)]);
        lines.push(format!("{id} [label={text}, fillcolor=\"{colour}\"]"));
    }
    for (id, nest) in nests.nests.iter() {
        let operations = nest.cell.values().filter(|node| node.op().is_some()).count();
        let work = format!("operations: {operations}, of which products: {}", nest.matmuls().count());
        let text = label([schedule.heading(id), work]);
        lines.push(format!("{id} [label={text}, style=\"filled,rounded\", fillcolor=\"#c6dbef\"]"));
        for (buffer, text) in indices(nests, nest.sources().flat_map(|source| source.accesses())) {
            let is_recurrent = nest.writes.iter().any(|write| write.target.buffer == buffer);
            let style = if is_recurrent { ", color=\"#b2182b\", fontcolor=\"#b2182b\"" } else { "" };
            lines.push(format!("{buffer} -> {id} [label={text}{style}]"));
        }
        for (buffer, text) in indices(nests, nest.writes.iter().map(|write| &write.target)) {
            lines.push(format!("{id} -> {buffer} [label={text}]"));
        }
    }
    format!("digraph {{\n  {}\n}}\n", join(lines, "\n  "))
}

/// Each buffer that is accessed, with a label that says where.
fn indices<'a>(
    nests: &Nests,
    accesses: impl Iterator<Item = &'a Access>,
) -> impl Iterator<Item = (BufferId, String)> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for Access { buffer, index } in accesses {
        let shown = format!(" [{}] ", join(index.iter().map(|index| nests.show_affine(index)), ", "));
        found.entry(*buffer).or_default().extend((!index.is_empty()).then_some(shown));
    }
    found.into_iter().map(|(buffer, indices)| {
        let more = (indices.len() > MOST_INDICES).then(|| "…".into());
        (buffer, label(indices.into_iter().take(MOST_INDICES).chain(more)))
    })
}

/// Lines as a quoted string. Graphviz expands backslashes and HTML entities even there.
fn label(lines: impl IntoIterator<Item = String>) -> String {
    let escape =
        |line: String| printable(&line).replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", join(lines.into_iter().map(escape), r"\n"))
}
