//! What a model takes and returns, laid out for C.

use std::ffi::{CString, c_char};

use wavefold::Dim;

use crate::status::c_string;
use crate::tensors::Dtype;

/// An input or an output of a model.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// What a tensor for it is called.
    pub name: *const c_char,
    /// A `WavefoldDtype`.
    pub dtype: u32,
    /// The number of dimensions.
    pub rank: usize,
    /// Those, outermost first.
    pub dimensions: *const Dimension,
    /// Whether it is an input that is zeros when a call leaves it out.
    pub is_optional: bool,
}

/// One dimension of an input or an output.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Dimension {
    /// NULL if its length is fixed. Otherwise each call chooses it, the same for all dimensions of this name.
    pub name: *const c_char,
    /// The fixed length, or else 0.
    pub length: usize,
}

/// Ports, with the memory that they point to.
#[derive(Default)]
pub(crate) struct Ports {
    pub ports: Vec<Port>,
    names: Vec<CString>,
    dimensions: Vec<Vec<Dimension>>,
}

impl Ports {
    pub fn new(ports: Vec<wavefold::Port>) -> Self {
        let mut all = Self::default();
        for port in ports {
            let dimensions = Vec::from_iter(port.dims.iter().map(|dim| match dim {
                &Dim::Fixed(length) => Dimension { name: std::ptr::null(), length },
                named => Dimension { name: all.keep(&named.to_string()), length: 0 },
            }));
            let name = all.keep(&port.name);
            all.ports.push(Port {
                name,
                dtype: Dtype::code_of(port.dtype),
                rank: dimensions.len(),
                dimensions: all.dimensions.push_mut(dimensions).as_ptr(),
                is_optional: port.is_optional,
            });
        }
        all
    }

    fn keep(&mut self, name: &str) -> *const c_char {
        self.names.push_mut(c_string(name)).as_ptr()
    }
}
