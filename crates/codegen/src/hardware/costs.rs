//! The fitted constants of the cost models, all from an H100 and an H200. Each name ends in its unit, unless it is
//! a plain factor. Those of resident kernels are in `resident_costs`.

/// The clock that every cost model counts in. Where busy tensor cores slow it, the fitted constants include that.
pub const CLOCKS_PER_US: f64 = 1980.0;

/// One launch after another.
pub const LAUNCH_US: f64 = 2.0;
/// For buffers that one stage writes and a later one reads.
pub const MEMORY_BYTES_PER_US_AND_SM: f64 = 20e3;
/// What a second way for short calls must gain, since it is compiled and holds the weights too.
pub const SECOND_WAY_US: f64 = 2.5;
/// The time that a rewrite must save for each megabyte that it adds to a call. Any price from 0.3 to 0.9 gives the
/// benchmarks the same plans.
pub const MEMORY_PRICE_US_PER_MB: f64 = 0.6;
/// The same for a stage that saves its values for a backward pass, since those limit the batch that can be trained.
/// Its range is 1.9 to 2.6.
pub const SCARCE_MEMORY_PRICE_US_PER_MB: f64 = 2.3;
/// Of single warps, in a format of one part.
pub const MULTIPLY_ADDS_PER_US_AND_SM: f64 = 2.4e6;

/// The clocks for which a warpgroup's instruction occupies the tensor cores, or shared memory if that is longer.
pub fn instruction_clocks(rows: usize, weights_are_held: bool) -> f64 {
    let least = if weights_are_held { 13 } else { 16 + rows / 4 };
    least.max(rows / 2) as f64
}

/// One launch that converts this many numbers into tiles.
pub fn conversion_us(numbers: f64, sm_count: usize) -> f64 {
    const LAUNCH_US: f64 = 2.5;
    const NUMBERS_PER_US_AND_SM: f64 = 3500.0;
    LAUNCH_US + numbers / NUMBERS_PER_US_AND_SM / sm_count as f64
}

/// Stepped matmuls by data, whose threads load both factors of each term. These are bounds, not fits.
pub mod threads {
    /// A sum's terms follow each other, four to a round trip to L2.
    pub const TERM_US: f64 = 0.035;
    /// A multiprocessor loads 32 numbers in a clock.
    pub const MULTIPLY_ADDS_PER_US_AND_SM: f64 = 16.0 * super::CLOCKS_PER_US;
}

/// Stepped kernels whose warps load their own weights.
pub mod warps {
    /// Four steps of a sum.
    pub const SPAN_US: f64 = 0.9;
    pub const L2_BYTES_PER_US_AND_SM: f64 = 60e3;
}

/// Stepped kernels whose warpgroups get both sides by bulk copies.
pub mod warpgroups {
    /// Below this many in a cell, the launches that pre-tile its operands cost more than warpgroups could save.
    pub const FEWEST_WEIGHTS: usize = 1 << 16;
    /// From the start of a block to its first matmul.
    pub const FILL_US: f64 = 1.2;
    /// The weights that stay in L2 from one hyperplane to the next, and the speed of the others.
    pub const L2_BYTES: f64 = 30e6;
    pub const STREAMED_BYTES_PER_US_AND_SM: f64 = 22e3;
    pub const L2_BYTES_PER_CLOCK: f64 = 42.424;
    /// How much longer matmuls take than [`instruction_clocks`](super::instruction_clocks).
    pub const MATMUL_FACTOR: f64 = 1.2672;
    /// A wait, a meeting and the next copies: in a block that has its multiprocessor to itself, and in one of two.
    pub const SPAN_CLOCKS: f64 = 452.57;
    pub const SHARED_SPAN_CLOCKS: f64 = 226.285;
    /// What a lone warpgroup cannot hide of that behind its matmuls.
    pub const EXPOSED_SPAN_CLOCKS: f64 = 248.91;
    /// One operation on one value of each thread: in f32 and tf32, and in the half precisions.
    pub const EXACT_OPERATION_CLOCKS: f64 = 5.6571;
    pub const FAST_OPERATION_CLOCKS: f64 = 2.8286;
    /// The operations that a store counts as.
    pub const OPERATIONS_PER_STORE: usize = 6;
    /// The part of a block's start and gates that the other block on its multiprocessor does not hide.
    pub const EXPOSED_IDLE_PART: f64 = 0.3;
}

