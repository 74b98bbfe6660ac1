//! Looks over a whole file for what cannot be translated, so that one message can name all of it.

use std::collections::BTreeSet;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::join;

use crate::limits::{MOST_NODES, MOST_OPERANDS};
use crate::ops;
use crate::proto::{self, all_nodes, is_standard};

const OLDEST_OPSET: i64 = 7;

/// The version of the standard operators among these imports.
pub(crate) fn opset(imports: &[proto::OperatorSet]) -> Option<i64> {
    imports.iter().find(|set| is_standard(&set.domain)).map(|set| set.version)
}

/// The function of the file that a node calls.
pub(crate) fn callee<'a>(
    functions: &'a [proto::Function],
    node: &proto::Node,
) -> Option<&'a proto::Function> {
    functions
        .iter()
        .find(|it| (&it.name, &it.domain, &it.overload) == (&node.op_type, &node.domain, &node.overload))
}

/// Returns the file's opset, if all its operators are supported.
pub(crate) fn check(file: &proto::Model, graph: &proto::Graph) -> Outcome<i64> {
    let (mut pending, mut called, mut missing) = (all_nodes(&graph.node), BTreeSet::new(), BTreeSet::new());
    if pending.len().max(file.functions.len()) > MOST_NODES {
        return Err(format!("the graph is beyond the limit of {} nodes", MOST_NODES));
    }
    while let Some(node) = pending.pop() {
        let is_new = called.insert((&node.domain, &node.op_type, &node.overload));
        if !is_new || ops::find(node).is_some() {
            continue;
        }
        match callee(&file.functions, node) {
            Some(function) => pending.extend(all_nodes(&function.node)),
            None if is_standard(&node.domain) => drop(missing.insert(node.op_type.clone())),
            None => drop(missing.insert(format!("{}.{}", node.domain, node.op_type))),
        }
        // Nobody would read a longer list.
        if missing.len() > MOST_OPERANDS {
            break;
        }
    }
    if !missing.is_empty() {
        let plural = if missing.len() == 1 { "" } else { "s" };
        return Err(format!("unsupported ONNX operator{plural}: {}", join(missing, ", ")));
    }
    match opset(&file.opset_import) {
        None => Err("the ONNX file is incomplete: it names no opset of the standard operators".into()),
        Some(version @ ..OLDEST_OPSET) => {
            Err(format!("opset {version} is too old; convert the graph to opset {OLDEST_OPSET} or later"))
        }
        Some(version) => Ok(version),
    }
}
