//! Puts each node after those whose results it reads. The specification asks that of files, but tools that add nodes,
//! such as ONNX Runtime's converter to float16, do not keep to it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use crate::proto::{self, Graph, Node, all_nodes};

/// Sorts a graph and its subgraphs. Nodes that are in order stay so, and those on a circle come last.
pub(crate) fn sort(graph: &mut Graph) {
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    attributes.filter_map(|attribute| attribute.g.as_deref_mut()).for_each(sort);
    let mut ranks = vec![usize::MAX; graph.node.len()];
    for (rank, position) in order(graph).into_iter().enumerate() {
        ranks[position] = rank;
    }
    let mut ranked = Vec::from_iter(ranks.into_iter().zip(std::mem::take(&mut graph.node)));
    ranked.sort_by_key(|&(rank, _)| rank);
    graph.node = ranked.into_iter().map(|(_, node)| node).collect();
}

/// The positions of the nodes that can be evaluated, always taking the earliest that is ready.
fn order(graph: &Graph) -> Vec<usize> {
    let mut makers = HashMap::new();
    for (position, node) in graph.node.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            // A file that defines a name twice means the latest, which only its own order can tell.
            if makers.insert(name.as_str(), position).is_some() {
                return (0..graph.node.len()).collect();
            }
        }
    }
    let (mut readers, mut waits) = (vec![Vec::new(); graph.node.len()], vec![0; graph.node.len()]);
    for (position, node) in graph.node.iter().enumerate() {
        for &maker in reads(node).filter_map(|name| makers.get(name)).filter(|&&maker| maker != position) {
            readers[maker].push(position);
            waits[position] += 1;
        }
    }
    let mut ready = BinaryHeap::from_iter((0..waits.len()).filter(|&at| waits[at] == 0).map(Reverse));
    let mut order = Vec::new();
    while let Some(Reverse(position)) = ready.pop() {
        order.push(position);
        for &reader in &readers[position] {
            waits[reader] -= 1;
            ready.extend((waits[reader] == 0).then_some(Reverse(reader)));
        }
    }
    order
}

/// The names that a node and its subgraphs read, but for those that the subgraphs define.
fn reads(node: &Node) -> impl Iterator<Item = &str> {
    let nodes = all_nodes(std::slice::from_ref(node));
    let subgraphs =
        Vec::from_iter(nodes.iter().flat_map(|it| &it.attribute).filter_map(|it| it.g.as_deref()));
    let own = HashSet::<&str>::from_iter(subgraphs.iter().flat_map(|graph| {
        let given = graph.input.iter().map(|it| &it.name).chain(graph.initializer.iter().map(|it| &it.name));
        given.chain(graph.node.iter().flat_map(|it| &it.output)).map(String::as_str)
    }));
    proto::uses(node).filter(move |name| !own.contains(name))
}