/// Kernels that go through index maps.
pub mod mapped {
    /// One launch after another, with the round trip to memory that even the shortest makes.
    pub const LAUNCH_US: f64 = 2.0;
    /// What a launch without matmuls moves, much of it within the L2 cache.
    pub const BYTES_PER_US_AND_SM: f64 = 25e3;
    /// The terms, loads or operations, that a multiprocessor computes.
    pub const TERMS_PER_US_AND_SM: f64 = 70e3;
    /// One turn of a loop whose loads wait for the turn before.
    pub const TURN_US: f64 = 0.5;
    /// A warpgroup's step of a sum, however few columns it has.
    pub const LEAST_STEP_CLOCKS: f64 = 44.0;
    /// How much longer single warps multiply than warpgroups.
    pub const WARP_FACTOR: f64 = 2.0;
    /// For each number of an operand that passes through registers.
    pub const GATHER_CLOCKS: f64 = 0.08;
    /// What it adds if each round has addresses of its own.
    pub const ADDRESS_CLOCKS: f64 = 0.08;
    pub const L2_BYTES_PER_CLOCK: f64 = 60.0;
    /// Limits that overlap take this norm of their times.
    pub const OVERLAP_NORM: f64 = 4.0;
    /// The waits and the meeting of a span, and the round trip to memory that it cannot be shorter than.
    pub const SPAN_CLOCKS: f64 = 400.0;
    pub const LATENCY_CLOCKS: f64 = 1000.0;
    /// What each round of loads adds to that.
    pub const ROUND_CLOCKS: f64 = 150.0;
    /// What follows each sum: of the multiprocessor's time, and of its thread's.
    pub const RESULT_CLOCKS: f64 = 0.15;
    pub const THREAD_RESULT_CLOCKS: f64 = 30.0;
}

/// Resident kernels, for what is not a smooth function of a constant.
pub mod resident {
    /// Smaller layers gain too much from their wavefront to run one at a time.
    pub const FEWEST_WEIGHTS_APART: usize = 1 << 19;
    /// What a producer fetches in one round trip.
    pub const LOAD_BYTES: f64 = 1024.0;
    /// From here on, a tile counts as large.
    pub const LARGE_TILE_BYTES: usize = 4608;
    /// When layers run one at a time: the part of their inputs' matmuls' trip through memory that is not hidden.
    pub const EXPOSED_TRAFFIC_PART: f64 = 0.4;
}

/// Fused kernels.
pub mod fused {
    pub const LOADED_BYTES_PER_CLOCK: f64 = 28.283;
    /// A round trip to memory.
    pub const LATENCY_CLOCKS: f64 = 1357.7;
    /// The waits and meetings of a step.
    pub const STEP_CLOCKS: f64 = 678.86;
    /// How much longer matmuls take than [`instruction_clocks`](super::instruction_clocks).
    pub const MATMUL_FACTOR: f64 = 1.1314;
    /// One operation on one column of a warpgroup's rows.
    pub const COLUMN_CLOCKS: f64 = 0.5657;
    /// The part of a step's loading that holds its work up even when it is fetched ahead.
    pub const EXPOSED_LOADING_PART: f64 = 0.25;
    /// The part of a block's time that it adds to another's on the same multiprocessor.
    pub const EXPOSED_BLOCK_PART: f64 = 0.5;
}

/// Persistent kernels.
pub mod persistent {
    /// A cooperative launch, and the barrier before the first step.
    pub const START_US: f64 = 6.0;
    /// The part of its steps that a loop which ends early is expected to take. Users choose a generous bound.
    pub const TAKEN_PART: f64 = 0.3;
    /// From the last store of a phase to the first load of the next, and what a fence adds.
    pub const BARRIER_CLOCKS: f64 = 1200.0;
    pub const FENCE_CLOCKS: f64 = 400.0;
    /// A round trip to the L2 cache.
    pub const L2_CLOCKS: f64 = 650.0;
    /// What a multiprocessor gets from there: on its own, and when all others read too.
    pub const LONE_L2_BYTES_PER_CLOCK: f64 = 34.0;
    pub const L2_BYTES_PER_CLOCK_AND_SM: f64 = 24.0;
    /// The weights that stay in L2 from step to step, and the speed of more.
    pub const L2_BYTES: f64 = 30e6;
    pub const MEMORY_BYTES_PER_CLOCK_AND_SM: f64 = 12.0;

