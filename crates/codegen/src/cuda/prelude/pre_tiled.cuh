// Pre-tiled operands lie in global memory as their tiles will on chip, so that a bulk copy can bring one in unchanged.

// The tiles of all rows at one point. A row has WIDTH values, and zeros up to PADDED that are never written.
template <class Format, int ROWS, int WIDTH, int PADDED> struct PreTiled {
  using Tile = Tile<Format, ROWS>;
  static constexpr int BYTES = Tile::HEADER + PADDED / 8 * Tile::SLICE;
  char* start;
  WF PreTiled(char* all, Index point, Index rows) : start(all + point * ((rows + ROWS - 1) / ROWS) * BYTES) {}
  WF char* tile(Index row) const { return start + row / ROWS * BYTES; }
  WF float* unscale(Index row) const { return (float*)tile(row) + row % ROWS; }
  WF char* piece(Index row, int octet) const { return tile(row) + Tile::HEADER + octet * Tile::SLICE + row % ROWS * 16; }

  // A block of WARPS warps converts eight rows, each with a scale of its own.
  template <int WARPS, bool ALIGNED, class At> WF void convert(Index first, Index rows, At at) const {
    constexpr int OCTETS = (WIDTH + 7) / 8, AT_ONCE = WARPS * 4;
    const Index row = least(first + lane() % 8, rows - 1);
    const auto* const source = at(row);
    float scale = 1;
    if constexpr (Format::SCALED) {
      __shared__ float of_warps[WARPS][8];
      Lanes<1> largest(0);
#pragma unroll 4
      for (int octet = threadIdx.x / 8; octet < OCTETS; octet += AT_ONCE) {
        largest.at[0] = fmaxf(largest.at[0], Octet::load<ALIGNED>(source + octet * 8, WIDTH - octet * 8).largest());
      }
      largest = across_warp<Max, 8>(largest);
      if (lane() < 8) of_warps[threadIdx.x / 32][lane()] = largest.at[0];
      __syncthreads();
      WF_UNROLLED(warp, WARPS) largest.at[0] = fmaxf(largest.at[0], of_warps[warp][lane() % 8]);
      if (threadIdx.x < 8) *unscale(row) = unscale_for(largest.at[0]);
      scale = inverse(unscale_for(largest.at[0]));
    }
#pragma unroll 4
    for (int octet = threadIdx.x / 8; octet < OCTETS; octet += AT_ONCE) {
      const Octet x = Octet::load<ALIGNED>(source + octet * 8, WIDTH - octet * 8);
      WF_UNROLLED(part, Format::PARTS) *(uint4*)(piece(row, octet) + part * Tile::PLANE) = x.piece<Format>(part, scale);
    }
  }

  // Stores a column of a bounded value. The rows of one thread lie in one tile.
  template <int N> WF void store(Rows<N> rows, int column, bool in_row, Lanes<N> x) const {
    constexpr float SCALE = Format::SCALED ? BOUNDED_SCALE : 1;
    char* const first = piece(rows.first, column / 8) + column % 8 * 2;
    WF_UNROLLED(j, N) if (in_row && rows.offset(j) < rows.stored) {
      WF_UNROLLED(part, Format::PARTS) {
        *(unsigned short*)(first + part * Tile::PLANE + rows.offset(j) * 16) = Format::pair(part, x.at[j] * SCALE, 0);
      }
      if (Format::SCALED && column == 0) unscale(rows.first)[rows.offset(j)] = 1 / SCALE;
    }
  }
};
