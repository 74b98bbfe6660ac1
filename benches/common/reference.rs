//! What a model's outputs should be.

use anyhow::{Result, ensure};
use wavefold::{Array, Arrays, Model, Precision};

/// The f64 interpreter's outputs for a few rows of the batch, which is all that it has time for.
pub struct Reference {
    axis: usize,
    rows: Vec<usize>,
    outputs: Arrays,
    /// The precision's promise, or more where the model amplifies rounding.
    tolerance: f64,
}

impl Reference {
    /// The batch is dimension `axis` of every input and output that has more than one.
    /// `has_equal_peer` says that a peer computes the same function, and so checks every row.
    pub fn new(
        model: &Model,
        inputs: &Arrays,
        [axis, batch]: [usize; 2],
        has_equal_peer: bool,
        precision: Precision,
    ) -> Result<Self> {
        // The last row lies in the tile that may be partial.
        let rows = if has_equal_peer || batch == 1 { vec![batch - 1] } else { vec![0, batch - 1] };
        let inputs = select(inputs, axis, &rows);
        let (outputs, rounded) =
            rayon::join(|| model.interpret(&inputs), || model.interpret_rounded(&inputs, precision));
        let outputs = outputs?;
        let tolerance = precision.tolerance().max(3.0 * rounded?.relative_error(&outputs));
        Ok(Self { axis, rows, outputs, tolerance })
    }

    /// The relative error of a whole batch's outputs, on the rows that were interpreted.
    pub fn error_of(&self, outputs: &Arrays) -> f64 {
        select(outputs, self.axis, &self.rows).relative_error(&self.outputs)
    }

    /// The error of our outputs, if it is tolerable.
    pub fn check(&self, outputs: &Arrays) -> Result<f64> {
        within("f64", self.error_of(outputs), self.tolerance)
    }

    /// cuDNN also rounds its state, so it is held only to a bound that shows it was given the same model.
    pub fn check_cudnn(&self, outputs: &Arrays) -> Result<f64> {
        within("f64", self.error_of(outputs), (10.0 * self.tolerance).min(0.5))
    }

    /// The gap between our outputs and cuDNN's on the whole batch, if it is tolerable.
    pub fn check_against_cudnn(&self, ours: &Arrays, theirs: &Arrays) -> Result<f64> {
        // Both sides round, and rows that were not interpreted may amplify that more.
        within("cuDNN", ours.relative_error(theirs), 2.0 * self.tolerance + 3.0 * self.error_of(theirs))
    }
}

pub fn within(standard: &str, error: f64, allowed: f64) -> Result<f64> {
    ensure!(error <= allowed, "the error against {standard} is {error:.2e}, above {allowed:.2e}");
    Ok(error)
}

/// Some positions along one dimension of each array.
pub fn select(arrays: &Arrays, axis: usize, rows: &[usize]) -> Arrays {
    let selected = arrays.iter().map(|(name, array)| {
        let mut shape = array.shape().to_vec();
        let axis = axis.min(shape.len() - 1);
        let extent = std::mem::replace(&mut shape[axis], rows.len());
        let width: usize = shape[axis + 1..].iter().product();
        let element = |index: usize| {
            let (outer, row) = (index / width / rows.len(), rows[index / width % rows.len()]);
            array.data()[(outer * extent + row) * width + index % width]
        };
        (name, Array::from_fn(shape, element))
    });
    selected.collect()
}
