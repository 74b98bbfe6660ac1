//! BigBird's sparse attention: each block of queries sees its neighbourhood, and the first and last blocks.

use wavefold::{List, Model, Result, Tensor, dims};

use super::attention::attend;

/// The outputs are those of the blocks whose three neighbours lie between the first and the last.
pub fn model(block: usize, width: usize) -> Result<Model> {
    Model::trace(|io| {
        let [queries, keys, values]: [List<List<Tensor>>; 3] =
            ["q", "k", "v"].map(|name| io.input(name, dims!["batch", "blocks", block, width]));
        let outputs = queries.zip(keys.zip(values)).map(|(queries, (keys, values))| {
            let [far_keys, far_values] =
                [keys, values].map(|blocks| List::stack([blocks.first(), blocks.last()]));
            let (global, local) =
                (far_keys.zip(far_values), keys.zip(values).slice(1..).skip_last(1).windows(3));
            queries.slice(2..).skip_last(2).zip(local).map(|(query, near)| attend(query, global.join(near)))
        });
        io.output("output", outputs);
    })
}
