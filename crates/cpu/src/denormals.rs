//! Flushes operands and results below 2^-126 to zero. Many processors take a hundred times as long over them. A state
//! that decays in silence would stay there, and weight decay leaves weights there.

/// Flushes on this thread until it is dropped.
pub(crate) struct Flush(u64);

impl Flush {
    pub fn begin() -> Self {
        let before = control::get();
        control::set(before | control::FLUSH);
        Self(before)
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        control::set(self.0);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    /// One bit for results and one for operands.
    pub const FLUSH: u64 = 1 << 15 | 1 << 6;

    pub fn get() -> u64 {
        let mut bits = 0_u32;
        // SAFETY: it writes four bytes to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits.into()
    }

    pub fn set(bits: u64) {
        let bits = bits as u32;
        // SAFETY: only the flush bits change, and only the kernels compute while they are set. No address or branch
        // that memory safety rests on depends on a tiny number.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub const FLUSH: u64 = 1 << 24;

    pub fn get() -> u64 {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        bits
    }

    pub fn set(bits: u64) {
        // SAFETY: only the flush bit changes, and only the kernels compute while it is set. No address or branch
        // that memory safety rests on depends on a tiny number.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub const FLUSH: u64 = 0;

    pub fn get() -> u64 {
        0
    }

    pub fn set(_: u64) {}
}
