//! A gated delta rule. Each head's state is a matrix from keys to values, which every step fades and then corrects.

use wavefold::{Arrays, List, Model, Result, Tensor, dims};

use super::{HIDDEN, Seq, noise, weight};

pub const HEADS: usize = 2;
pub const SIZE: usize = HIDDEN / HEADS;

pub fn example() -> Result<(Model, Arrays)> {
    let model = Model::trace(|io| {
        let batch: List<Seq> = io.input("input", dims!["batch", "length", HIDDEN]);
        let (w, gates) = (weight(io, "w", &[HIDDEN, 3 * HIDDEN]), weight(io, "gates", &[HIDDEN, 2 * HEADS]));
        let step = |state: Tensor, x: Tensor| {
            let [query, key, value] = x.matmul(w).split().map(|part| part.reshape([HEADS, SIZE]));
            let [decay, rate] = x.matmul(gates).sigmoid().split().map(|gate| gate.unsqueeze(-1));
            let key = key * (key.square().row_sum() + 1e-6).rsqrt();
            let faded = state * decay.unsqueeze(-1);
            let miss = value - Tensor::einsum("hk,hkv->hv", [key, faded]);
            let state = faded + Tensor::einsum("hk,hv->hkv", [key, rate * miss]);
            (state, Tensor::einsum("hk,hkv->hv", [query, state]).flatten())
        };
        io.output("output", batch.map(|xs| xs.scan(Tensor::zeros([HEADS, SIZE, SIZE]), step).1));
    })?;
    Ok((model, Arrays::from([("input", noise("input", &[2, 10, HIDDEN]))])))
}
