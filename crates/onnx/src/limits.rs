//! What a graph may ask for. `docs/onnx.md` states the same figures.

/// Protobuf's own limit.
pub(crate) const MOST_FILE_BYTES: usize = 1 << 31;
/// Fields of the file's structure, each of which takes more room decoded than it does on disk.
pub(crate) const MOST_FIELDS: usize = 1 << 21;
/// A function's nodes count once for each call.
pub(crate) const MOST_NODES: usize = 10_000;
/// The inputs of a graph or node, and likewise its outputs.
pub(crate) const MOST_OPERANDS: usize = 1024;
/// Subgraphs and functions inside each other.
pub(crate) const MOST_NESTING: usize = 8;
pub(crate) const MOST_RANK: usize = 16;
/// The product of a tensor's fixed dimensions.
pub(crate) const MOST_ELEMENTS: usize = 1 << 32;
/// The numbers in all the constants of a file, with its external data.
pub(crate) const MOST_STORED: usize = 1 << 30;
/// A function of the run-time sizes takes the room of this many floats.
pub(crate) const SIZE_COST: usize = 8;
/// Folding may make this many numbers, and [`FOLDED_PER_STORED`] more for each that the file stores.
pub(crate) const FOLDED_FREELY: usize = 1 << 24;
pub(crate) const FOLDED_PER_STORED: usize = 16;
/// A kernel's size, a stride, a dilation or a pad.
pub(crate) const LARGEST_STEP: i64 = 1 << 24;
/// The bound of a loop that may end early, since it takes the time of all its iterations.
pub(crate) const MOST_GUARDED_TRIPS: i64 = 1 << 20;
/// Each size that depends on data repeats the work before it.
pub(crate) const MOST_MEASURES: usize = 8;