    /// The threads of a block meet. A level also stores and loads what it hands on.
    pub const SYNC_CLOCKS: f64 = 30.0;
    pub const LEVEL_CLOCKS: f64 = 100.0;
    /// The indices and conditions of a loop.
    pub const LOOP_CLOCKS: f64 = 120.0;
    pub const SHUFFLE_CLOCKS: f64 = 25.0;
    /// A multiprocessor's arithmetic, and what an instruction takes in a warp that has a scheduler to itself.
    pub const LANES_PER_CLOCK: f64 = 128.0;
    pub const LONE_ISSUE_CLOCKS: f64 = 4.0;
    /// What these count as.
    pub const SHARED_ACCESS_INSTRUCTIONS: f64 = 2.0;
    pub const GLOBAL_ACCESS_INSTRUCTIONS: f64 = 10.0;
    pub const STORE_INSTRUCTIONS: f64 = 4.0;
    pub const COMPARISON_INSTRUCTIONS: f64 = 8.0;
    /// For neighbouring threads whose numbers in global memory are not neighbours.
    pub const SCATTERED_FACTOR: f64 = 6.0;
    /// Of one thread.
    pub const LOADS_IN_FLIGHT: f64 = 24.0;

    /// Before a product has its tiling: the K slices of its result, and the least that its phase takes.
    pub const TYPICAL_K_SLICES: f64 = 3.0;
    pub const LEAST_PRODUCT_CLOCKS: f64 = 1500.0;
    /// Fewer rows are no faster. Loading or storing a number takes as long as so many multiply-adds.
    pub const FEWEST_ROWS: f64 = 32.0;
    pub const PRODUCTS_PER_NUMBER: f64 = 100.0;
    /// One round of loading and converting an operand, and the speeds of those two.
    pub const FILL_CLOCKS: f64 = 1000.0;
    pub const OPERAND_BYTES_PER_CLOCK: f64 = 40.0;
    pub const CONVERTED_BYTES_PER_CLOCK: f64 = 75.0;
    /// One instruction of a tensor core, one of a warp that has it to itself, and the least for a step of a sum.
    pub const MATRIX_CLOCKS: f64 = 9.0;
    pub const LONE_MATRIX_CLOCKS: f64 = 14.0;
    pub const STEP_CLOCKS: f64 = 45.0;
    /// Of the weights that stream while their block waits at a barrier.
    pub const HIDDEN_STREAMING_PART: f64 = 0.7;
    /// The least that each K slice adds for a reader of the result.
    pub const K_SLICE_CLOCKS: f64 = 25.0;
}

/// Linear scans.
pub mod linear {
    /// For the loads that a thread has in flight together.
    pub const ROUND_TRIP_US: f64 = 0.35;
    /// An instruction of a warp that has a scheduler to itself, and of one that shares it.
    pub const LONE_CLOCKS: f64 = 2.5;
    pub const ISSUE_CLOCKS: f64 = 1.2;
    /// For a load or an operation that no state affects, an operation on a slope and an offset, and a store.
    pub const INPUT_INSTRUCTIONS: f64 = 3.0;
    pub const SUMMARY_INSTRUCTIONS: f64 = 2.0;
    pub const STORE_INSTRUCTIONS: f64 = 8.0;
    /// For linking one chunk, and for each of its slopes.
    pub const LINK_INSTRUCTIONS: f64 = 30.0;
    pub const SLOPE_INSTRUCTIONS: f64 = 5.0;
}

