//! Writes a stacked LSTM in the DSL, runs it on the best device, checks it and times it.

use std::error::Error;
use std::fs;
use std::path::Path;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{
    Array, Arrays, Device, List, Model, Options, Precision, Scenario, Stage, Tensor, dims, record,
};

const BATCH: usize = 32;
const HIDDEN: usize = 64;
const LENGTH: usize = 50;
const DEPTH: usize = 6;

record! { struct Cell { w: Tensor, u: Tensor, b: Tensor } }
type Seq = List<Tensor>;

fn lstm(xs: Seq, cell: Cell) -> Seq {
    let zero = Tensor::zeros([HIDDEN]);
    let (_, hs) = xs.scan((zero, zero), |(h, c), x| {
        let [i, f, g, o] = (x.matmul(cell.w) + h.matmul(cell.u) + cell.b).split();
        let c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).named("c");
        let h = (o.sigmoid() * c.tanh()).named("h");
        ((h, c), h)
    });
    hs
}

fn stacked_lstm(batch: List<Seq>, cells: List<Cell>) -> List<Seq> {
    batch.map(|xs| cells.fold(xs, lstm))
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut random = |shape: &[usize], bound: f32| Array::from_fn(shape, |_| rng.random_range(-bound..bound));
    // Large enough that the top layer still depends on the input.
    let w = random(&[DEPTH, HIDDEN, 4 * HIDDEN], 0.5);
    let u = random(&[DEPTH, HIDDEN, 4 * HIDDEN], 0.1);
    let b = random(&[DEPTH, 4 * HIDDEN], 0.1);
    let inputs = Arrays::from([("input", random(&[BATCH, LENGTH, HIDDEN], 1.0))]);

    let model = Model::trace(|io| {
        let [ws, us, bs]: [List<Tensor>; 3] = [io.weight("w", &w), io.weight("u", &u), io.weight("b", &b)];
        let cells = ws.zip(us).zip(bs).map(|((w, u), b)| Cell { w, u, b });
        io.output("output", stacked_lstm(io.input("input", dims!["batch", "length", HIDDEN]), cells));
    })?;
    let model = model.with_name("stacked_lstm");

    let (device, options) = (Device::best(), Options::new().precision(Precision::F16));
    if let Some(reason) = device.fallback_reason() {
        println!("Running on the CPU, because {reason}");
    }
    let mut runner = model.load(&device, &options)?;
    let precision = runner.precision();
    println!("Batch {BATCH}, hidden size {HIDDEN}, length {LENGTH}, depth {DEPTH}: {device}, {precision}");

    let error = runner.run(&inputs)?.relative_error(&model.interpret(&inputs)?);
    println!("Error against the f64 interpreter: {error:.1e} (at most {:.0e})", precision.tolerance());
    if error > precision.tolerance() {
        return Err("the outputs are wrong".into());
    }
    println!("Time per call: {:.3} ms", runner.median_ms(&device.upload(&inputs)?)?);

    let (source, what) = match device.is_gpu() {
        true => (runner.inspect(Stage::Cuda)?, "that ran"),
        false => (
            model.inspect(Stage::Cuda, &Scenario::new().options(&options).size("batch", BATCH))?,
            "for an H100",
        ),
    };
    let path = Path::new("target").join("stacked_lstm.cu");
    fs::create_dir_all("target")?;
    fs::write(&path, source)?;
    println!("The CUDA {what} is in {}", path.display());
    Ok(())
}
