//! cuDNN's LSTM and GRU, set up to run at their best: the peer that benchmarks compare with.

mod api;
mod backward;
mod buffers;
mod descriptors;
mod method;
mod packing;
mod problem;
mod rnn;
mod uploaded;
mod weights;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use api::Handle;
use descriptors::Network;
pub use method::{Algorithm, Data, Math, Method, Mode};
pub use problem::{Cell, Cotangents, Gradients, LayerWeights, Outputs, Problem};
pub use rnn::Rnn;
pub use uploaded::Uploaded;

use crate::Result;
use crate::cuda::Gpu;

/// cuDNN on one stream.
pub struct Cudnn {
    handle: Rc<Handle>,
    /// The dynamic algorithm's compiled networks.
    compiled: RefCell<HashMap<KernelShape, Rc<Network>>>,
    /// What it would not compile.
    refused: RefCell<HashSet<(KernelShape, Math)>>,
}

/// What the dynamic algorithm's kernel depends on. It runs one layer, for any number of steps.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct KernelShape {
    cell: Cell,
    is_bidirectional: bool,
    batch: usize,
    hidden: usize,
    input_width: usize,
    data: Data,
    /// Whether the data is converted before the kernel sees it.
    is_converted: bool,
}

impl Cudnn {
    /// Loads cuDNN if need be, and ties it to `gpu`'s stream.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            handle: Rc::new(Handle::new(gpu)?),
            compiled: RefCell::default(),
            refused: RefCell::default(),
        })
    }

    /// cuDNN's version, as 10000 * major + 100 * minor + patch.
    pub fn version(&self) -> usize {
        self.handle.version
    }

    /// Puts `problem` on the GPU and runs it once, or gives `None` if cuDNN refuses it with this method.
    ///
    /// `uploaded` must be new, or have served only this problem. All that get it write their results to the same memory.
    ///
    /// The dynamic algorithm compiles a kernel, which is slow. Drop one such `Rnn` before asking for the
    /// next, and problems that differ only in length or depth share the kernel.
    pub fn rnn(&self, problem: &Problem, method: Method, uploaded: &mut Uploaded) -> Result<Option<Rnn>> {
        problem.validate()?;
        let _bound = self.handle.gpu.context().bind()?;
        if method.algorithm == Algorithm::Dynamic {
            return self.dynamic_rnn(problem, method, uploaded);
        }
        let network = Network::new(self.handle.api, problem, method);
        let rnn = network
            .and_then(|network| Rnn::new(&self.handle, Rc::new(network), problem, method.data, uploaded));
        self.handle.unless_refused(rnn)
    }

    fn dynamic_rnn(&self, problem: &Problem, method: Method, uploaded: &mut Uploaded) -> Result<Option<Rnn>> {
        let &Problem { cell, is_bidirectional, batch, hidden, input_width, .. } = problem;
        let is_converted = method.math == Math::Conversion;
        let shape = KernelShape {
            cell,
            is_bidirectional,
            batch,
            hidden,
            input_width,
            data: method.data,
            is_converted,
        };
        let mut set_up = |network| {
            self.handle.unless_refused(Rnn::new(&self.handle, network, problem, method.data, uploaded))
        };
        let mut compiled = self.compiled.borrow_mut();
        match compiled.get_mut(&shape) {
            _ if self.refused.borrow().contains(&(shape, method.math)) => return Ok(None),
            Some(network) if network.describes(problem, method) => return set_up(network.clone()),
            Some(network) => {
                // An `Rnn` that still runs the network depends on its old description.
                let describe =
                    |unshared: &mut Network| self.handle.unless_refused(unshared.describe(problem, method));
                // cuDNN does not promise that a kernel survives a new description, so a refusal is not final.
                if let Some(Some(())) = Rc::get_mut(network).map(describe).transpose()?
                    && let Some(rnn) = set_up(network.clone())?
                {
                    return Ok(Some(rnn));
                }
            }
            None => {}
        }
        let Some(network) = self.handle.unless_refused(Network::compiled(&self.handle, problem, method))?
        else {
            self.refused.borrow_mut().insert((shape, method.math));
            return Ok(None);
        };
        set_up(compiled.entry(shape).insert_entry(Rc::new(network)).get().clone())
    }
}