/// Kernels whose threads own the state. Instructions are those of one warp, and all else is in clocks.
pub mod tile {
    /// From one instruction to the next that needs its result.
    pub const ARITHMETIC_CLOCKS: f64 = 4.5;
    pub const SPECIAL_FUNCTION_CLOCKS: f64 = 20.0;
    pub const SHUFFLE_CLOCKS: f64 = 30.0;
    /// A store to shared memory, a barrier and a load, and what each warp that meets there adds.
    pub const EXCHANGE_CLOCKS: f64 = 70.0;
    pub const MEETING_WARP_CLOCKS: f64 = 2.0;
    /// A round trip to memory while it is busy.
    pub const LATENCY_CLOCKS: f64 = 1400.0;
    /// The barriers and the bookkeeping of one chunk of steps, and what each tile that it fills or empties adds.
    pub const CHUNK_CLOCKS: f64 = 150.0;
    pub const TILE_CLOCKS: f64 = 60.0;
    /// What one of a multiprocessor's four schedulers takes for an instruction, and a warp that has one to itself.
    pub const ISSUE_CLOCKS: f64 = 1.15;
    pub const LONE_ISSUE_CLOCKS: f64 = 1.0;
    /// The multiprocessor's time for a warp's special function, for one number of each lane from shared memory, and
    /// for each 32 bytes that a store touches.
    pub const SPECIAL_UNIT_CLOCKS: f64 = 2.0;
    pub const SHARED_WORD_CLOCKS: f64 = 1.0;
    pub const SECTOR_CLOCKS: f64 = 1.0;
    /// What an instruction takes of one of a multiprocessor's four tensor cores, and until its result is ready.
    pub const MATRIX_CLOCKS: f64 = 6.6;
    pub const MATRIX_LATENCY_CLOCKS: f64 = 25.0;
    /// With their addresses.
    pub const FETCH_INSTRUCTIONS: f64 = 8.0;
    pub const STORE_INSTRUCTIONS: f64 = 5.0;
    /// For each register that does not fit.
    pub const SPILL_INSTRUCTIONS: f64 = 8.0;
    /// Indices, addresses and counters.
    pub const OTHER_REGISTERS: usize = 24;
    /// The operands of the matrix instructions that are under way.
    pub const FRAGMENT_REGISTERS: usize = 20;
    /// How much the estimates may be too low. A cell with weights has tuned rivals, which it must beat by that.
    pub const WEIGHTS_MARGIN: f64 = 1.1;
    /// Limits that overlap take this norm of their times.
    pub const OVERLAP_NORM: f64 = 2.5;
}

/// Chunks of a matrix state. A square is 16 keys of a chunk, and a side is a reader or a writer.
pub mod chunked {
    /// What one side of one square costs a multiprocessor, for each consumer warp, and how long that warp takes alone.
    pub const PRODUCT_CLOCKS: f64 = 8.0;
    pub const PRODUCT_LATENCY_CLOCKS: f64 = 25.0;
    pub const CHUNK_LATENCY_CLOCKS: f64 = 300.0;
    /// What preparing a chunk costs a multiprocessor: for each reader, and for each pair of sides in a square.
    pub const PREPARING_CLOCKS: f64 = 150.0;
    pub const PAIR_CLOCKS: f64 = 10.0;
    /// The same for a square with a decay for each key.
    pub const LEVELS_CLOCKS: f64 = 100.0;
    pub const LEVELS_PAIR_CLOCKS: f64 = 35.0;
    /// Of the cell's own work, on a square.
    pub const OPERATION_CLOCKS: f64 = 5.0;
    /// How much longer one producer warp takes for that, and what it spends on a chunk's stores and loads.
    pub const ONE_WARP_SLOWDOWN: f64 = 6.0;
    pub const FETCH_CLOCKS: f64 = 4500.0;
    /// A block's first and last state.
    pub const START_US: f64 = 5.0;
    /// Skipping one piece.
    pub const SUMMARY_US: f64 = 2.5;
    /// How much faster pieces must be, since they take two more kernels.
    pub const PIECES_MARGIN: f64 = 1.25;
    /// A span of the keys kernel: for each side and 16 values, for each side if there is a decay, for each of the cell's
    /// operations, and for loads that nothing overlaps.
    pub const SPAN_SQUARE_CLOCKS: f64 = 650.0;
    pub const SPAN_LEVELS_CLOCKS: f64 = 1800.0;
    pub const SPAN_OPERATION_CLOCKS: f64 = 150.0;
    pub const SPAN_FETCH_CLOCKS: f64 = 5000.0;
    /// Starting a segment, as a part of a whole sequence.
    pub const SEGMENT_START: f64 = 0.01;
}
