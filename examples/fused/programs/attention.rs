//! Attention a block of keys at a time, with a running maximum and sum.

use wavefold::{List, Model, Result, Tensor, dims};

/// What one query, or a block of them, makes of some blocks of keys and values.
pub fn attend(query: Tensor, blocks: List<(Tensor, Tensor)>) -> Tensor {
    let filled = |width, value| {
        let mut shape = query.shape();
        shape.splice(shape.len() - 1.., [width]);
        Tensor::full(shape, value)
    };
    let start = (filled(1, f32::MIN), filled(1, 0.0), filled(query.width(), 0.0));
    // The sums are kept relative to the largest score so far, so that no exponential overflows.
    let (_, total, sum) = blocks.fold(start, |(largest, total, sum), (keys, values)| {
        let scores =
            (query.matmul(keys.transpose(0, 1)) * (query.width() as f32).sqrt().recip()).named("scores");
        let next = largest.max(scores.row_max()).named("largest");
        let (fade, shares) = ((largest - next).exp().named("fade"), (scores - next).exp().named("shares"));
        (
            next,
            (total * fade + shares.row_sum()).named("total"),
            (sum * fade + shares.matmul(values)).named("sum"),
        )
    });
    sum / total
}

/// Keys and values are given as some blocks of `block` tokens, which moves no number.
pub fn model(blocks: usize, block: usize, width: usize) -> Result<Model> {
    Model::trace(|io| {
        let queries: List<List<Tensor>> = io.input("q", dims!["heads", "tokens", width]);
        let [keys, values]: [List<List<Tensor>>; 2] =
            ["k", "v"].map(|name| io.input(name, dims!["heads", blocks, block, width]));
        let heads = queries.zip(keys.zip(values));
        io.output(
            "output",
            heads.map(|(queries, (keys, values))| queries.map(|query| attend(query, keys.zip(values)))),
        );
    })
}
