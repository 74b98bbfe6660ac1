//! cuDNN's LSTM and GRU, set up to run at their best: the peer that benchmarks compare with.

mod api;
mod backward;
mod buffers;
mod descriptors;
mod packing;
mod problem;
mod rnn;
mod weights;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use api::Handle;
use descriptors::Network;
pub use problem::{Algorithm, Cell, Cotangents, Gradients, LayerWeights, Mode, Outputs, Problem};
pub use rnn::Rnn;

use crate::Result;
use crate::cuda::{Gpu, Operands};

/// cuDNN on one stream.
pub struct Cudnn {
    handle: Rc<Handle>,
    /// The dynamic algorithm's compiled networks; `None` where cuDNN refused to compile one.
    compiled: RefCell<HashMap<KernelShape, Option<Rc<Network>>>>,
}

/// What the dynamic algorithm's kernel depends on. It runs one layer, for any number of steps.
#[derive(PartialEq, Eq, Hash)]
struct KernelShape {
    cell: Cell,
    is_bidirectional: bool,
    batch: usize,
    hidden: usize,
    input_width: usize,
    precision: Operands,
}

impl Cudnn {
    /// Loads cuDNN if need be, and ties it to `gpu`'s stream.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { handle: Rc::new(Handle::new(gpu)?), compiled: RefCell::default() })
    }

    /// cuDNN's version, as 10000 * major + 100 * minor + patch.
    pub fn version(&self) -> usize {
        self.handle.version
    }

    /// Puts `problem` on the GPU and runs it once, or gives `None` if cuDNN refuses it with this algorithm.
    ///
    /// The dynamic algorithm compiles a kernel, which is slow. Drop one such `Rnn` before asking for the
    /// next, and problems that differ only in length or depth share the kernel.
    pub fn rnn(&self, problem: &Problem, algorithm: Algorithm) -> Result<Option<Rnn>> {
        problem.validate()?;
        let _bound = self.handle.gpu.context().bind()?;
        if algorithm == Algorithm::Dynamic {
            return self.dynamic_rnn(problem);
        }
        let network = Network::new(self.handle.api, problem, algorithm);
        self.handle
            .unless_refused(network.and_then(|network| Rnn::new(&self.handle, Rc::new(network), problem)))
    }

    fn dynamic_rnn(&self, problem: &Problem) -> Result<Option<Rnn>> {
        let &Problem { cell, is_bidirectional, batch, hidden, input_width, precision, .. } = problem;
        let shape = KernelShape { cell, is_bidirectional, batch, hidden, input_width, precision };
        let mut compiled = self.compiled.borrow_mut();
        match compiled.get_mut(&shape) {
            Some(None) => return Ok(None),
            Some(Some(network)) if network.depth() == problem.depth => {
                return self.handle.unless_refused(Rnn::new(&self.handle, network.clone(), problem));
            }
            Some(Some(network)) => {
                // cuDNN does not promise that a kernel survives a change of depth, so a refusal is not final.
                if let Some(rnn) = self.handle.unless_refused(self.reuse(network, problem))?.flatten() {
                    return Ok(Some(rnn));
                }
            }
            None => {}
        }
        let network = self.handle.unless_refused(Network::compiled(&self.handle, problem))?.map(Rc::new);
        compiled.insert(shape, network.clone());
        let Some(network) = network else { return Ok(None) };
        self.handle.unless_refused(Rnn::new(&self.handle, network, problem))
    }

    /// Changes the network's depth, or gives `None` if an `Rnn` still depends on the old one.
    fn reuse(&self, network: &mut Rc<Network>, problem: &Problem) -> Result<Option<Rnn>> {
        let Some(unshared) = Rc::get_mut(network) else { return Ok(None) };
        unshared.describe(problem, Algorithm::Dynamic)?;
        Rnn::new(&self.handle, network.clone(), problem).map(Some)
    }
}
