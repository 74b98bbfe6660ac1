//! Back-to-back matrix products, (A·B)·C, without ever storing A·B.

use wavefold::{List, Model, Result, Tensor, dims};

/// `a` is given as rows, `b` as tiles of columns and `c` as the matching tiles of rows.
pub fn model(tiles: usize, depth: usize, tile: usize, columns: usize) -> Result<Model> {
    Model::trace(|io| {
        let a: List<Tensor> = io.input("a", dims!["rows", depth]);
        let b: List<Tensor> = io.input("b", dims![tiles, depth, tile]);
        let c: List<Tensor> = io.input("c", dims![tiles, tile, columns]);
        let result = a.map(|row| {
            let terms = b.zip(c).map(|(b, c)| row.matmul(b).matmul(c));
            terms.reduce(Tensor::zeros([columns]), |sum, term| sum + term)
        });
        io.output("output", result);
    })
}
