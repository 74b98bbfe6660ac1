// Weights on chip. Several warps can own the same units, each with a K slice of every sum.

// A warp's weights: HELD fragments in registers, the others in shared memory from byte START on.
// The two kinds alternate, so that loads are under way while the tensor cores work. The warps of an octet take K_SLICES of
// the same sums, or else each has sums of its own.
template <class Block, class Packed, int K_SLICES, int HELD, int START> struct Weights {
  using Format = typename Packed::Format;
  using Operand = Tile<Format, Block::ROWS>;
  template <int COUNT> using Result = Gates<COUNT, Operand::LANES>;
  static constexpr int STEPS = Packed::STEPS / K_SLICES, FRAGMENTS = Packed::FRAGMENTS / K_SLICES, SETS = Block::K_SLICES / K_SLICES;
  static constexpr int FRAGMENT_BYTES = Packed::WARPS * 512;
  uint4 held[HELD ? HELD : 1];
  // Of the lane, or of the warpgroup.
  u32 others, first_plane;
  float unscale[Packed::GATES];

  static WF constexpr int held_before(int i) { return (i * HELD + FRAGMENTS - 1) / FRAGMENTS; }
  static WF constexpr bool is_held(int i) { return held_before(i + 1) > held_before(i); }

  WF Weights(const Block& block, const uint4* packed, Index layer) {
    const int k_slice = block.k_slice() % K_SLICES;
    const Index warp = ((layer * Block::HEADS + block.head) * SETS + block.k_slice() % SETS) * (Block::BLOCKS * Block::OCTETS) + block.octet();
    const uint4* const fragments = Packed::of_warps(packed, warp) + k_slice * FRAGMENTS * Packed::WARPS * 32;
    const u32 first = START + block.warp / Packed::WARPS * (FRAGMENTS - HELD) * FRAGMENT_BYTES, own = threadIdx.x % (32 * Packed::WARPS);
    others = Packed::WARPS == 1 ? in_register(block.memory + first + own * 16) : block.memory + first;
    first_plane = k_slice * STEPS * 4 * Operand::PLANE;
    WF_UNROLLED(i, FRAGMENTS) {
      const uint4* const fragment = fragments + i * Packed::WARPS * 32;
      const u32 target = block.memory + first + own * 16 + (i - held_before(i)) * FRAGMENT_BYTES;
      if (is_held(i)) held[held_before(i)] = Packed::load(fragment, warp);
      else asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(fragment + own) : "memory");
    }
    if constexpr (Format::SCALED) {
      WF_UNROLLED(g, Packed::GATES) unscale[g] = Packed::unscale(packed, warp, g);
    }
  }

  // The warp's K slice of a matmul, for COUNT gates from an even one on. Each gate's sum begins with its entry of `start`.
  template <int FIRST = 0, int COUNT = Packed::GATES> WF Result<COUNT> times(Operand tile, Result<COUNT> start = {}) const {
    if constexpr (!Format::SCALED) {
      return unscaled<FIRST, COUNT>(tile, start);
    } else {
      Result<COUNT> result = unscaled<FIRST, COUNT>(tile, {});
      Lanes<Operand::LANES> of_row(1 / BOUNDED_SCALE);
      if (tile.has_row_scales) WF_UNROLLED(j, Operand::LANES) of_row.at[j] = shared_at<float>(tile.start + 4 * Operand::row(j));
      WF_UNROLLED(g, COUNT) result.gate[g] = result[g] * (of_row * Lanes<Operand::LANES>(unscale[FIRST + g])) + start[g];
      return result;
    }
  }

  template <int FIRST, int COUNT> WF Result<COUNT> unscaled(Operand tile, Result<COUNT> start) const {
    using Taken = Packing<Format, COUNT, Packed::K, Packed::WARPS, Packed::FOLDED && FIRST + COUNT == Packed::GATES>;
    const auto among_all = [](int taken) { return taken / Taken::PER_STEP * Packed::PER_STEP + FIRST + taken % Taken::PER_STEP; };
    if constexpr (Packed::WARPS == 1) {
      const auto fragment = [&](int taken) {
        const int i = among_all(taken);
        return is_held(i) ? held[held_before(i)] : load_piece(others + (i - held_before(i)) * 512);
      };
      tile.own_piece += first_plane;
      return multiply<Taken, STEPS, (Block::WARPS + 3) / 4>(tile, fragment, start);
    } else {
      GroupSums<Taken, Block::ROWS> sums(start);
      // The shuffles show the compiler that all lanes agree, which keeps the descriptors in uniform registers.
      const Descriptor in_shared(__shfl_sync(~0u, others, 0)), operand(__shfl_sync(~0u, tile.start + Operand::HEADER + first_plane, 0));
      fence_shared_tiles();
      sums.template add<STEPS>(operand, [&](int taken, float (&sum)[Block::ROWS / 2], Index planes) {
        const int i = among_all(taken);
        if (is_held(i)) group_mma(typename Format::Element(), sum, held[held_before(i)], planes);
        else group_mma(typename Format::Element(), sum, in_shared.fragment(i - held_before(i)), planes);
      });
      return sums.total();
    }
  }
};

// Adds up the K slices of some gates, through shared memory from byte START on. Each owner gets the totals of its own
// rows.
template <class Block, int START, int GATES>
WF Gates<GATES, Block::LANES> reduce_k_slices(const Block& block, Gates<GATES, Block::LANES * Block::OWNERS> parts) {
  constexpr int N = Block::LANES, PIECES = (GATES * N + 3) / 4, OTHERS = Block::K_SLICES - 1;
  const int k_slice = block.k_slice(), octet = block.own_octet();
  const auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(2 + octet), "n"(32 * Block::K_SLICES) : "memory"); };
  // Octets do not wait for each other, so they must keep to their own bytes in reductions of every size.
  const auto piece = [&](int owner, int other, int index) -> float4& {
    return shared_at<float4>(block.memory + START + (((other * Block::OWNERS + owner) * PIECES + index) * Block::OCTETS + octet) * 512 + lane() * 16);
  };
  float own[PIECES * 4] = {};
  // The owners may still be reading the last totals.
  meet();
  WF_UNROLLED(owner, Block::OWNERS) {
    float x[PIECES * 4] = {};
    WF_UNROLLED(i, GATES * N) x[i] = parts[i / N].at[owner * N + i % N];
    WF_UNROLLED(i, GATES * N) own[i] = owner == 0 || owner == k_slice ? x[i] : own[i];
    if (owner != k_slice) WF_UNROLLED(i, PIECES) {
      piece(owner, k_slice - (k_slice > owner), i) = make_float4(x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]);
    }
  }
  meet();
  if (block.is_owner()) WF_UNROLLED(other, OTHERS) WF_UNROLLED(i, PIECES) {
    const float4 x = piece(k_slice, other, i);
    own[4 * i] += x.x, own[4 * i + 1] += x.y, own[4 * i + 2] += x.z, own[4 * i + 3] += x.w;
  }
  Gates<GATES, N> totals;
  WF_UNROLLED(i, GATES * N) totals.gate[i / N].at[i % N] = own[i];
  return totals;
}
