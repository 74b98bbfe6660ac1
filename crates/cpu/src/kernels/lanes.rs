//! What the kernels need of a vector.
//!
//! `fearless_simd` would give the same, but its AVX-512 starts at Ice Lake, and it lacks the scaling instruction.

use super::bytes::ByteKernels;
use crate::memory::LINE;

/// Adding this rounds a small number to an integer, which lands in the low bits of the sum.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// A vector of numbers. Every function must be inlined, or it is compiled without the instructions.
pub(super) trait Lanes: Copy {
    const LEN: usize;

    fn splat(value: f32) -> Self;
    /// # Safety
    /// A whole vector must be readable at `from`.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// A whole vector must be writable at `to`.
    unsafe fn store(self, to: *mut f32);

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once or twice.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// Passes on a NaN in `self`.
    fn at_least(self, limit: Self) -> Self;
    /// Its magnitude with the sign of `other`.
    fn copysign(self, other: Self) -> Self;
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self;
    fn if_equal(self, other: Self, yes: Self, no: Self) -> Self;
    /// Its bits, moved so that the lowest become the exponent.
    fn low_bits_as_exponent(self) -> Self;

    /// `self * 2^power`, for a whole power from -158 to 95.
    #[inline(always)]
    fn scale(self, power: Self) -> Self {
        // Raised by 32, the power of two is a normal number.
        let raised = power.add(Self::splat(ROUNDER + 127.0 + 32.0)).low_bits_as_exponent();
        self.mul(Self::splat(1.0 / (1_u64 << 32) as f32)).mul(raised)
    }
}

/// A vector that fills one register of some processors.
pub(super) trait Level: Lanes {
    const NAME: &str;
    /// The vectors across a panel of a matrix. Six rows of them must fit in registers, with a row of the matrix.
    const PANEL: usize;

    fn is_present() -> bool;

    /// Those for this level's panels, if the processor can multiply bytes.
    fn byte_kernels() -> Option<ByteKernels> {
        None
    }

    /// Runs a kernel that is compiled for these instructions.
    ///
    /// # Safety
    /// The processor must have them, and the kernel's own conditions must hold.
    unsafe fn run<K: Kernel>(work: &K::Work);

    /// The first `count` numbers at `from`, which are fewer than a vector. The other lanes are 0.
    ///
    /// # Safety
    /// So many must be readable.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; LINE];
        // SAFETY: the caller's promise, and no register is longer than a cache line.
        unsafe {
            (0..Self::LEN).filter(|&lane| lane < count).for_each(|lane| lanes[lane] = *from.add(lane));
            Self::load(lanes.as_ptr())
        }
    }

    /// # Safety
    /// The first `count` numbers at `to`, which are fewer than a vector, must be writable.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        let mut lanes = [0.0; LINE];
        // SAFETY: as in `load_first`.
        unsafe {
            self.store(lanes.as_mut_ptr());
            (0..Self::LEN).filter(|&lane| lane < count).for_each(|lane| *to.add(lane) = lanes[lane]);
        }
    }

    /// The lanes of both in turn: first those of their low halves, and then those of their high halves.
    fn interleave(self, other: Self) -> [Self; 2];

    /// Asks for a line that will be read at once. Any address will do.
    #[inline(always)]
    fn fetch_near(_: *const f32) {}

    /// Asks for a line that will be read later, so that it waits in the second cache.
    #[inline(always)]
    fn fetch_far(_: *const f32) {}
}

/// A loop that can be compiled for any level.
pub(super) trait Kernel {
    type Work;

    /// # Safety
    /// The memory that `work` names must be valid, and no other thread may use what is written.
    unsafe fn run<V: Level>(work: &Self::Work);
}

/// Implements operations of [`Lanes`], each by an expression.
macro_rules! operations {
    ($($name:ident($this:ident $(, $arg:ident)*) $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "only some bodies need it")]
        fn $name(self $(, $arg: Self)*) -> Self {
            let ($this, $($arg,)*) = (self.0, $($arg.0,)*);
            // SAFETY: a level's code is reached only through `Vectors`, once the processor is known to have it.
            Self(unsafe { $body })
        }
    )*};
}
pub(super) use operations;

/// Two vectors that take each instruction in turn, so that one's latency hides the other's.
#[derive(Clone, Copy)]
pub(super) struct Pair<V>(pub [V; 2]);

macro_rules! on_both {
    ($($name:ident($($arg:ident),*))*) => {
        operations! { $($name(x $(, $arg)*) [x[0].$name($($arg[0]),*), x[1].$name($($arg[1]),*)];)* }
    };
}

impl<V: Lanes> Lanes for Pair<V> {
    const LEN: usize = 2 * V::LEN;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([V::splat(value); 2])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self([V::load(from), V::load(from.add(V::LEN))]) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            self.0[0].store(to);
            self.0[1].store(to.add(V::LEN));
        }
    }

    on_both! {
        add(y) sub(y) mul(y) div(y) mul_add(y, z) sqrt() floor() at_least(y) copysign(y)
        if_less(y, yes, no) if_equal(y, yes, no) low_bits_as_exponent() scale(y)
    }
}

/// Implements the functions of [`Lanes`] that meet scalars and memory, for a wrapper of a register or an array.
macro_rules! transfers {
    ($lanes:literal) => {
        const LEN: usize = $lanes;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            // SAFETY: the array is a whole vector.
            unsafe { Self::load([value; $lanes].as_ptr()) }
        }

        #[inline(always)]
        unsafe fn load(from: *const f32) -> Self {
            // SAFETY: the caller's promise. Any bits are a vector.
            unsafe { from.cast::<Self>().read_unaligned() }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32) {
            // SAFETY: the caller's promise.
            unsafe { to.cast::<Self>().write_unaligned(self) }
        }
    };
}
pub(super) use transfers;
