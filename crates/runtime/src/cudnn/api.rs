//! cuDNN's functions, its handle, and the meaning of its failures.

use std::ffi::{c_int, c_void};

use cudarc::cudnn::sys::{
    self, cudnnDataType_t as DataType, cudnnHandle_t, cudnnRNNDataDescriptor_t as Sequence,
    cudnnRNNDescriptor_t as Rnn, cudnnStatus_t as Status, cudnnTensorDescriptor_t as Tensor,
};

use crate::cuda::libraries::{CUBLAS, CUDNN, NVRTC, function_table};
use crate::cuda::{Gpu, Raw};
use crate::{Error, Result};

function_table! {
    Api from CUDNN;
    fn cudnnCreate(handle: *mut cudnnHandle_t);
    fn cudnnDestroy(handle: cudnnHandle_t);
    fn cudnnSetStream(handle: cudnnHandle_t, stream: sys::cudaStream_t);
    fn cudnnCreateTensorDescriptor(tensor: *mut Tensor);
    fn cudnnDestroyTensorDescriptor(tensor: Tensor);
    fn cudnnSetTensorNdDescriptor(
        tensor: Tensor, data: DataType, rank: c_int, sizes: *const c_int, strides: *const c_int,
    );
    fn cudnnCreateRNNDataDescriptor(sequence: *mut Sequence);
    fn cudnnDestroyRNNDataDescriptor(sequence: Sequence);
    fn cudnnSetRNNDataDescriptor(
        sequence: Sequence, data: DataType, layout: sys::cudnnRNNDataLayout_t,
        length: c_int, batch: c_int, width: c_int, lengths: *const c_int, padding: *mut c_void,
    );
    fn cudnnCreateRNNDescriptor(rnn: *mut Rnn);
    fn cudnnDestroyRNNDescriptor(rnn: Rnn);
    fn cudnnSetRNNDescriptor_v8(
        rnn: Rnn, algorithm: sys::cudnnRNNAlgo_t, cell: sys::cudnnRNNMode_t, bias: sys::cudnnRNNBiasMode_t,
        direction: sys::cudnnDirectionMode_t, input: sys::cudnnRNNInputMode_t,
        data: DataType, accumulator: DataType, math: sys::cudnnMathType_t,
        input_width: i32, hidden: i32, projection: i32, depth: i32,
        dropout: sys::cudnnDropoutDescriptor_t, flags: u32,
    );
    fn cudnnBuildRNNDynamic(handle: cudnnHandle_t, rnn: Rnn, batch: c_int);
    fn cudnnGetRNNWeightSpaceSize(handle: cudnnHandle_t, rnn: Rnn, bytes: *mut usize);
    fn cudnnGetRNNTempSpaceSizes(
        handle: cudnnHandle_t, rnn: Rnn, mode: sys::cudnnForwardMode_t, input: Sequence,
        work_bytes: *mut usize, reserve_bytes: *mut usize,
    );
    fn cudnnGetRNNWeightParams(
        handle: cudnnHandle_t, rnn: Rnn, layer: i32, weight_bytes: usize, weights: *const c_void, part: i32,
        matrix: Tensor, matrix_address: *mut *mut c_void, bias: Tensor, bias_address: *mut *mut c_void,
    );
    fn cudnnRNNForward(
        handle: cudnnHandle_t, rnn: Rnn, mode: sys::cudnnForwardMode_t, lengths: *const i32,
        x_shape: Sequence, x: *const c_void, y_shape: Sequence, y: *mut c_void,
        h_shape: Tensor, h_0: *const c_void, h_n: *mut c_void,
        c_shape: Tensor, c_0: *const c_void, c_n: *mut c_void,
        weight_bytes: usize, weights: *const c_void, work_bytes: usize, work: *mut c_void,
        reserve_bytes: usize, reserve: *mut c_void,
    );
    fn cudnnRNNBackwardData_v8(
        handle: cudnnHandle_t, rnn: Rnn, lengths: *const i32,
        y_shape: Sequence, y: *const c_void, dy: *const c_void, x_shape: Sequence, dx: *mut c_void,
        h_shape: Tensor, h_0: *const c_void, dh_n: *const c_void, dh_0: *mut c_void,
        c_shape: Tensor, c_0: *const c_void, dc_n: *const c_void, dc_0: *mut c_void,
        weight_bytes: usize, weights: *const c_void, work_bytes: usize, work: *mut c_void,
        reserve_bytes: usize, reserve: *mut c_void,
    );
    fn cudnnRNNBackwardWeights_v8(
        handle: cudnnHandle_t, rnn: Rnn, mode: sys::cudnnWgradMode_t, lengths: *const i32,
        x_shape: Sequence, x: *const c_void, h_shape: Tensor, h_0: *const c_void,
        y_shape: Sequence, y: *const c_void,
        weight_bytes: usize, dweights: *mut c_void, work_bytes: usize, work: *mut c_void,
        reserve_bytes: usize, reserve: *mut c_void,
    );
}

/// Statuses that blame the installation. Taken for refusals, they would quietly weaken the peer.
const BROKEN_INSTALLATION: [Status; 3] = [
    Status::CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH,
    Status::CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED,
    Status::CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING,
];

/// cuDNN's state for one stream.
pub(super) struct Handle {
    pub(super) api: &'static Api,
    pub(super) gpu: Gpu,
    pub(super) raw: Raw<sys::cudnnContext>,
    pub(super) version: usize,
}

impl Handle {
    pub(super) fn new(gpu: &Gpu) -> Result<Self> {
        // cuDNN opens these two by bare name, which finds them in any folder once they are loaded.
        let dependencies = CUBLAS.load().and(NVRTC.load());
        let api = Api::get()?;
        dependencies?;
        // SAFETY: this is the function's signature, and it needs no handle.
        let version = unsafe { CUDNN.function::<unsafe extern "C" fn() -> usize>("cudnnGetVersion")?() };
        // SAFETY: the context is bound.
        let raw = gpu.on_stream(|_| Raw::create(|out| unsafe { api.cudnnCreate(out) }))?;
        let handle = Self { api, gpu: gpu.clone(), raw, version };
        // SAFETY: the handle keeps the stream alive.
        gpu.on_stream(|stream| unsafe { api.cudnnSetStream(raw.get(), stream.cast()) })?;
        Ok(handle)
    }

    /// Turns cuDNN's refusal of a configuration into `None`.
    ///
    /// Refusals come as almost any status, a failed launch included, so a failure counts as one whenever the
    /// installation is whole and the stream still works.
    pub(super) fn unless_refused<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(Error::Library { call, status })
                if BROKEN_INSTALLATION.iter().any(|&s| s as u32 == status) =>
            {
                Err(CUDNN.missing(&format!("{call} could not load a library that it needs: status {status}")))
            }
            Err(Error::Library { .. }) => self.gpu.synchronize().map(|()| None),
            other => other.map(Some),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (api, raw) = (self.api, self.raw);
        // SAFETY: this was the handle's only owner.
        self.gpu.context().release(move || _ = unsafe { api.cudnnDestroy(raw.get()) });
    }
}
