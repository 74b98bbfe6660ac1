// Kernels that run once per hyperplane.

// Waits for the previous launch. The next can start when all blocks of this one have ended.
WF void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, and lets the next launch start meanwhile. That pays only if it has weights to fetch as it waits, since its
// blocks then crowd onto the multiprocessors that are idle now.
WF void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The matmul of a block's ROWS rows and a warp's weights, which stream from memory a span at a time.
// Summing the spans outside the tensor cores, which truncate, keeps long matmuls accurate.
template <class Packed, int ROWS, int WIDTH, bool ALIGNED, class At>
WF Gates<Packed::GATES, ROWS / 4> streamed_matmul(const uint4* packed, Index warp, At at, Index first_row, Index rows) {
  constexpr int STEPS = least(Packed::STEPS, Packed::PAIRS > 2 ? 2 : 4), SPAN = STEPS * Packed::STEP;
  constexpr int FRAGMENTS = STEPS * Packed::PAIRS * 2;
  using Span = Tile<typename Packed::Format, ROWS>;
  const Span tile{shared_address(shared), shared_address(shared) + Span::piece_offset()};
  const uint4* const own = Packed::of_warps(packed, warp) + lane();
  Gates<Packed::GATES, ROWS / 4> total;
#pragma unroll 1
  for (int k = 0, done = 0; k < Packed::K; k += SPAN, done += FRAGMENTS) {
    uint4 weights[FRAGMENTS];
    WF_UNROLLED(i, FRAGMENTS) {
      const bool exists = Packed::FRAGMENTS % FRAGMENTS == 0 || done + i < Packed::FRAGMENTS;
      weights[i] = exists ? __ldg(own + (done + i) * 32) : make_uint4(0, 0, 0, 0);
    }
    const auto span_at = [&](int row) { return at(least(first_row + row, rows - 1)) + k; };
    if (threadIdx.x / 32 < ROWS / 4) tile.template fill<4, SPAN, ALIGNED>(threadIdx.x / 32 * 4, span_at, least(SPAN, WIDTH - k));
    __syncthreads();
    const auto part = multiply<Packed, STEPS, 2>(tile, [&](int i) { return weights[i]; });
    WF_UNROLLED(g, Packed::GATES) total.gate[g] = total[g] + part[g];
    __syncthreads();
  }
  return total;
}
