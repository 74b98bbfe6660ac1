// Matmuls that are spread over the blocks of a persistent kernel.

// How one dimension of a product is divided: among blocks, each block's share into passes, and each pass among warps.
template <int BLOCKS_, int PASSES_, int WARPS_> struct Division {
  static constexpr int BLOCKS = BLOCKS_, PASSES = PASSES_, WARPS = WARPS_, SHARES = BLOCKS * PASSES * WARPS;
  static WF int share(int block, int pass, int warp) { return (block * PASSES + pass) * WARPS + warp; }
};

// One of the matrices that lie above each other in a product, with the rows of each of its diagonal blocks.
struct Factor {
  const float* matrix;
  int depth;
};
// One column of those, without its first rows.
template <int COUNT> struct StackedColumn {
  Factor factors[COUNT];
  int stride, skipped;
  WF float operator[](int k) const {
    float weight = 0;
    k += skipped;
    WF_UNROLLED(i, COUNT) {
      if (k >= 0 && k < factors[i].depth) weight = factors[i].matrix[Index(k) * stride];
      k -= factors[i].depth;
    }
    return weight;
  }
};

// The registers that weights stream through, and the scales of their columns. The products of a phase share them, since a block has only one.
struct StreamedWeights {
  uint4 spans[2][8] = {};
  float unscale[4] = {};
};
WF uint4 stream_fragment(const uint4* from) {
  uint4 r;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(from));
  return r;
}

// A block's share of a matmul that is spread over many. Each warp multiplies a tile of the operand by a panel of weights,
// whose first HELD steps stay in shared memory. The others stream through registers in spans of SPAN steps, two of which
// are always on their way. A thread's gates are neighbouring columns.
template <class Packed, int TILE_ROWS, int FILLED_ROWS, int PADDING, int HELD, int SPAN, int HEADS, class RowsOf, class ColumnsOf, class DepthOf>
struct SpreadProduct {
  using Operand = Tile<typename Packed::Format, TILE_ROWS, PADDING>;
  using Sums = Gates<Packed::GATES, Operand::LANES>;
  static constexpr int GATES = Packed::GATES, STEP_FRAGMENTS = 2 * Packed::PAIRS, WIDTH = ColumnsOf::SHARES * 8 * GATES;
  static constexpr int TILE_BYTES = Operand::HEADER + Packed::STEPS * 4 * Operand::PLANE, TILES = RowsOf::WARPS * DepthOf::WARPS;
  static constexpr int SLICE_WARPS = RowsOf::WARPS * ColumnsOf::WARPS, HELD_PIECES = HELD * STEP_FRAGMENTS * 32;
  static constexpr int SPANS = (Packed::STEPS - HELD) / SPAN, SPAN_FRAGMENTS = SPAN * STEP_FRAGMENTS;
  static constexpr int RIVALS = (SLICE_WARPS * DepthOf::WARPS + 3) / 4;
  const uint4* packed;
  uint4* held;
  int block;

  WF int column_block() const { return block % ColumnsOf::BLOCKS; }
  WF int k_block() const { return block / ColumnsOf::BLOCKS % DepthOf::BLOCKS; }
  WF int row_block() const { return block / (ColumnsOf::BLOCKS * DepthOf::BLOCKS) % RowsOf::BLOCKS; }
  WF int head() const { return HEADS == 1 ? 0 : block / (ColumnsOf::BLOCKS * DepthOf::BLOCKS * RowsOf::BLOCKS); }
  // Of a block's panels, those of one share of the columns are neighbours.
  WF int panel_number(int own) const {
    const int column_share = ColumnsOf::share(column_block(), 0, 0) + own / DepthOf::WARPS;
    return (head() * ColumnsOf::SHARES + column_share) * DepthOf::SHARES + DepthOf::share(k_block(), 0, own % DepthOf::WARPS);
  }

  static WF int own_panel(int warp, int pass) { return (pass * ColumnsOf::WARPS + warp % ColumnsOf::WARPS) * DepthOf::WARPS + warp / SLICE_WARPS; }

  // A block packs one pair of gates of a panel, of matrices with COLUMNS in each head.
  template <int PACKERS, int COLUMNS, int COUNT> static WF void pack_panel(uint4* packed, const Factor (&factors)[COUNT]) {
    const int panel = blockIdx.x / Packed::PAIRS, share = panel / DepthOf::SHARES % ColumnsOf::SHARES, own_head = panel / DepthOf::SHARES / ColumnsOf::SHARES;
    StackedColumn<COUNT> columns[GATES];
    WF_UNROLLED(gate, GATES) {
      const int at = (share * 8 + lane() / 4) * GATES + gate;
      WF_UNROLLED(i, COUNT) columns[gate].factors[i] = {factors[i].matrix + Index(own_head) * factors[i].depth * COLUMNS + at, at < COLUMNS ? factors[i].depth : 0};
      columns[gate].stride = COLUMNS, columns[gate].skipped = panel % DepthOf::SHARES * Packed::K;
    }
    Packed::template pack<PACKERS>(packed, panel, blockIdx.x % Packed::PAIRS, columns);
  }

