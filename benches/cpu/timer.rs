//! wavefold's side of `compare.py`. It writes a stack's weights, inputs and outputs for the peers, prints `ready`,
//! and then answers each line of its input with the median milliseconds of a call.

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Device, Options, write_arrays};

const STEPS_PER_SAMPLE: u32 = 2000;

#[derive(Parser)]
struct Flags {
    folder: PathBuf,
    kind: Kind,
    batch: usize,
    hidden: usize,
    length: usize,
    depth: usize,
    input_width: usize,
    #[arg(long)]
    threads: usize,
    #[arg(long)]
    bidirectional: bool,
    #[arg(long)]
    resets: bool,
    /// Times the steps of a `Stream`, with the state carried
    #[arg(long)]
    streaming: bool,
}

fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let direction = if flags.bidirectional { Direction::Bidirectional } else { Direction::Forward };
    let plain =
        Stack::new(flags.kind, flags.hidden, flags.depth).input_width(flags.input_width).direction(direction);
    let stack = if flags.resets { plain.resets() } else { plain };
    let (weights, inputs) = (stack.random_weights(1)?, stack.random_inputs(flags.batch, flags.length, 2)?);
    let mut runner = stack.model(&weights)?.load(&Device::cpu(), &Options::new().threads(flags.threads))?;

    // The peers have no resets, so values are compared where none happens.
    let mut compared = inputs.clone();
    if flags.resets {
        compared.insert("reset", Array::zeros([flags.length, flags.batch]));
    }
    for (name, arrays) in [("weights", &weights), ("inputs", &compared), ("outputs", &runner.run(&compared)?)]
    {
        write_arrays(flags.folder.join(format!("{name}.safetensors")), arrays)?;
    }
    let carries = [("h_0", "h_n"), ("c_0", "c_n")];
    let mut stream = flags.streaming.then(|| runner.stream(&inputs, &carries)).transpose()?;
    let uploaded = Device::cpu().upload(&inputs)?;
    println!("ready");

    for request in std::io::stdin().lines() {
        request?;
        let Some(stream) = &mut stream else {
            println!("{}", runner.median_ms(&uploaded)?);
            continue;
        };
        let start = Instant::now();
        for _ in 0..STEPS_PER_SAMPLE {
            stream.input_mut("input")?.copy_from_slice(inputs["input"].data());
            stream.step()?;
        }
        println!("{}", start.elapsed().as_secs_f64() * 1e3 / f64::from(STEPS_PER_SAMPLE));
    }
    Ok(())
}
