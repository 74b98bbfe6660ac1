// Large matmuls of a stepped kernel. Weights and operands stream through shared memory, a span of each sum at a time.

// Which tile a block takes. Neighbours share their weights, and a band of rows is finished before the next begins,
// so that both sides are read from L2 after their first use.
struct TileOrder {
  static constexpr u32 BAND = 16;
  u32 down, across;
  WF TileOrder(u32 block, u32 blocks, u32 all_across) {
    const u32 first = block / (BAND * all_across) * BAND, height = least(BAND, blocks / all_across - first);
    const u32 within = block % (BAND * all_across);
    down = first + within % height, across = within / height;
  }
};

// The two sides of one matmul of a block.
template <class Packed_, int ROWS_, int STEPS_> struct Factors {
  using Packed = Packed_;
  static constexpr int ROWS = ROWS_, STEPS = STEPS_, SPANS = Packed::STEPS / STEPS;
  static constexpr int WEIGHT_BYTES = STEPS * Packed::PAIRS * 4096, OPERAND_BYTES = STEPS * ROWS * 64;
  const uint4* packed;
  Index first_warp;
  const char* tile;
  WF Factors(const uint4* packed, Index first_warp, const char* tile) : packed(packed), first_warp(first_warp), tile(tile) {}

  // A slot holds the operand, then the weights of each warpgroup.
  template <int GROUPS> WF void fetch(u32 span, u32 slot, Barrier barrier) const {
    barrier.arrive_expecting(OPERAND_BYTES + GROUPS * WEIGHT_BYTES);
    WF_UNROLLED(group, GROUPS) {
      const char* const weights = (const char*)Packed::of_warps(packed, first_warp + 4 * group);
      bulk_copy(slot + OPERAND_BYTES + group * WEIGHT_BYTES, weights + span * WEIGHT_BYTES, WEIGHT_BYTES, barrier);
    }
    bulk_copy(slot, tile + Tile<typename Packed::Format, ROWS>::HEADER + span * OPERAND_BYTES, OPERAND_BYTES, barrier);
  }
};

template <int GROUPS> WF void fetch_span(u32, u32, Barrier) {}
template <int GROUPS, class First, class... Rest> WF void fetch_span(u32 span, u32 slot, Barrier barrier, First first, Rest... rest) {
  if (span < First::SPANS) first.template fetch<GROUPS>(span, slot, barrier);
  else fetch_span<GROUPS>(span - First::SPANS, slot, barrier, rest...);
}

// SLOTS spans are under way at once, from one matmul into the next. Their barriers come first in shared memory.
template <int GROUPS, int SLOTS, int BYTES, class Fetch> struct MainLoop {
  Fetch fetch;
  u32 used = 0;
  static WF Barrier barrier(u32 span) { return {shared_address(shared) + span % SLOTS * 8}; }
  static WF u32 slot(u32 span) { return shared_address(shared) + 128 + span % SLOTS * BYTES; }

  WF explicit MainLoop(Fetch fetch) : fetch(fetch) {
    if (threadIdx.x < SLOTS) barrier(threadIdx.x).expect_threads(1), fence_shared_tiles();
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (u32 span = 0; span < SLOTS; span++) fetch(span, slot(span), barrier(span));
    }
  }

  // The next matmul. Each gate's sum begins with its entry of `start`.
  template <class Factors, class Sums = GroupSums<typename Factors::Packed, Factors::ROWS>>
  WF typename Sums::Result multiply(Factors factors, typename Sums::Result start) {
    using Format = typename Sums::Format;
    const u32 own_weights = Factors::OPERAND_BYTES + warpgroup() * Factors::WEIGHT_BYTES;
    // With so many sums in flight from one turn to the next, the assembler would wait after every instruction.
    constexpr bool IS_CROWDED = Sums::IS_SPLIT && Factors::Packed::PAIRS * Factors::ROWS >= 128;
    Sums sums(Format::SCALED ? typename Sums::Result() : start);
#pragma unroll 1
    for (int span = 0; span < Factors::SPANS; span++, used++) {
      barrier(used).wait(used / SLOTS);
      const Descriptor weights(slot(used) + own_weights);
      sums.template add<Factors::STEPS>(Descriptor(slot(used)), [&](int i, typename Sums::Pair& sum, Index planes) {
        group_mma(typename Format::Element(), sum, weights.fragment(i), planes);
      });
      // The tensor cores work on this span while the slot of the one before is refilled.
      wait_for_matmuls<IS_CROWDED ? 0 : 1>();
      __syncthreads();
      if (threadIdx.x == 0 && used > 0) fetch(used - 1 + SLOTS, slot(used - 1), barrier(used - 1));
    }
    auto result = sums.total();
    if constexpr (Format::SCALED) {
      Lanes<Factors::ROWS / 4> of_row;
      WF_UNROLLED(j, Factors::ROWS / 4) of_row.at[j] = ((const float*)factors.tile)[Tile<Format, Factors::ROWS>::row(j)];
      WF_UNROLLED(g, Factors::Packed::GATES) {
        const float of_column = Factors::Packed::unscale(factors.packed, factors.first_warp + threadIdx.x / 32, g);
        result.gate[g] = result[g] * (of_row * Lanes<Factors::ROWS / 4>(of_column)) + start[g];
      }
    }
    return result;
  }
};

template <int GROUPS, int SLOTS, int BYTES, class... All> WF auto main_loop(All... all) {
  const auto fetch = [=](u32 span, u32 slot, Barrier barrier) { fetch_span<GROUPS>(span, slot, barrier, all...); };
  return MainLoop<GROUPS, SLOTS, BYTES, decltype(fetch)>(fetch);
}
