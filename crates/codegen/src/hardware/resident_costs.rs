//! The constants of the resident generator's cost model. They are data, so that `tools/fit_costs` can vary them.

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:literal;)*) => {
        /// Each name ends in its unit, unless it is a plain factor. An iteration is one step of one sub-tile.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct ResidentCosts {
            $($(#[$doc])* pub $name: f64,)*
        }

        impl ResidentCosts {
            /// As fitted to times on an H100 and an H200.
            pub const FITTED: Self = Self { $($name: $value,)* };

            /// Every constant, with its name.
            pub fn named_mut(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($name), &mut self.$name),)*]
            }
        }
    };
}

constants! {
    /// One launch.
    launch_clocks = 4100.0;
    /// A resident launch cannot begin while the conversion before it runs.
    launch_gap_us = 1.5;
    /// Setting up the barriers and loading the state, in each pass.
    pass_clocks = 3750.0;
    /// Bringing one warp's fragment of weights on chip.
    weight_fragment_clocks = 17.3;
    /// From one layer's result to the next layer's input.
    hop_clocks = 400.0;
    /// The iterations' worth of work that filling the pipeline takes for each layer.
    hop_iterations = 1.5;

    /// The waits, arrivals and elementwise latency of an iteration.
    iteration_clocks = 350.0;
    /// Only a few lanes own a single row, and the others must be kept from acting on it.
    single_row_clocks = 100.0;
    /// One reduction along a row.
    reduction_clocks = 255.0;
    /// The meetings at which the parts of a split sum are added.
    split_k_clocks = 120.0;
    /// The speed at which those parts pass through shared memory.
    split_k_bytes_per_clock = 56.0;
    /// The meeting before partial sums are scattered, and adding them up after.
    scatter_clocks = 330.0;
    /// Each two of them that a thread sends and polls for through L2.
    polled_sum_clocks = 90.0;
    /// The meeting at which a phase's operands get their scales.
    rescaling_clocks = 200.0;
    /// What each row of a thread adds, for each operand that is measured before it is sent.
    measured_row_clocks = 50.0;
    /// What each operand adds that is rewritten where it arrives.
    rewriting_clocks = 200.0;
    /// The speed of that.
    rewritten_bytes_per_clock = 35.0;

    /// How much longer elementwise work takes than it occupies a scheduler.
    elementwise_factor = 1.22;
    /// One warp's addition, multiplication or choice.
    arithmetic_clocks = 1.0;
    /// Its store of a result.
    store_clocks = 5.0;
    /// Its load of an input's own column, with the copy that brought it.
    own_load_clocks = 8.0;
    /// Its division or transcendental function.
    transcendental_clocks = 16.0;
    /// Its sigmoid or tanh in the half precisions.
    fast_activation_clocks = 8.0;

    /// One row times a fragment of weights, without tensor cores.
    fma_fragment_clocks = 3.7;
    /// Eight rows times a fragment in a format of one part.
    plain_fragment_clocks = 6.0;
    /// The same in split f16.
    split_f16_fragment_clocks = 13.2;
    /// The same in split tf32.
    split_tf32_fragment_clocks = 50.0;
    /// How much of those clocks a matmul by single warps takes whatever their number.
    warp_matmul_factor = 0.28;
    /// And how much for each warp of a scheduler.
    warp_matmul_factor_per_rival = 0.47;
    /// One load of a fragment from shared memory.
    fragment_load_clocks = 8.6;
    /// What each warp of the block adds to that.
    fragment_load_clocks_per_warp = 1.35;
    /// The start and end of a matmul by warpgroups.
    warpgroup_matmul_clocks = 115.0;
    /// How much longer that takes than its instructions occupy the tensor cores.
    warpgroup_matmul_factor = 1.07;
    /// The same in a split format, which needs more instructions.
    split_warpgroup_matmul_factor = 1.9;

    /// An exchange within a cluster.
    cluster_clocks = 185.0;
    /// What each of its blocks adds.
    cluster_clocks_per_block = 7.0;
    /// A thread's store to one peer.
    cluster_store_clocks = 9.5;
    /// The speed of that exchange.
    cluster_bytes_per_clock = 36.0;
    /// The part of it that holds the compute warps up even when they have other work.
    cluster_exposed_part = 0.63;
    /// An exchange through L2.
    l2_clocks = 570.0;
    /// Its speed with a tag beside each word.
    tagged_bytes_per_clock = 19.0;
    /// Its speed with a mark in a spare bit.
    marked_bytes_per_clock = 33.0;
    /// An exchange by bulk copies.
    copied_clocks = 1680.0;
    /// What each of its blocks adds.
    copied_clocks_per_block = 19.0;
    /// The speed of that exchange.
    copied_bytes_per_clock = 40.0;
    /// What each multiprocessor gets from L2 when all of them copy.
    l2_bytes_per_clock = 26.0;

    /// A producer's round trip to L2.
    load_clocks = 780.0;
    /// How much longer large tiles of f32 from memory take than those of the layer below.
    large_tile_factor = 1.5;
}
