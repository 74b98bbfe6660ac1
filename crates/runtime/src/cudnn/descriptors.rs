//! A problem's shapes in cuDNN's terms. Sizes are cast to `int` freely, since the problem has been validated.

use std::ptr;

use cudarc::cudnn::sys::{
    self, cudnnDataType_t as DataType, cudnnMathType_t as MathType, cudnnRNNAlgo_t as Algo,
};

use super::api::{Api, Handle};
use super::{Algorithm, Cell, Data, Math, Method, Problem};
use crate::Result;
use crate::cuda::{Gpu, Raw};

/// Padded input and output would rule out the persistent algorithms.
const PADDED_IO_DISABLED: u32 = 0;

/// Owns one of cuDNN's descriptors.
pub(super) struct Descriptor<T> {
    api: &'static Api,
    raw: Raw<T>,
    destroy: unsafe fn(&Api, *mut T) -> Result<()>,
    /// Where its kernel is loaded, if it has one.
    gpu: Option<Gpu>,
}

pub(super) type Tensor = Descriptor<sys::cudnnTensorStruct>;
pub(super) type Sequence = Descriptor<sys::cudnnRNNDataStruct>;

impl<T> Descriptor<T> {
    fn new(
        api: &'static Api,
        create: unsafe fn(&Api, *mut *mut T) -> Result<()>,
        destroy: unsafe fn(&Api, *mut T) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: cuDNN's constructors only write the pointer that they are given.
        Ok(Self { api, raw: Raw::create(|out| unsafe { create(api, out) })?, destroy, gpu: None })
    }

    pub(super) fn get(&self) -> *mut T {
        self.raw.get()
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        let _bound = self.gpu.as_ref().map(|gpu| gpu.context().bind());
        // SAFETY: this was the descriptor's only owner, and `destroy` matches its constructor.
        _ = unsafe { (self.destroy)(self.api, self.get()) };
    }
}

impl Tensor {
    pub(super) fn blank(api: &'static Api) -> Result<Self> {
        Self::new(api, Api::cudnnCreateTensorDescriptor, Api::cudnnDestroyTensorDescriptor)
    }

    /// `[depth * directions, batch, hidden]`.
    pub(super) fn state(api: &'static Api, problem: &Problem, data: Data) -> Result<Self> {
        let tensor = Self::blank(api)?;
        let sizes = [problem.layers.len(), problem.batch, problem.hidden].map(|size| size as i32);
        let strides = [sizes[1] * sizes[2], sizes[2], 1];
        let data = data_type(data);
        // SAFETY: both arrays have the stated rank.
        unsafe { api.cudnnSetTensorNdDescriptor(tensor.get(), data, 3, sizes.as_ptr(), strides.as_ptr()) }?;
        Ok(tensor)
    }
}

impl Sequence {
    /// `[length, batch, width]`, in the packed layout, which every algorithm accepts. `lengths` must descend.
    pub(super) fn packed(api: &'static Api, data: Data, lengths: &[i32], width: usize) -> Result<Self> {
        let sequence = Self::new(api, Api::cudnnCreateRNNDataDescriptor, Api::cudnnDestroyRNNDataDescriptor)?;
        // SAFETY: there is one length for each sequence, and cuDNN copies them.
        unsafe {
            api.cudnnSetRNNDataDescriptor(
                sequence.get(),
                data_type(data),
                sys::cudnnRNNDataLayout_t::CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED,
                lengths[0],
                lengths.len() as i32,
                width as i32,
                lengths.as_ptr(),
                ptr::null_mut(),
            )
        }?;
        Ok(sequence)
    }
}

/// The layers and the algorithm, with the kernel if the algorithm compiles one.
pub(super) struct Network {
    descriptor: Descriptor<sys::cudnnRNNStruct>,
    /// The depth and the method, or None while the descriptor describes nothing.
    described: Option<(usize, Method)>,
}

impl Network {
    pub(super) fn new(api: &'static Api, problem: &Problem, method: Method) -> Result<Self> {
        let descriptor = Descriptor::new(api, Api::cudnnCreateRNNDescriptor, Api::cudnnDestroyRNNDescriptor)?;
        let mut network = Self { descriptor, described: None };
        network.describe(problem, method)?;
        Ok(network)
    }

    /// A network of the dynamic algorithm.
    pub(super) fn compiled(handle: &Handle, problem: &Problem, method: Method) -> Result<Self> {
        let mut network = Self::new(handle.api, problem, method)?;
        network.descriptor.gpu = Some(handle.gpu.clone());
        // SAFETY: the handle and the descriptor are alive.
        handle.gpu.on_stream(|_| unsafe {
            handle.api.cudnnBuildRNNDynamic(handle.raw.get(), network.get(), problem.batch as i32)
        })?;
        Ok(network)
    }

    pub(super) fn describe(&mut self, problem: &Problem, method: Method) -> Result<()> {
        let algorithm = match method.algorithm {
            Algorithm::Standard => Algo::CUDNN_RNN_ALGO_STANDARD,
            Algorithm::Static => Algo::CUDNN_RNN_ALGO_PERSIST_STATIC,
            Algorithm::SmallH => Algo::CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H,
            Algorithm::Dynamic => Algo::CUDNN_RNN_ALGO_PERSIST_DYNAMIC,
        };
        let math = match method.math {
            Math::Fma => MathType::CUDNN_FMA_MATH,
            Math::Default => MathType::CUDNN_DEFAULT_MATH,
            Math::TensorOp => MathType::CUDNN_TENSOR_OP_MATH,
            Math::Conversion => MathType::CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
        };
        let cell = match problem.cell {
            Cell::Lstm => sys::cudnnRNNMode_t::CUDNN_LSTM,
            Cell::Gru => sys::cudnnRNNMode_t::CUDNN_GRU,
        };
        let direction = if problem.is_bidirectional {
            sys::cudnnDirectionMode_t::CUDNN_BIDIRECTIONAL
        } else {
            sys::cudnnDirectionMode_t::CUDNN_UNIDIRECTIONAL
        };
        self.described = None;
        // SAFETY: the descriptor is alive, and null means no dropout.
        unsafe {
            self.descriptor.api.cudnnSetRNNDescriptor_v8(
                self.get(),
                algorithm,
                cell,
                sys::cudnnRNNBiasMode_t::CUDNN_RNN_DOUBLE_BIAS,
                direction,
                sys::cudnnRNNInputMode_t::CUDNN_LINEAR_INPUT,
                data_type(method.data),
                DataType::CUDNN_DATA_FLOAT,
                math,
                problem.input_width as i32,
                problem.hidden as i32,
                problem.hidden as i32,
                problem.depth as i32,
                ptr::null_mut(),
                PADDED_IO_DISABLED,
            )
        }?;
        self.described = Some((problem.depth, method));
        Ok(())
    }

    pub(super) fn describes(&self, problem: &Problem, method: Method) -> bool {
        self.described == Some((problem.depth, method))
    }

    pub(super) fn get(&self) -> sys::cudnnRNNDescriptor_t {
        self.descriptor.get()
    }
}

fn data_type(data: Data) -> DataType {
    match data {
        Data::F32 => DataType::CUDNN_DATA_FLOAT,
        Data::F16 => DataType::CUDNN_DATA_HALF,
        Data::Bf16 => DataType::CUDNN_DATA_BFLOAT16,
    }
}
