//! Lesson 3: a cell of your own. This one has one gate, a normalised candidate and a residual output.

mod support;

use support::{noise, run_checked};
use wavefold::{Arrays, List, Model, Scenario, Stage, Tensor, dims, record};

const HIDDEN: usize = 32;
const DEPTH: usize = 4;

// A record is a struct that loops can read and carry.
record! { struct Cell { w: Tensor, u: Tensor, gain: Tensor } }

impl Cell {
    fn step(self, h: Tensor, x: Tensor) -> (Tensor, Tensor) {
        // The pattern says how many parts `split` makes.
        let [gate, candidate] = (x.matmul(self.w) + h.matmul(self.u)).split();
        let gate = gate.sigmoid();
        let candidate = (candidate.rms_norm(1e-5) * self.gain).tanh();
        let h = (1.0 - gate) * h + gate * candidate;
        (h, x + h)
    }
}

/// The stack, with an initial state of this width.
fn stack(state_width: usize) -> wavefold::Result<Model> {
    Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", HIDDEN]);
        let list = |name, shape| io.weight::<List<Tensor>>(name, &noise(name, shape));
        let matrices = list("w", &[DEPTH, HIDDEN, 2 * HIDDEN]).zip(list("u", &[DEPTH, HIDDEN, 2 * HIDDEN]));
        let cells = matrices.zip(list("gain", &[DEPTH, HIDDEN])).map(|((w, u), gain)| Cell { w, u, gain });

        let layer =
            |xs: List<Tensor>, cell: Cell| xs.scan(Tensor::zeros([state_width]), |h, x| cell.step(h, x)).1;
        io.output("output", batch.map(|xs| cells.fold(xs, layer)));
    })
}

fn main() -> wavefold::Result<()> {
    // Model code needs no `?`: `trace` returns the first mistake, with its line.
    println!("A mistake: {}\n", stack(HIDDEN / 2).unwrap_err());

    let model = stack(HIDDEN)?;
    run_checked(&model, &Arrays::from([("input", noise("input", &[4, 10, HIDDEN]))]))?;

    // The compiler has never seen this cell, and still keeps its weights on chip. Planning needs no GPU.
    let plan = model.inspect(Stage::Plan, &Scenario::new().size("batch", 4))?;
    assert!(plan.contains("resident") && !plan.contains("not resident"));
    Ok(())
}
