//! Arrays to and from the containers and number types that callers already have.

use wavefold_ir::{Number, Scalar};

use crate::array::{number, reserve};
use crate::{Array, DType, Error, Result};

/// A number that an [`Array`] can be made of: a float, an integer or a `bool`.
pub trait Element: Copy + sealed::Convert {}

mod sealed {
    use super::{DType, Number, Scalar};

    pub trait Convert: Sized {
        const DTYPE: DType;

        fn to_scalar(self) -> Scalar;

        fn from_scalar(scalar: Scalar) -> Self;

        fn to_number(self) -> Number {
            Number { scalar: self.to_scalar(), dtype: Self::DTYPE }
        }

        fn from_number(number: Number) -> Result<Self, String> {
            super::number::check(number, Self::DTYPE)?;
            Ok(Self::from_scalar(number.scalar.cast(number.dtype, Self::DTYPE)))
        }
    }
}

/// Each type with its dtype, for types that a `Scalar` holds as `$held` and gives back through `$read`.
macro_rules! elements {
    ($held:ty, $read:ident: $($ty:ty => $dtype:expr),+) => {$(
        impl Element for $ty {}

        impl sealed::Convert for $ty {
            const DTYPE: DType = $dtype;

            fn to_scalar(self) -> Scalar {
                Scalar::from(self as $held)
            }

            fn from_scalar(scalar: Scalar) -> Self {
                scalar.$read() as Self
            }
        }
    )+};
}

elements!(f64, float: f32 => DType::F32, f64 => DType::F64);
elements!(i64, integer: i8 => DType::I8, i16 => DType::I16, i32 => DType::I32, i64 => DType::I64);
elements!(i64, integer: u8 => DType::U8, u16 => DType::U16, u32 => DType::U32, u64 => DType::U64);
elements!(i64, integer: isize => if isize::BITS == 64 { DType::I64 } else { DType::I32 });
elements!(i64, integer: usize => if usize::BITS == 64 { DType::U64 } else { DType::U32 });

impl Element for bool {}

impl sealed::Convert for bool {
    const DTYPE: DType = DType::Bool;

    fn to_scalar(self) -> Scalar {
        self.into()
    }

    fn from_scalar(scalar: Scalar) -> Self {
        scalar.float() != 0.0
    }
}

impl Array {
    /// An array of these numbers, in row-major order and in their own dtype.
    ///
    /// ```
    /// use wavefold::{Array, DType};
    ///
    /// let tokens = Array::from_slice([3], &[5_i64, 0, 1 << 40])?;
    /// assert_eq!(tokens.dtype(), DType::I64);
    /// assert_eq!(tokens.to_vec::<usize>()?, [5, 0, 1 << 40]);
    /// assert!(tokens.to_vec::<i32>().is_err());
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn from_slice<T: Element>(shape: impl Into<Vec<usize>>, numbers: &[T]) -> Result<Self> {
        Self::convert(shape.into(), numbers.iter())
    }

    /// The numbers, in row-major order. They are rounded if `T` is a float. It is an error if one is beyond the range
    /// of `T`, or is no whole number and `T` is an integer.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut elements = reserve(self.numbers().len())?;
        for number in self.numbers() {
            elements.push(T::from_number(number).map_err(Error::argument)?);
        }
        Ok(elements)
    }

    fn convert<'a, T: Element + 'a>(
        shape: Vec<usize>,
        numbers: impl ExactSizeIterator<Item = &'a T>,
    ) -> Result<Self> {
        Self::from_scalars(shape, T::DTYPE, numbers.map(|number| number.to_scalar()))
    }
}

#[cfg(feature = "ndarray")]
mod with_ndarray {
    use ndarray::{ArrayBase, ArrayView, Data, Dimension};

    use super::{Array, Element, Error, Result};

    /// Copies an array or a view in any memory order, in its own dtype.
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

    /// Borrows the numbers, as [`Array::data`] does. It is an error if the ranks differ.
    impl<'a, D: Dimension> TryFrom<&'a Array> for ArrayView<'a, f32, D> {
        type Error = Error;

        fn try_from(array: &'a Array) -> Result<Self> {
            let view =
                ArrayView::from_shape(array.shape(), array.data()).and_then(ArrayView::into_dimensionality);
            view.map_err(|_| mismatch::<D>(array.shape()))
        }
    }

    /// Takes the numbers as `f32`, without a copy unless a clone shares them. It is an error if the ranks differ.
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
