// Operands that have no bound. They are exchanged in f32, and each block then rewrites them as two scaled f16 parts.

// Eight numbers of a row take the same bytes in both formats, so a thread converts them where they are. The tile has
// OCTETS of them in each row. From byte START on, each warp leaves the largest number of each row that it has seen.
template <class Block, int OCTETS, int START> struct Rescaling {
  using Arrived = Tile<Whole, Block::ROWS>;
  using Split = Tile<SplitF16, Block::ROWS>;
  // A warp takes COUNT rows of several octets, which lie in different banks.
  static constexpr int COUNT = least(Block::ROWS, 8), AT_ONCE = 32 / COUNT * Block::WARPS, ROUNDS = (OCTETS + AT_ONCE - 1) / AT_ONCE;
  const Block& block;
  u32 own_octet, own_piece, own_row;
  WF Rescaling(const Block& block)
      : block(block), own_octet((block.warp * 32 + lane()) / COUNT), own_piece(in_register(own_octet * Split::SLICE + lane() % COUNT * 16)),
        own_row(in_register(block.memory + START + lane() % COUNT * 16)) {}

  // Visits the thread's octets of the COUNT rows from `first` on, each with its address.
  template <class Visit> WF void each_octet(Arrived tile, int first, Visit visit) const {
    WF_UNROLLED(round, ROUNDS) {
      if ((round + 1) * AT_ONCE > OCTETS && own_octet >= OCTETS - round * AT_ONCE) continue;
      const u32 address = tile.start + own_piece + round * AT_ONCE * Split::SLICE + first * 16;
      const float4 low = shared_at<float4>(address), high = shared_at<float4>(address + Split::PLANE);
      visit(Octet{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}, address);
    }
  }

  WF void find_largest(Arrived tile) const {
    Lanes<Block::ROWS / COUNT> largest(0);
    WF_UNROLLED(n, Block::ROWS / COUNT) each_octet(tile, n * COUNT, [&](Octet x, u32) { largest.at[n] = fmaxf(largest.at[n], x.largest()); });
    if constexpr (COUNT == 1) largest.at[0] = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest.at[0])));
    else largest = across_warp<Max, COUNT>(largest);
    if (lane() < COUNT) WF_UNROLLED(n, Block::ROWS / COUNT) {
      shared_at<float>(own_row + (block.warp / 4 * Block::ROWS + n * COUNT) * 16 + block.warp % 4 * 4) = largest.at[n];
    }
  }

  WF Split rescale(Arrived tile) const {
    const Split split = block.template tile_at<SplitF16>(tile.start - block.memory - Split::HEADER, true);
    WF_UNROLLED(n, Block::ROWS / COUNT) {
      float largest = 0;
      WF_UNROLLED(half, (Block::WARPS + 3) / 4) {
        const float4 found = shared_at<float4>(own_row + (half * Block::ROWS + n * COUNT) * 16);
        largest = fmaxf(largest, fmaxf(fmaxf(found.x, found.y), fmaxf(found.z, found.w)));
      }
      const float unscale = unscale_for(largest);
      each_octet(tile, n * COUNT, [&](Octet x, u32 address) {
        WF_UNROLLED(part, 2) shared_at<uint4>(address + part * Split::PLANE) = x.piece<SplitF16>(part, inverse(unscale));
      });
      if (own_octet == 0) shared_at<float>(split.start + 4 * (n * COUNT + lane() % COUNT)) = unscale;
    }
    return split;
  }
};