  // Starts copying the weights that stay.
  WF void fetch_weights() const {
    if constexpr (HELD > 0) {
      WF_STRIDED(piece, threadIdx.x, ColumnsOf::PASSES * ColumnsOf::WARPS * DepthOf::WARPS * HELD_PIECES, BLOCK_THREADS) {
        fetch<16>(held + piece, Packed::of_warps(packed, panel_number(piece / HELD_PIECES)) + piece % HELD_PIECES);
      }
    }
  }

  // Converts the block's rows of one pass, as far as the operand has them. Each head has TERMS numbers of a row, and room
  // for PITCH. A lane takes four neighbours at a time, which are half of a piece of each part.
  template <int TERMS, int PITCH, class In> WF void fill_tiles(In operand, int rows, u32 tiles, int thread, int pass, SpinLimit limit) const {
    using Format = typename Packed::Format;
    constexpr int FILLS = TILE_ROWS / FILLED_ROWS, AT_ONCE = 128 / FILLED_ROWS, ROUNDS = (Packed::K + AT_ONCE - 1) / AT_ONCE;
    const int own_k = thread % 32 / (2 * FILLED_ROWS) * 8 + thread % 2 * 4;
    WF_STRIDED(unit, thread / 32, TILES * FILLS, BLOCK_THREADS / 32) {
      const int tile = unit / FILLS, tile_row = unit % FILLS * FILLED_ROWS + thread / 2 % FILLED_ROWS;
      const int row = RowsOf::share(row_block(), pass, tile % RowsOf::WARPS) * TILE_ROWS + tile_row;
      const int first = DepthOf::share(k_block(), 0, tile / RowsOf::WARPS) * Packed::K;
      const int valid = row < rows ? least(Packed::K, TERMS - first) - own_k : 0;
      const float* const source = operand.first + (Index(row) * HEADS + head()) * PITCH + first + own_k;
      float x[ROUNDS][4];
      WF_UNTIL_ARRIVED(attempt, limit) {
        // What does not exist is a zero that has arrived.
        const u32 zero = operand.mark.on(0);
        uint4 got[ROUNDS];
        WF_UNROLLED(round, ROUNDS) got[round] = round * AT_ONCE < valid ? Attempt::words_at(source + round * AT_ONCE) : make_uint4(zero, zero, zero, zero);
        WF_UNROLLED(round, ROUNDS) {
          const u32 words[4] = {got[round].x, got[round].y, got[round].z, got[round].w};
          WF_UNROLLED(i, 4) x[round][i] = attempt.unmarked(TERMS % 4 == 0 || round * AT_ONCE + i < valid ? words[i] : zero, operand.mark);
        }
      }
      const u32 start = tiles + tile * TILE_BYTES;
      float scale = 1;
      if constexpr (Format::SCALED) {
        float largest = 0;
        WF_UNROLLED(round, ROUNDS) WF_UNROLLED(i, 4) largest = fmaxf(largest, fabsf(x[round][i]));
        const float unscale = unscale_for(among_lanes<Max, 16 / FILLED_ROWS, 2 * FILLED_ROWS>(among_lanes<Max, 2, 1>(largest)));
        if (own_k == 0) shared_at<float>(start + 4 * tile_row) = unscale;
        scale = inverse(unscale);
      }
      const u32 own = start + Operand::HEADER + own_k / 8 * Operand::SLICE + tile_row * 16 + thread % 2 * 8;
      WF_UNROLLED(round, ROUNDS) if (Packed::K % AT_ONCE == 0 || round * AT_ONCE + own_k < Packed::K) WF_UNROLLED(part, Format::PARTS) {
        const auto pair = [&](int i) { return Format::pair(part, x[round][i] * scale, x[round][i + 1] * scale); };
        shared_at<uint2>(own + round * AT_ONCE / 8 * Operand::SLICE + part * Operand::PLANE) = make_uint2(pair(0), pair(2));
      }
    }
  }

  WF void stream_span(uint4 (&to)[8], int own, int span) const {
    const uint4* const first = Packed::of_warps(packed, panel_number(own)) + HELD_PIECES + span * SPAN_FRAGMENTS * 32 + lane();
    if (span < SPANS) WF_UNROLLED(i, SPAN_FRAGMENTS) to[i] = stream_fragment(first + i * 32);
  }
  // This need not wait for the operand.
  WF void start_streaming(int thread, StreamedWeights& streamed, int pass = 0) const {
    if (thread / 32 >= SLICE_WARPS * DepthOf::WARPS) return;
    const int own = own_panel(thread / 32, pass);
    if constexpr (Packed::Format::SCALED) {
      WF_UNROLLED(pair, Packed::PAIRS) {
        const uint4 scales = stream_fragment(Packed::of_warps(packed, panel_number(own)) + (Packed::FRAGMENTS + pair) * 32 + lane());
        streamed.unscale[2 * pair] = __uint_as_float(scales.x), streamed.unscale[2 * pair + 1] = __uint_as_float(scales.y);
      }
    }
    WF_UNROLLED(span, 2) stream_span(streamed.spans[span], own, span);
  }

