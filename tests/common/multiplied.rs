//! Matrix states that are not linear, and whose steps multiply matrices.

use wavefold::{Keep, Tensor};
use wavefold_codegen::{Engine, Target};

use super::cell::Cell;
use super::owned::TILE;
use super::trial::Trial;

/// Each head's state has these rows and columns.
pub fn cells([heads, rows, columns]: [usize; 3]) -> Vec<Cell> {
    let state = vec![heads, rows, columns];
    vec![
        Cell {
            name: "matrix network",
            states: vec![state.clone()],
            inputs: vec![vec![heads, rows], vec![heads, rows], vec![heads, columns]],
            weights: vec![vec![heads, columns, columns]],
            step: |s, x, w| {
                let state = (0.3 * s[0].batch_matmul(w[0]) + x[1].unsqueeze(2) * x[2].unsqueeze(1)).tanh();
                (vec![state], (x[0].unsqueeze(2) * state).sum(1))
            },
        },
        Cell {
            name: "weights on both sides",
            states: vec![state.clone()],
            inputs: vec![state],
            weights: vec![vec![rows, rows], vec![columns, columns]],
            step: |s, x, w| {
                let mixed = Tensor::einsum("ij,hjk->hik", [w[0], s[0].matmul(w[1])]);
                let state = (0.2 * mixed + x[0]).tanh();
                (vec![state], state)
            },
        },
        Cell {
            name: "test-time training",
            states: vec![vec![heads, columns, columns]],
            inputs: vec![vec![heads, rows, columns]; 3],
            weights: vec![],
            step: |s, x, _| {
                let error = x[1].batch_matmul(s[0]).tanh() - x[2];
                let error = error - error.mean(Keep(-1));
                let state = s[0] - 0.1 * Tensor::einsum("hck,hcv->hkv", [x[1], error]);
                (vec![state], x[0].batch_matmul(state))
            },
        },
    ]
}

pub fn trials(batch: usize, length: usize, shape: [usize; 3]) -> Vec<Trial> {
    cells(shape).iter().map(|cell| cell.trial(batch, length)).collect()
}

/// The trial and its gradient, each with its last recurrence on the tensor cores.
pub fn on_tensor_cores(trial: &Trial, target: &Target) -> Option<[Trial; 2]> {
    let way = TILE.by(Engine::Warp);
    Some([trial.run_so(target, way)?, trial.gradient().run_so(target, way)?])
}

/// A memory of two layers, whose backward pass has more matrices in each step than shared memory holds.
pub fn memory(batch: usize, length: usize) -> Trial {
    let cell: Cell = Cell {
        name: "memory with momentum",
        states: vec![vec![88, 88]; 4],
        inputs: vec![vec![88]; 3],
        weights: vec![vec![88, 88]],
        step: |s, x, w| {
            let (first, second) = (s[0] + 0.2 * w[0], s[1] + 0.2 * w[0]);
            let hidden = (x[0].unsqueeze(1) * first).sum(0).tanh();
            let error = (hidden.unsqueeze(1) * second).sum(0) - x[1];
            let back = (second * error).sum(1) * (1.0 - hidden.square());
            let keep = x[2].mean(0).sigmoid();
            let speeds = [(s[2], x[0], back), (s[3], hidden, error)];
            let speeds = speeds.map(|(speed, row, column)| keep * speed - 0.02 * row.unsqueeze(1) * column);
            (vec![keep * s[0] + speeds[0], keep * s[1] + speeds[1], speeds[0], speeds[1]], error)
        },
    };
    cell.trial(batch, length)
}
