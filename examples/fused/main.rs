//! Runs back-to-back products, attention and BigBird on the best device in f16, checks them and times them.
//! Each line of output has a name, the milliseconds of a call and its error; `benches/fused/peers.py` reads them.

mod programs;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, Device, Model, Options, Precision, Result};

use self::programs::{attention, big_bird, products};

fn main() -> Result<()> {
    let device = Device::best();
    // The CPU gets a 32nd of the work.
    let batch = if device.is_gpu() { 32 } else { 1 };
    let shapes = [("a", vec![256 * batch, 64]), ("b", vec![2, 64, 128]), ("c", vec![2, 128, 64])];
    report(&device, "back-to-back", &products::model(2, 64, 128, 64)?, shapes, 1)?;
    for (name, heads, blocks, block, width) in
        [("attention-197", 12, 1, 197, 64), ("attention-1024", 8, 16, 64, 128)]
    {
        let (queries, keys) =
            (vec![batch * heads, blocks * block, width], vec![batch * heads, blocks, block, width]);
        let shapes = [("q", queries), ("k", keys.clone()), ("v", keys)];
        report(&device, name, &attention::model(blocks, block, width)?, shapes, 3)?;
    }
    let shapes = ["q", "k", "v"].map(|name| (name, vec![batch, 64, 64, 512]));
    report(&device, "big-bird", &big_bird::model(64, 512)?, shapes, 3)
}

/// The first `batched` inputs share their outermost dimension with the output.
fn report(
    device: &Device,
    name: &str,
    model: &Model,
    shapes: [(&str, Vec<usize>); 3],
    batched: usize,
) -> Result<()> {
    let mut rng = SmallRng::seed_from_u64(1);
    let inputs = shapes.map(|(name, shape)| (name, Array::from_fn(shape, |_| rng.random_range(-2.0..2.0))));
    let mut runner = model.load(device, &Options::new().precision(Precision::F16))?;
    let (all, mut last) = (Arrays::from(inputs.clone()), Arrays::from(inputs.clone()));
    // The interpreter is slow, so it checks the last element of the batch.
    for (name, array) in &inputs[..batched] {
        last.insert(*name, last_of(array)?);
    }
    let error = last_of(&runner.run(&all)?["output"])?.relative_error(&model.interpret(&last)?["output"]);
    assert!(error < Precision::F16.tolerance(), "{name} is off by {error:.1e}");
    println!("{name} {:.4} ms, error {error:.1e}", runner.median_ms(&device.upload(&all)?)?);
    Ok(())
}

fn last_of(array: &Array) -> Result<Array> {
    let (shape, data) = (array.shape(), array.data());
    Array::new([&[1], &shape[1..]].concat(), &data[data.len() - data.len() / shape[0]..])
}
