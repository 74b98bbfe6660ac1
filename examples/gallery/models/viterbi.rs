//! The Viterbi algorithm: the sequence of tags with the highest score, by one scan forwards and one back.

use wavefold::{Arrays, IntTensor, List, Model, Result, Tensor, dims};

use super::{Seq, noise, weight};

pub const TAGS: usize = 5;

pub fn example() -> Result<(Model, Arrays)> {
    let model = Model::trace(|io| {
        let batch: List<Seq> = io.input("emissions", dims!["batch", "length", TAGS]);
        // Row `i` has the score of reaching tag `i` from each other.
        let transitions: Tensor = weight(io, "transitions", &[TAGS, TAGS]);
        let decode = |emissions: Seq| {
            let (scores, pointers) = emissions.scan(Tensor::zeros([TAGS]), |scores, emission| {
                let paths = scores + transitions;
                (paths.amax(-1) + emission, paths.argmax_along(-1))
            });
            let back = |tag: IntTensor, pointers: IntTensor| (pointers.gather(0, tag), tag);
            (pointers.scan_right(scores.argmax(), back).1, scores.row_max())
        };
        let (tags, scores) = batch.map(decode).unzip();
        io.output("tags", tags);
        io.output("score", scores);
    })?;
    Ok((model, Arrays::from([("emissions", noise("emissions", &[2, 6, TAGS]))])))
}
