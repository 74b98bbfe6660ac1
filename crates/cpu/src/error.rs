//! What can go wrong in a call on the CPU.

/// The result of preparing or running a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call could not be prepared or run.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// An allocation did not fit in main memory.
    #[error("main memory has no room for {needed} more bytes")]
    OutOfHostMemory {
        /// The size of the allocation, in bytes.
        needed: usize,
    },
    /// The numbers given to a call were wrong: an index or a length was out of range.
    #[error("{0}")]
    InvalidInput(String),
    /// An argument was out of range or disagreed with another.
    #[error("{0}")]
    InvalidArgument(String),
}
