//! The ways in which cuDNN can run a problem.

use std::fmt;

use crate::cuda::Operands;

/// One of cuDNN's implementations of a recurrent network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Separate kernels for each step.
    Standard,
    /// A precompiled persistent kernel.
    Static,
    /// A precompiled persistent kernel for narrow layers.
    SmallH,
    /// A persistent kernel compiled for the problem.
    Dynamic,
}

/// How every tensor is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Data {
    F32,
    F16,
    Bf16,
}

/// cuDNN's math type, which says what it may do to use tensor cores. Sums are always in f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Math {
    /// No tensor cores.
    Fma,
    /// Operands of f32 may be rounded to TF32.
    Default,
    /// Tensor cores, on the data as it is.
    TensorOp,
    /// Operands of f32 may be converted to f16, which has as many significant bits as TF32.
    Conversion,
}

/// All that is chosen before cuDNN is called.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Method {
    pub algorithm: Algorithm,
    pub data: Data,
    pub math: Math,
}

/// How a call is queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    /// By calling cuDNN each time.
    Eager,
    /// By replaying a CUDA graph of one call.
    Graph,
}

/// From the least precise to the most. The first of each precision is the one that frameworks choose.
const SETTINGS: [(Operands, Data, Math); 7] = [
    (Operands::Bf16, Data::Bf16, Math::TensorOp),
    (Operands::Bf16, Data::Bf16, Math::Default),
    (Operands::F16, Data::F16, Math::TensorOp),
    (Operands::F16, Data::F16, Math::Default),
    (Operands::Tf32, Data::F32, Math::Default),
    (Operands::Tf32, Data::F32, Math::Conversion),
    (Operands::F32, Data::F32, Math::Fma),
];

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 4] = [Self::Standard, Self::Static, Self::SmallH, Self::Dynamic];
}

impl Method {
    /// Every method that is at least this precise, starting with the [`usual`](Self::usual) one.
    /// cuDNN is often faster in a more precise setting, since each has other kernels.
    pub fn all(precision: Operands) -> Vec<Self> {
        let settings = SETTINGS.into_iter().skip_while(|&(own, ..)| own != precision);
        settings
            .flat_map(|(_, data, math)| Algorithm::ALL.map(|algorithm| Self { algorithm, data, math }))
            .collect()
    }

    /// What most frameworks run at a precision.
    pub fn usual(precision: Operands) -> Self {
        Self::all(precision)[0]
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let algorithm = match self.algorithm {
            Algorithm::Standard => "standard",
            Algorithm::Static => "static",
            Algorithm::SmallH => "small_h",
            Algorithm::Dynamic => "dynamic",
        };
        let data = match self.data {
            Data::F32 => "f32",
            Data::F16 => "f16",
            Data::Bf16 => "bf16",
        };
        let math = match self.math {
            Math::Fma => "fma",
            Math::Default => "default",
            Math::TensorOp => "tensor_op",
            Math::Conversion => "conversion",
        };
        write!(f, "{algorithm} {data} {math}")
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::Graph => "graph",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_precision_faces_every_more_precise_method_and_no_less_precise_one() {
        let [f32, tf32, f16, bf16] =
            [Operands::F32, Operands::Tf32, Operands::F16, Operands::Bf16].map(Method::all);
        assert!(f32.len() == 4 && f32.iter().all(|it| (it.data, it.math) == (Data::F32, Math::Fma)));
        assert!(tf32.ends_with(&f32) && f16.ends_with(&tf32) && bf16.ends_with(&f16));
        assert!(tf32.iter().all(|it| it.data == Data::F32) && f16.iter().all(|it| it.data != Data::Bf16));
        assert!(f16.contains(&Method { algorithm: Algorithm::SmallH, data: Data::F16, math: Math::Default }));
        assert_eq!(Method::usual(Operands::F16).to_string(), "standard f16 tensor_op");
    }
}
