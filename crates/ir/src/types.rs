//! Shapes of tensors, extents of lists, and precisions.

use std::fmt;

use crate::{Arena, DType, id, join};

id!(
    /// A list length that is known only at run time, such as the batch size.
    SizeId, "n"
);

/// The value of each run-time size in one call.
pub type Sizes = Arena<SizeId, usize>;

/// The length of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Extent {
    /// Known while tracing.
    Fixed(usize),
    /// Taken from the inputs of each call.
    Named(SizeId),
}

impl Extent {
    /// The length in a call with these sizes.
    pub fn get(self, sizes: &Sizes) -> usize {
        match self {
            Self::Fixed(length) => length,
            Self::Named(size) => sizes[size],
        }
    }

    /// The number, or the size's name.
    pub fn show(self, names: &Arena<SizeId, String>) -> String {
        match self {
            Self::Fixed(length) => length.to_string(),
            Self::Named(size) => names[size].clone(),
        }
    }
}

/// The static shape of a tensor. Operations see it as rows of [`width`](Self::width) numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shape(pub Vec<usize>);

impl Shape {
    /// The last dimension, or 1 for a scalar.
    pub fn width(&self) -> usize {
        self.0.last().copied().unwrap_or(1)
    }

    /// All dimensions but the last.
    pub fn leading(&self) -> &[usize] {
        self.0.split_last().map_or(&[], |(_, leading)| leading)
    }

    /// The product of the leading dimensions.
    pub fn rows(&self) -> usize {
        self.leading().iter().product()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.rows() * self.width()
    }

    /// The same leading dimensions with another last one.
    pub fn with_width(&self, width: usize) -> Self {
        Self([self.leading(), &[width]].concat())
    }

    /// Blocks, rows per block and columns per block, when this is the right side of a product.
    pub fn as_matrix(&self) -> Option<[usize; 3]> {
        match self.0[..] {
            [rows, columns] => Some([1, rows, columns]),
            [blocks, rows, columns] => Some([blocks, rows, columns]),
            _ => None,
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", join(&self.0, ", "))
    }
}

/// Nested lists, outermost first, of tensors. Stored densely in that order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The extent of each list level.
    pub lists: Vec<Extent>,
    /// The shape of the tensors inside.
    pub shape: Shape,
    /// The kind of their numbers.
    pub dtype: DType,
}

impl Type {
    /// A tensor outside any list.
    pub fn tensor(shape: Shape, dtype: DType) -> Self {
        Self { lists: Vec::new(), shape, dtype }
    }

    /// The same tensors in other lists.
    pub fn with_lists(&self, lists: Vec<Extent>) -> Self {
        Self { lists, shape: self.shape.clone(), dtype: self.dtype }
    }

    /// The same with its numbers as they are [computed](DType::computed_as). Values whose types agree in this can stand
    /// in for each other.
    pub fn computed_as(&self) -> Self {
        Self { dtype: self.dtype.computed_as(), ..self.clone() }
    }

    /// A list of `extent` values of this type.
    pub fn list(&self, extent: Extent) -> Self {
        self.with_lists([&[extent], &self.lists[..]].concat())
    }

    /// The extent and element type, if this is a list.
    pub fn element(&self) -> Option<(Extent, Self)> {
        let (&extent, inner) = self.lists.split_first()?;
        Some((extent, self.with_lists(inner.into())))
    }

    /// The dimensions of the dense array that holds a value of this type.
    pub fn dimensions(&self, sizes: &Sizes) -> Vec<usize> {
        self.lists.iter().map(|extent| extent.get(sizes)).chain(self.shape.0.iter().copied()).collect()
    }

    /// The number of elements in that array; saturates instead of overflowing.
    pub fn elements(&self, sizes: &Sizes) -> usize {
        self.dimensions(sizes).into_iter().fold(1, usize::saturating_mul)
    }

    /// The 32-bit words in which a running model holds that array; saturates too.
    pub fn words(&self, sizes: &Sizes) -> usize {
        self.elements(sizes).saturating_mul(self.dtype.words())
    }

    /// The type as `List<time, Tensor[64]>`, or with `Tensor<i64>[64]` for any dtype but f32.
    pub fn show(&self, names: &Arena<SizeId, String>) -> String {
        let tensor = match self.dtype {
            DType::F32 => format!("Tensor{}", self.shape),
            dtype => format!("Tensor<{dtype}>{}", self.shape),
        };
        self.lists.iter().rfold(tensor, |inner, extent| format!("List<{}, {inner}>", extent.show(names)))
    }
}

/// How exactly the operands of products are held. Sums and carried state are f32 in every mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Precision {
    F32,
    Tf32,
    F16,
    Bf16,
}

impl Precision {
    /// The nearest value that an operand of this precision can hold.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => f64::from(value as f32),
            Self::Tf32 if value.is_nan() => value,
            Self::Tf32 => f64::from(f32::from_bits(((value as f32).to_bits() + 0x1000) & !0x1fff)),
            Self::F16 => half::f16::from_f64(value).to_f64(),
            Self::Bf16 => half::bf16::from_f64(value).to_f64(),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
