//! Arrays to and from the containers and number types that callers already have.

use crate::array::{from_f64, from_integer, reserve};
use crate::{Array, Error, Result};

/// A number that an [`Array`] can be made of: a float, an integer or a `bool`.
pub trait Element: Copy + sealed::Convert {}

mod sealed {
    pub trait Convert {
        fn to_f32(self) -> Result<f32, String>;
    }
}

macro_rules! elements {
    ($($($ty:ty),+ => $convert:expr;)+) => {$($(
        impl Element for $ty {}

        impl sealed::Convert for $ty {
            fn to_f32(self) -> Result<f32, String> {
                $convert(self)
            }
        }
    )+)+};
}

elements! {
    f32 => Ok;
    bool, i8, u8, i16, u16 => |number| Ok(f32::from(number));
    f64 => from_f64;
    i32, u32, i64, u64 => |number| from_integer(i128::from(number));
    isize, usize => |number| from_integer(number as i128);
}

impl Array {
    /// An array of these numbers, in row-major order. An `f64` is rounded, unless it is too large for `f32`. An
    /// integer must be within ±2^24, where it stays exact.
    ///
    /// ```
    /// use wavefold::Array;
    ///
    /// assert_eq!(Array::from_slice([3], &[5_i64, 0, 2])?.data(), [5.0, 0.0, 2.0]);
    /// assert!(Array::from_slice([1], &[16_777_217]).is_err());
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn from_slice<T: Element>(shape: impl Into<Vec<usize>>, numbers: &[T]) -> Result<Self> {
        Self::convert(shape.into(), numbers.iter())
    }

    fn convert<'a, T: Element + 'a>(
        shape: Vec<usize>,
        numbers: impl ExactSizeIterator<Item = &'a T>,
    ) -> Result<Self> {
        let mut data = reserve(numbers.len())?;
        for number in numbers {
            data.push(number.to_f32().map_err(Error::argument)?);
        }
        Self::new(shape, data)
    }
}

#[cfg(feature = "ndarray")]
mod with_ndarray {
    use ndarray::{ArrayBase, ArrayView, Data, Dimension};

    use super::{Array, Element, Error, Result};

    /// Copies an array or a view in any memory order, converting as [`Array::from_slice`] does.
    ///
    /// ```
    /// use ndarray::{Array2, ArrayView2, array};
    /// use wavefold::Array;
    ///
    /// let array = Array::try_from(&array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]].t())?;
    /// assert_eq!(array.data(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    /// assert_eq!(ArrayView2::try_from(&array)?[[2, 0]], 3.0);
    /// assert_eq!(Array2::try_from(array)?.dim(), (3, 2));
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    impl<S: Data<Elem: Element>, D: Dimension> TryFrom<&ArrayBase<S, D>> for Array {
        type Error = Error;

        fn try_from(array: &ArrayBase<S, D>) -> Result<Self> {
            Self::convert(array.shape().into(), array.iter())
        }
    }

    /// Borrows the numbers. It is an error if the ranks differ.
    impl<'a, D: Dimension> TryFrom<&'a Array> for ArrayView<'a, f32, D> {
        type Error = Error;

        fn try_from(array: &'a Array) -> Result<Self> {
            let view =
                ArrayView::from_shape(array.shape(), array.data()).and_then(ArrayView::into_dimensionality);
            view.map_err(|_| mismatch::<D>(array.shape()))
        }
    }

    /// Takes the numbers, without a copy unless a clone shares them. It is an error if the ranks differ.
    impl<D: Dimension> TryFrom<Array> for ndarray::Array<f32, D> {
        type Error = Error;

        fn try_from(array: Array) -> Result<Self> {
            let shape = array.shape().to_vec();
            let owned = ndarray::Array::from_shape_vec(&shape[..], array.into_data());
            owned.and_then(ndarray::Array::into_dimensionality).map_err(|_| mismatch::<D>(&shape))
        }
    }

    fn mismatch<D: Dimension>(shape: &[usize]) -> Error {
        let rank = D::NDIM.unwrap_or(shape.len());
        Error::argument(format!("shape {shape:?} does not fit an ndarray of {rank} dimensions"))
    }
}
