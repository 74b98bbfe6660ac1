//! Generated kernels on a real GPU: `cargo test --test gpu -- --ignored`.
//!
//! The filter `gpu_smoke_` picks a set small enough for compute-sanitizer, `gpu_large_` the longest and largest
//! calls, and `gpu_timing_` the tests that need the GPU to themselves.
//! A fault spoils the GPU for the whole process, so look first at the first failure.

mod common;

mod gpu {
    mod agreement;
    mod batches;
    mod calls;
    mod chunks;
    mod gradients;
    mod harness;
    mod large;
    mod linear;
    mod mapped;
    mod operations;
    mod other_gpus;
    mod persistent;
    mod shapes;
    mod sharing;
    mod tiles;
    mod timing;
    mod tools;
    mod trainer;
    mod training;
    mod tuning;
    mod values;
    mod waits;
}
