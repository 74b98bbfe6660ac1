//! The ONNX importer. `onnx/make_fixtures.py` makes the graphs that are compared with ONNX Runtime.

#[path = "common/allocator.rs"]
mod allocator;
mod common;

mod onnx {
    mod choices;
    mod loops;
    mod mutation;
    mod numbers;
    mod planning;
    mod reference;
    mod refusals;
    mod spellings;
    mod tiles;
    mod writer;
}
