//! Tensors on their way in and out.

use std::ffi::{CString, c_char, c_void};

use wavefold::internal::{array_from_bytes, bad_argument, write_numbers};
use wavefold::{Array, Arrays, DType, Result};

use crate::pointers::{destroy, reference, slice, store, text};
use crate::status::{Status, c_string, guarded};

/// The kind of a tensor's numbers. A boolean is one byte.
#[repr(C)]
#[derive(Clone, Copy, Debug, strum::VariantArray)]
#[allow(missing_docs)]
pub enum Dtype {
    F32 = 0,
    F64 = 1,
    F16 = 2,
    Bf16 = 3,
    Bool = 4,
    I8 = 5,
    I16 = 6,
    I32 = 7,
    I64 = 8,
    U8 = 9,
    U16 = 10,
    U32 = 11,
    U64 = 12,
}

impl Dtype {
    /// C may pass any number for an enumeration, so functions take the number.
    pub(crate) fn of_code(code: u32) -> Result<DType> {
        let found = <Self as strum::VariantArray>::VARIANTS.iter().find(|&&it| it as u32 == code);
        Ok(found.ok_or_else(|| bad_argument(format!("{code} is no WavefoldDtype")))?.own())
    }

    pub(crate) fn code_of(dtype: DType) -> u32 {
        let found = <Self as strum::VariantArray>::VARIANTS.iter().find(|it| it.own() == dtype);
        *found.expect("C has every dtype") as u32
    }

    fn own(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::Bf16,
            Self::Bool => DType::Bool,
            Self::I8 => DType::I8,
            Self::I16 => DType::I16,
            Self::I32 => DType::I32,
            Self::I64 => DType::I64,
            Self::U8 => DType::U8,
            Self::U16 => DType::U16,
            Self::U32 => DType::U32,
            Self::U64 => DType::U64,
        }
    }
}

/// A named array in main memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// That of the model's input or output.
    pub name: *const c_char,
    /// A `WavefoldDtype`. An input is converted to the one that the model takes.
    pub dtype: u32,
    /// The number of dimensions.
    pub rank: usize,
    /// Their lengths, outermost first.
    pub shape: *const usize,
    /// The numbers, dense and in row-major order.
    pub data: *const c_void,
}

/// Copies tensors, whose pointers must all be NULL or valid.
pub(crate) unsafe fn arrays(tensors: *const Tensor, count: usize, what: &str) -> Result<Arrays> {
    let mut arrays = Arrays::new();
    // SAFETY: the caller's promise.
    for tensor in unsafe { slice(tensors, count, what) }? {
        // SAFETY: the caller's promise.
        let (name, shape) =
            unsafe { (text(tensor.name, "name")?, slice(tensor.shape, tensor.rank, "shape")?) };
        let dtype = Dtype::of_code(tensor.dtype)?;
        let size = shape.iter().fold(dtype.bytes(), |size, &length| size.saturating_mul(length));
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice(tensor.data.cast::<u8>(), size, &format!("{name}.data")) }?;
        if arrays.insert(name, array_from_bytes(shape.into(), dtype, bytes)?).is_some() {
            return Err(bad_argument(format!("`{name}` is given twice")));
        }
    }
    Ok(arrays)
}

/// The results of one call, which own their memory.
pub struct Outputs(Vec<Output>);

struct Output {
    name: CString,
    dtype: DType,
    shape: Vec<usize>,
    /// In words, so that every dtype is aligned.
    data: Vec<u64>,
}

impl Outputs {
    pub(crate) fn new(arrays: &Arrays) -> Self {
        let output = |(name, array): (&str, &Array)| {
            let size = array.shape().iter().product::<usize>() * array.dtype().bytes();
            let mut data = vec![0_u64; size.div_ceil(size_of::<u64>())];
            let mut bytes = bytemuck::cast_slice_mut::<_, u8>(&mut data);
            write_numbers(array, &mut bytes).expect("there is room for them");
            Output { name: c_string(name), dtype: array.dtype(), shape: array.shape().into(), data }
        };
        Self(arrays.iter().map(output).collect())
    }
}

/// Describes the output of this name in `tensor`, whose pointers last until `outputs` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_outputs_get(
    outputs: *const Outputs,
    name: *const c_char,
    tensor: *mut Tensor,
) -> Status {
    guarded(|| {
        // SAFETY: the header's rule for pointers.
        let (outputs, name) = unsafe { (reference(outputs, "outputs")?, text(name, "name")?) };
        let found = outputs.0.iter().find(|output| output.name.as_bytes() == name.as_bytes());
        let found = found.ok_or_else(|| {
            let names = Vec::from_iter(outputs.0.iter().map(|it| format!("`{}`", it.name.to_string_lossy())));
            bad_argument(format!("there is no output `{name}` among [{}]", names.join(", ")))
        })?;
        let described = Tensor {
            name: found.name.as_ptr(),
            dtype: Dtype::code_of(found.dtype),
            rank: found.shape.len(),
            shape: found.shape.as_ptr(),
            data: found.data.as_ptr().cast(),
        };
        // SAFETY: the same.
        unsafe { store(tensor, "tensor", described) }
    })
}

/// Frees the results of a call. They may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_outputs_free(outputs: *mut Outputs) {
    // SAFETY: the header's rule for pointers.
    unsafe { destroy(outputs) }
}
