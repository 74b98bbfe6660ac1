//! The processor's treatment of numbers below 2^-126. Whatever the caller has set, operands are always honoured.

/// What becomes of a subnormal result.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Underflow {
    #[default]
    Gradual,
    /// It is 0, where [`CAN_FLUSH`] holds.
    Flush,
}

/// Whether the processor can flush results and still honour operands.
pub(crate) const CAN_FLUSH: bool = control::FLUSH_RESULTS != 0;

/// Holds a mode on this thread until it is dropped. It has the settings to restore, if they differ.
pub(crate) struct ModeGuard(Option<u64>);

impl Underflow {
    #[inline]
    pub fn current() -> Self {
        if control::get() & control::FLUSH_RESULTS == 0 { Self::Gradual } else { Self::Flush }
    }

    #[inline]
    pub fn set(self) -> ModeGuard {
        let before = control::get();
        let wanted =
            before & !control::FLUSH_ANY | if self == Self::Flush { control::FLUSH_RESULTS } else { 0 };
        if wanted == before {
            return ModeGuard(None);
        }
        control::set(wanted);
        ModeGuard(Some(before))
    }
}

impl Drop for ModeGuard {
    #[inline]
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            control::set(before);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub const FLUSH_RESULTS: u64 = 1 << 15;
    /// The other bit flushes operands.
    pub const FLUSH_ANY: u64 = FLUSH_RESULTS | 1 << 6;

    pub fn get() -> u64 {
        let mut bits = 0_u32;
        // SAFETY: it writes four bytes to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits.into()
    }

    pub fn set(bits: u64) {
        let bits = bits as u32;
        // SAFETY: only the flush bits change, and only the kernels compute meanwhile. No address or branch
        // that memory safety rests on depends on a tiny number.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    /// One bit flushes operands and results alike.
    pub const FLUSH_RESULTS: u64 = 0;
    pub const FLUSH_ANY: u64 = 1 << 24;

    pub fn get() -> u64 {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        bits
    }

    pub fn set(bits: u64) {
        // SAFETY: only the flush bit changes, and only the kernels compute meanwhile. No address or branch
        // that memory safety rests on depends on a tiny number.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub const FLUSH_RESULTS: u64 = 0;
    pub const FLUSH_ANY: u64 = 0;

    pub fn get() -> u64 {
        0
    }

    pub fn set(_: u64) {}
}
