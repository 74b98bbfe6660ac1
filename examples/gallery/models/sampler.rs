//! A decoder that draws each symbol at random, and stops once it has drawn the end symbol.

use wavefold::{Array, Arrays, IntTensor, List, Model, Result, Tensor, dims};

use super::{HIDDEN, Seq, noise, weight};

pub const SYMBOLS: usize = 6;
pub const END: i32 = 0;
pub const MOST_STEPS: usize = 12;

pub fn example() -> Result<(Model, Arrays)> {
    let model = Model::trace(|io| {
        let (states, seed): (Seq, _) = (io.input("h_0", dims!["batch", HIDDEN]), io.seed());
        let embeddings: Seq = weight(io, "embeddings", &[SYMBOLS, HIDDEN]);
        let (u, projection) =
            (weight(io, "u", &[HIDDEN, HIDDEN]), weight(io, "projection", &[HIDDEN, SYMBOLS]));
        let sample = |(row, h): (IntTensor, Tensor)| {
            let (h, symbols) = List::range(MOST_STEPS).scan_until(h, |h, step| {
                let symbol = seed.at(row).at(step).categorical(h.matmul(projection));
                ((h.matmul(u) + embeddings.get(symbol)).tanh(), symbol, symbol.equals(END))
            });
            (h, (symbols.length(), symbols.padded()))
        };
        let (states, results) = states.enumerate().map(sample).unzip();
        let (lengths, symbols) = results.unzip();
        io.output("symbols", symbols);
        io.output("lengths", lengths);
        io.output("h_n", states);
    })?;
    Ok((model, Arrays::from([("h_0", noise("h_0", &[4, HIDDEN])), ("seed", Array::from_slice([], &[7])?)])))
}
