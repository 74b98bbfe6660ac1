//! Finds how much of a state a loop's body reads. What it does not read need not be carried.

use std::collections::{HashMap, HashSet};

use crate::limits::MOST_OPERANDS;
use crate::proto::{self, Graph, Node};
use crate::value::Value;

/// The ScatterND that makes the next value of the state at this position, if nothing else needs more than its shape.
pub(super) fn only_writer(body: &Graph, state: usize) -> Option<&Node> {
    // The names that hold the state as it came, the state with its write, and any of the numbers of either.
    let mut before = HashSet::from([&*body.input[state + 2].name]);
    let (mut after, mut parts, mut writer) = (HashSet::new(), before.clone(), None);
    for node in &body.node {
        if !proto::uses(node).any(|name| parts.contains(name)) {
            continue;
        }
        let ([first, others @ ..], [output]) = (&node.input[..], &node.output[..]) else { return None };
        if !proto::is_standard(&node.domain) || others.iter().any(|name| parts.contains(&**name)) {
            return None;
        }
        let replaces = node.attribute.iter().all(|it| it.name == "reduction" && it.s == b"none");
        match &*node.op_type {
            "Shape" | "Size" => continue,
            "Identity" if before.contains(&**first) => drop(before.insert(output)),
            "Identity" if after.contains(&**first) => drop(after.insert(&**output)),
            "Identity" | "Gather" | "Slice" | "Squeeze" | "Unsqueeze" => {}
            "ScatterND" if writer.is_none() && before.contains(&**first) && others.len() == 2 && replaces => {
                writer = Some(node);
                after.insert(output);
            }
            _ => return None,
        }
        parts.insert(output);
    }
    let is_fine = |(at, name): (usize, &str)| {
        if at == state + 1 { after.contains(name) } else { !parts.contains(name) }
    };
    writer.filter(|_| body.output.iter().map(|info| &*info.name).enumerate().all(is_fine))
}

/// How far from its end a body reads a sequence that it is handed, as `outputs[-1]` does.
pub(super) fn read_tail(body: &Graph, input: &str, invariant: &dyn Fn(&str) -> Option<Value>) -> usize {
    // Each name for it, with how many tensors have been appended by then.
    let (mut appended, mut tail) = (HashMap::from([(input, 0)]), 0);
    for node in &body.node {
        let ([sequence, others @ ..], [output]) = (&node.input[..], &node.output[..]) else { continue };
        let Some(&count) = appended.get(&**sequence) else { continue };
        match (&*node.op_type, others) {
            ("Identity", []) => drop(appended.insert(output, count)),
            ("SequenceInsert", [_]) => drop(appended.insert(output, count + 1)),
            ("SequenceAt", [position]) => {
                let position = invariant(position).filter(|it| !it.is_empty()).and_then(|it| it.size_at(0));
                let distance =
                    position.and_then(|it| it.scaled(-1).length()).filter(|&it| it <= MOST_OPERANDS);
                tail = tail.max(distance.unwrap_or(0).saturating_sub(count));
            }
            _ => {}
        }
    }
    tail
}
