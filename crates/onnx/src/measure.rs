//! Sizes that only the data knows, such as how many steps a decoder takes.
//!
//! A program's sizes are known before it runs. So such a size becomes the length of a hidden input, and a smaller
//! program, its *probe*, computes it first. A probe is the graph up to that point, with the size as its only output.

use std::cell::Cell;

use wavefold_dsl::raw::{self, Outcome};
use wavefold_dsl::{Dim, Tensor, Trace};
use wavefold_ir::DType;

use crate::limits::MOST_MEASURES;
use crate::size::Size;

/// What one pass over a graph does with the sizes that it must measure.
pub(crate) struct Measuring<'a> {
    trace: &'a Trace,
    /// The size whose probe this pass makes, if it makes one.
    probed: Option<usize>,
    /// How many it has met.
    count: Cell<usize>,
    /// How many loops are open. A size cannot differ from one iteration to the next.
    pub loops: Cell<usize>,
}

/// That of the hidden input, of its size, and of the probe's output.
pub(crate) fn name(measure: usize) -> String {
    format!("computed size {}", measure + 1)
}

impl<'a> Measuring<'a> {
    pub fn new(trace: &'a Trace, probed: Option<usize>) -> Self {
        Self { trace, probed, count: Cell::new(0), loops: Cell::new(0) }
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    /// The run-time size that an integer scalar gives, or 0 if that is negative.
    pub fn measure(&self, scalar: Tensor) -> Outcome<Size> {
        let measure = self.count.replace(self.count() + 1);
        if measure == MOST_MEASURES {
            return Err(format!(
                "the graph is beyond the limit of {MOST_MEASURES} sizes that depend on data"
            ));
        }
        let name = name(measure);
        if self.probed == Some(measure) {
            self.trace.output(&name, scalar);
            return Err("the probe ends here".into());
        }
        let input = raw::input(self.trace, &name, &[Dim::Named(name.clone())], 1, DType::Bool)?;
        Ok(raw::ty(input)?.lists[0].into())
    }

    pub fn is_possible(&self) -> bool {
        self.loops.get() == 0
    }

    /// Whether the pass has made its probe, so that the error with which it ended means nothing.
    pub fn has_probed(&self) -> bool {
        self.probed.is_some_and(|probed| probed < self.count())
    }
}
