// Hopper's bulk copies, and its matmuls by a warpgroup of four warps, which read tiles straight from shared memory.
// The instructions themselves, `group_mma`, follow the prelude: there is one for each height of tile in use.

// Bulk copies and warpgroups bypass the ordinary path to memory. These order them after ordinary accesses.
WF void fence_shared_tiles() {
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
WF void fence_global_tiles() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// The barrier must expect the bytes.
WF void bulk_copy(u32 target, const void* source, u32 bytes, Barrier barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier.address) : "memory");
}

// A place in shared memory, as warpgroups name it.
struct Descriptor {
  u32 start;
  WF explicit Descriptor(u32 address) : start(address % 0x40000 / 16) {}
  // The matrix that begins `offset` bytes on. Its squares of 8 by 8 lie `apart` along the sum, and `beside` across it.
  WF Index matrix(int offset, int apart, int beside = 128) const { return Index(beside / 16) << 32 | (start + (offset / 16 + (apart / 16 << 16))); }
  WF Index fragment(int index) const { return matrix(index * 2048, 1024); }
};

// Whether the right side's neighbours in memory lie across the sum.
template <bool> struct Transposed {};

WF int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
WF void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WF void end_matmuls() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for all but the last few that have been ended.
template <int UNFINISHED> WF void wait_for_matmuls() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory"); }

// The sums of a warpgroup's matmul. They lie in registers just as four single warps would hold them.
template <class Packed, int ROWS> struct GroupSums {
  using Format = typename Packed::Format;
  using Result = Gates<Packed::GATES, ROWS / 4>;
  static constexpr bool IS_SPLIT = Format::PARTS == 2;
  static constexpr int PLANE = ROWS * 16;
  using Pair = float[ROWS / 2];
  Pair sum[Packed::PAIRS] = {}, extra[Packed::PAIRS] = {};
  static WF constexpr int place(int gate, int j) { return j / 2 * 4 + gate % 2 * 2 + j % 2; }

  WF explicit GroupSums(Result start) {
    WF_UNROLLED(g, Packed::GATES) WF_UNROLLED(j, ROWS / 4) sum[g / 2][place(g, j)] = start[g].at[j];
    pin();
  }

  // The compiler does not know that the instructions run on after they are issued. This keeps it from moving the sums.
  WF void pin() {
    WF_UNROLLED(p, Packed::PAIRS) WF_UNROLLED(i, ROWS / 2) {
      asm volatile("" : "+f"(sum[p][i])::"memory");
      if constexpr (IS_SPLIT) asm volatile("" : "+f"(extra[p][i])::"memory");
    }
  }

  // Starts STEPS steps. `issue(i, sum, planes)` multiplies by the i-th fragment of weights.
  template <int STEPS, class Issue> WF void add(Descriptor tile, Issue issue) {
    begin_matmuls();
    WF_UNROLLED(step, STEPS) {
      const auto planes = [&](int first) { return tile.matrix((step * 4 + first) * PLANE, Format::PARTS * PLANE); };
      const auto each_pair = [&](int half, Pair (&sums)[Packed::PAIRS], int first) {
        WF_UNROLLED(p, Packed::PAIRS) issue((step * Packed::PAIRS + p) * 2 + half, sums[p], planes(first));
      };
      if constexpr (IS_SPLIT) each_pair(0, extra, 1), each_pair(0, sum, 0), each_pair(1, extra, 0);
      else each_pair(0, sum, 0), each_pair(1, sum, 2);
    }
    end_matmuls();
  }

  WF Result total() {
    wait_for_matmuls<0>();
    pin();
    Result result;
    WF_UNROLLED(g, Packed::GATES) WF_UNROLLED(j, ROWS / 4) {
      const float main = sum[g / 2][place(g, j)];
      result.gate[g].at[j] = IS_SPLIT ? fmaf(extra[g / 2][place(g, j)], Format::EXTRA, main) : main;
    }
    return result;
  }
};
