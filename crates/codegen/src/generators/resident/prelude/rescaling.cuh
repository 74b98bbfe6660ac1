// Operands that have no bound get a scale for each row at each step, so that they can be held in f16.

// Where the warps of a block gather the largest number of each row: as [half of the warps][row][warp] from byte START on.
// That lies among the tiles, which each pass zeroes, so the places of warps that post nothing count for nothing.
template <class Block, int START> struct LargestOfRows {
  static WF u32 of_row(const Block& block, int row) { return in_register(block.memory + START + row * 16); }
  static WF void post(u32 row, int warp, float largest) { shared_at<float>(row + warp / 4 * Block::ROWS * 16 + warp % 4 * 4) = largest; }
  template <int WARPS> static WF float unscale(u32 row) {
    float largest = 0;
    WF_UNROLLED(half, (WARPS + 3) / 4) {
      const float4 found = shared_at<float4>(row + half * Block::ROWS * 16);
      const float most = fmaxf(fmaxf(found.x, found.y), fmaxf(found.z, found.w));
      largest = half == 0 ? most : fmaxf(largest, most);
    }
    return unscale_for(largest);
  }
};

// For an operand that stays in its block. The warps agree on the scales while it is still in their registers.
template <class Block, int START> struct ScalesBeforeSending {
  using Largest = LargestOfRows<Block, START>;
  const Block& block;
  u32 own_row;
  WF ScalesBeforeSending(const Block& block) : block(block), own_row(Largest::of_row(block, block.own_row)) {}

  WF void measure(Lanes<Block::LANES> magnitude) const {
    magnitude = across_warp<Max, 4>(magnitude);
    if (lane() < 4 && block.is_owner()) WF_UNROLLED(j, Block::LANES) {
      Largest::post(own_row + Rows<Block::LANES>::offset(j) * 16, block.own_octet(), magnitude.at[j]);
    }
  }

  // Notes the scales in the tile that is about to be sent, and returns what turns the thread's values into bounded ones.
  template <class Tile> WF Lanes<Block::LANES> settle(Tile tile) const {
    Lanes<Block::LANES> unscale, scale;
    WF_UNROLLED(j, Block::LANES) unscale.at[j] = Largest::template unscale<Block::OCTETS>(own_row + Rows<Block::LANES>::offset(j) * 16);
    WF_UNROLLED(j, Block::LANES) {
      if (lane() < 4 && block.is_owner() && block.own_octet() == 0) shared_at<float>(tile.start + 4 * (block.own_row + Rows<Block::LANES>::offset(j))) = unscale.at[j];
      scale.at[j] = inverse(unscale.at[j]) * (1 / BOUNDED_SCALE);
    }
    return scale;
  }
  template <class Tile> static WF Tile scaled(Tile tile) { return {tile.start, tile.own_piece, true}; }
};

// For an operand from several blocks. It arrives in f32, and each block rewrites it in two parts. Eight numbers of a row
// take the same bytes in both formats, so a thread converts them where they are. A row has OCTETS of them.
template <class Block, int OCTETS, int START> struct ScalesOnArrival {
  using Largest = LargestOfRows<Block, START>;
  using Arrived = Tile<Whole, Block::ROWS>;
  using Split = Tile<SplitF16, Block::ROWS>;
  // A warp takes COUNT rows of several octets, which lie in different banks.
  static constexpr int COUNT = least(Block::ROWS, 8), AT_ONCE = 32 / COUNT * Block::WARPS, ROUNDS = (OCTETS + AT_ONCE - 1) / AT_ONCE;
  const Block& block;
  u32 own_octet, own_piece, own_row;
  WF ScalesOnArrival(const Block& block)
      : block(block), own_octet((block.warp * 32 + lane()) / COUNT), own_piece(in_register(own_octet * Split::SLICE + lane() % COUNT * 16)),
        own_row(Largest::of_row(block, lane() % COUNT)) {}

  // The thread's octets of the COUNT rows from `first` on are loaded together, since the compiler cannot tell that they do
  // not overlap what is stored. One that lies past the end is zeros.
  static constexpr int TOGETHER = least(ROUNDS, 4), TURNS = (ROUNDS + TOGETHER - 1) / TOGETHER;
  WF bool exists(int round) const { return (round + 1) * AT_ONCE <= OCTETS || (int)own_octet < OCTETS - round * AT_ONCE; }
  WF u32 address(Arrived tile, int first, int round) const { return tile.start + own_piece + round * AT_ONCE * Split::SLICE + first * 16; }
  WF Octet load(Arrived tile, int first, int round) const {
    if (round >= ROUNDS || !exists(round)) return {};
    const float4 low = shared_at<float4>(address(tile, first, round)), high = shared_at<float4>(address(tile, first, round) + Split::PLANE);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  WF void find_largest(Arrived tile) const {
    Lanes<Block::ROWS / COUNT> largest(0);
    WF_UNROLLED(n, Block::ROWS / COUNT) WF_UNROLLED(round, ROUNDS) largest.at[n] = fmaxf(largest.at[n], load(tile, n * COUNT, round).largest());
    if constexpr (COUNT == 1) largest.at[0] = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest.at[0])));
    else largest = across_warp<Max, COUNT>(largest);
    if (lane() < COUNT) WF_UNROLLED(n, Block::ROWS / COUNT) Largest::post(own_row + n * COUNT * 16, block.warp, largest.at[n]);
  }

  WF Split rescale(Arrived tile) const {
    const Split split = block.template tile_at<SplitF16>(tile.start - block.memory - Split::HEADER, true);
    WF_UNROLLED(n, Block::ROWS / COUNT) {
      const float unscale = Largest::template unscale<Block::WARPS>(own_row + n * COUNT * 16);
      WF_UNROLLED(turn, TURNS) {
        Octet x[TOGETHER];
        WF_UNROLLED(i, TOGETHER) x[i] = load(tile, n * COUNT, turn * TOGETHER + i);
        WF_UNROLLED(i, least(TOGETHER, ROUNDS - turn * TOGETHER)) WF_UNROLLED(part, 2) {
          const uint4 piece = x[i].template piece<SplitF16>(part, inverse(unscale));
          if (exists(turn * TOGETHER + i)) shared_at<uint4>(address(tile, n * COUNT, turn * TOGETHER + i) + part * Split::PLANE) = piece;
        }
      }
      if (own_octet == 0) shared_at<float>(split.start + 4 * (n * COUNT + lane() % COUNT)) = unscale;
    }
    return split;
  }
};