  // A tile times one of the block's panels.
  WF Sums times_panel(u32 tile, int own, StreamedWeights& streamed) const {
    Sums sums;
    const auto from = [&](int step) { return Operand{tile, tile + Operand::piece_offset() + step * 4 * Operand::PLANE}; };
    const auto take_two_spans = [&](int first) __attribute__((always_inline)) {
      WF_UNROLLED(side, 2) if (first + side < SPANS) {
        sums = multiply<Packed, SPAN, RIVALS>(from(HELD + (first + side) * SPAN), [&](int i) { return streamed.spans[side][i]; }, sums);
        stream_span(streamed.spans[side], own, first + side + 2);
      }
    };
    take_two_spans(0);
    const uint4* const near = held + own * HELD_PIECES + lane();
    WF_ROLLED(eight, HELD / 8) sums = multiply<Packed, 8, RIVALS>(from(eight * 8), [&](int i) { return near[(eight * 8 * STEP_FRAGMENTS + i) * 32]; }, sums);
    if constexpr (HELD % 8 > 0) sums = multiply<Packed, HELD % 8, RIVALS>(from(HELD / 8 * 8), [&](int i) { return near[(HELD / 8 * 8 * STEP_FRAGMENTS + i) * 32]; }, sums);
    WF_STRIDED(first, 2, SPANS, 2) take_two_spans(first);
    if constexpr (Packed::Format::SCALED) {
      WF_UNROLLED(j, Operand::LANES) {
        const float of_row = shared_at<float>(tile + 4 * Operand::row(j));
        WF_UNROLLED(gate, GATES) sums.gate[gate].at[j] = sums.gate[gate].at[j] * streamed.unscale[gate] * of_row;
      }
    }
    return sums;
  }

  // The warps of the first K slice get the sums of the others, in their order.
  static WF void add_k_slices(Sums& sums, float4* meeting, int warp) {
    constexpr int FOURS = GATES * Operand::LANES / 4;
    const auto sum = [&](int four, int i) -> float& { return sums.gate[(four * 4 + i) % GATES].at[(four * 4 + i) / GATES]; };
    float4* const own = meeting + warp * FOURS * 32 + lane();
    if (warp >= SLICE_WARPS && warp < SLICE_WARPS * DepthOf::WARPS) {
      WF_UNROLLED(four, FOURS) own[four * 32] = make_float4(sum(four, 0), sum(four, 1), sum(four, 2), sum(four, 3));
    }
    __syncthreads();
    if (warp < SLICE_WARPS) WF_UNROLLED(slice, DepthOf::WARPS - 1) WF_UNROLLED(four, FOURS) {
      const float4 other = own[((slice + 1) * SLICE_WARPS * FOURS + four) * 32];
      sum(four, 0) += other.x, sum(four, 1) += other.y, sum(four, 2) += other.z, sum(four, 3) += other.w;
    }
    if constexpr (ColumnsOf::PASSES > 1) __syncthreads();
  }

  // The result is [K slice][row][head][WIDTH]. Streaming must have started.
  template <int TERMS, int PITCH, class In, class Out>
  WF void spread_matmul(In operand, int rows, Out result, char* spare, int thread, StreamedWeights& streamed, SpinLimit limit) const {
    const int warp = thread / 32, k_warp = warp / SLICE_WARPS, row_warp = warp / ColumnsOf::WARPS % RowsOf::WARPS;
    const u32 tiles = shared_address(spare);
    WF_ROLLED(row_pass, RowsOf::PASSES) {
      if (row_pass > 0) __syncthreads();
      fill_tiles<TERMS, PITCH>(operand, rows, tiles, thread, row_pass, limit);
      __syncthreads();
      WF_ROLLED(pass, ColumnsOf::PASSES) {
        const int own_share = pass * ColumnsOf::WARPS + warp % ColumnsOf::WARPS;
        Sums sums;
        if (k_warp < DepthOf::WARPS) sums = times_panel(tiles + (k_warp * RowsOf::WARPS + row_warp) * TILE_BYTES, own_panel(warp, pass), streamed);
        if (pass + 1 < ColumnsOf::PASSES || row_pass + 1 < RowsOf::PASSES) start_streaming(thread, streamed, (pass + 1) % ColumnsOf::PASSES);
        if constexpr (DepthOf::WARPS > 1) add_k_slices(sums, (float4*)(spare + TILES * TILE_BYTES), warp);
        if (k_warp > 0) continue;
        const Index first_row = (k_block() * RowsOf::SHARES + RowsOf::share(row_block(), row_pass, row_warp)) * TILE_ROWS;
        float* const own = result.first + (first_row * HEADS + head()) * WIDTH + ((ColumnsOf::share(column_block(), 0, 0) + own_share) * 8 + lane() / 4) * GATES;
        WF_UNROLLED(j, Operand::LANES) {
          float* const to = own + Index(Operand::row(j)) * HEADS * WIDTH;
          u32 words[4];
          WF_UNROLLED(gate, GATES) words[gate] = result.mark.on(sums.gate[gate].at[j]);
          if constexpr (GATES == 2) asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
          else asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
        }
      }
    }
  }
};
