//! Lesson 7: a matrix of state, written one step at a time, which a GPU takes 16 steps at a time.

mod support;

use support::{noise, run_checked};
use wavefold::{Arrays, Gradient, List, Model, Options, Precision, Scenario, Stage, Tensor, dims};

const HEADS: usize = 4;
const SIZE: usize = 32;

fn main() -> wavefold::Result<()> {
    let model = Model::trace(|io| {
        let rows = |name, width| io.input::<List<List<Tensor>>>(name, dims!["batch", "length", HEADS, width]);
        let (queries, keys, values) = (rows("query", SIZE), rows("key", SIZE), rows("value", SIZE));

        // Each head's state maps keys to values. A step fades it, and corrects what it says about one key.
        let step = |state: Tensor, (((query, key), value), gates): (((Tensor, Tensor), Tensor), Tensor)| {
            let [fading, strength] = gates.sigmoid().split();
            let key = key * (key.square().row_sum() + 1e-6).rsqrt();
            let state = state * fading.unsqueeze(-1);
            let error = value - Tensor::einsum("hk,hkv->hv", [key, state]);
            let state = state + Tensor::einsum("hk,hv->hkv", [key, strength * error]);
            (state, Tensor::einsum("hk,hkv->hv", [query, state]))
        };
        let outputs = queries.zip(keys).zip(values).zip(rows("gates", 2)).map(|(((q, k), v), gates)| {
            q.zip(k).zip(v).zip(gates).scan(Tensor::zeros([HEADS, SIZE, SIZE]), step).1
        });
        io.output("output", outputs);
    })?;

    let widths = [("query", SIZE), ("key", SIZE), ("value", SIZE), ("gates", 2)];
    run_checked(
        &model,
        &Arrays::from(widths.map(|(name, width)| (name, noise(name, &[2, 20, HEADS, width])))),
    )?;

    // The step is linear in its state, so many steps together are a few matrix products. Those are for the tensor
    // cores, which take 16-bit numbers. wavefold derives them for the backward pass too.
    let gradient = model.gradient(&Gradient::of_outputs(["output"]).inputs(widths.map(|(name, _)| name)))?;
    let bf16 = Options::new().precision(Precision::Bf16);
    let summary = |options: &Options| {
        gradient
            .inspect(Stage::Summary, &Scenario::new().options(options).size("batch", 8).size("length", 2048))
    };
    println!("{}", summary(&bf16)?);
    assert!(summary(&bf16)?.contains("in chunks of"));

    // Chunks round differently from single steps. If a sequence must give the same bits in one call as in a call for
    // each step, ask for single steps.
    assert!(!summary(&bf16.step_by_step(true))?.contains("in chunks of"));
    Ok(())
}
