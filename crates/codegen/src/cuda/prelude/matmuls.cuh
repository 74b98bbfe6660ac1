// Packing weights, filling tiles, and the matmul of the two.

extern __shared__ __align__(128) char shared[];

// One column of a matrix that may be block-diagonal. Columns past the edge are zero.
struct Column {
  const float* top;
  int stride, first, depth;
  WF float operator[](int k) const { return k >= first && k < first + depth ? top[(Index)k * stride] : 0; }
};
template <int BLOCKS, int K, int COLUMNS> WF Column column(const float* matrix, int index, int skipped = 0) {
  return {matrix + index % COLUMNS + (Index)skipped * COLUMNS, COLUMNS, index / COLUMNS * K - skipped, index < BLOCKS * COLUMNS ? K : 0};
}

// The weights of WARPS warps, one or a warpgroup, are [step][pair of gates][2] fragments, then [pair of gates] scales.
// One warp's fragment has each lane's four words together. A warpgroup's is laid out as a tile of 64 rows.
// If FOLDED, the last gate has no partner, and one fragment for each step. On tensor cores its two halves stand for two gates.
template <class Format_, int GATES_, int K_, int WARPS_, bool FOLDED_> struct Packing {
  static constexpr bool FOLDED = FOLDED_;
  using Format = Format_;
  static constexpr int GATES = GATES_, K = K_, WARPS = WARPS_, PAIRS = (GATES + 1) / 2;
  static constexpr int STEP = 32 / Format::PARTS, STEPS = (K + STEP - 1) / STEP;
  static constexpr int PER_STEP = 2 * PAIRS - FOLDED, FRAGMENTS = STEPS * PER_STEP;
  static WF constexpr bool is_folded(int pair) { return FOLDED && pair == PAIRS - 1; }
  template <class T> static WF T* of_warps(T* packed, Index warp) { return packed + warp / WARPS * (FRAGMENTS + PAIRS) * WARPS * 32; }
  static WF int word_at(int warp, int index) { return WARPS == 1 ? lane() * 4 + index : index / 2 * 256 + (warp % 4 * 2 + index % 2) * 32 + lane(); }

  static WF uint4 load(const uint4* fragment, Index warp) {
    const auto word = [&](int index) { return __ldg((const u32*)fragment + word_at(warp, index)); };
    return WARPS == 1 ? __ldg(fragment + lane()) : make_uint4(word(0), word(1), word(2), word(3));
  }
  static WF float unscale(const uint4* packed, Index warp, int gate) {
    return ((const float*)(of_warps(packed, warp) + (FRAGMENTS + gate / 2) * WARPS * 32))[word_at(warp, gate % 2)];
  }

  template <class Weight> static WF u32 word(int half, int index, Weight weight) {
    const int quarter = lane() % 4, gate = index % 2, side = index / 2;
    if constexpr (!Format::TENSOR_CORES) {
      return Format::word(weight(half, quarter * 4 + index));
    } else if constexpr (Format::PAIRED) {
      const int k = (Format::PARTS == 1 ? half * 16 : 0) + side * 8 + quarter * 2;
      return Format::pair(half, weight(gate, k), weight(gate, k + 1));
    } else {
      return Format::word(weight(gate, half * 8 + side * 4 + quarter));
    }
  }

  // Weights that are being trained are packed for every call. So the block's warps take turns along the sum, and each has
  // several loads under way.
  template <int PACKERS, class Source> static WF void pack(uint4* packed, Index warp, int pair, const Source (&columns)[GATES]) {
    const int packer = threadIdx.x / 32;
    const auto put = [&](int fragment, int index, u32 word) { ((u32*)(of_warps(packed, warp) + fragment * WARPS * 32))[word_at(warp, index)] = word; };
    const bool folds = is_folded(pair);
    Source both[2] = {};
    WF_UNROLLED(gate, GATES) if (gate / 2 == pair) both[gate % 2] = columns[gate];
    if (folds) both[1] = both[0];
    float unscale[2] = {1, 1};
    if constexpr (Format::SCALED) {
      __shared__ float found[2][8][PACKERS];
      Lanes<2> largest(0);
#pragma unroll 4
      for (int k = packer * 4 + lane() % 4; k < K; k += 4 * PACKERS) WF_UNROLLED(gate, 2) largest.at[gate] = fmaxf(largest.at[gate], fabsf(both[gate][k]));
      WF_UNROLLED(gate, 2) {
        for (int lanes = 1; lanes < 4; lanes *= 2) largest.at[gate] = fmaxf(largest.at[gate], swapped(largest.at[gate], lanes));
        if (lane() % 4 == 0) found[gate][lane() / 4][packer] = largest.at[gate];
      }
      __syncthreads();
      WF_UNROLLED(gate, 2) {
        for (float other : found[gate][lane() / 4]) largest.at[gate] = fmaxf(largest.at[gate], other);
        unscale[gate] = unscale_for(largest.at[gate]);
      }
    }
    if (packer == 0) WF_UNROLLED(gate, 2) put(FRAGMENTS + pair, gate, __float_as_uint(unscale[gate]));
#pragma unroll 2
    for (int i = packer * (1 + folds); i < 2 * STEPS; i += PACKERS * (1 + folds)) {
      const auto weight = [&](int gate, int k) { return (gate ? both[1] : both[0])[i / 2 * STEP + k] * inverse(gate ? unscale[1] : unscale[0]); };
      u32 words[4];
      WF_UNROLLED(index, 4) words[index] = word(folds && Format::TENSOR_CORES ? index % 2 : i % 2, index, weight);
      WF_UNROLLED(index, 4) put(i / 2 * PER_STEP + 2 * pair + i % 2, index, words[index]);
    }
  }
};

// Eight neighbouring values of a row.
struct Octet {
  float at[8] = {};
  // Those from `valid` on are zero.
  template <bool ALIGNED> static WF Octet load(const float* source, int valid) {
    Octet x;
    WF_UNROLLED(i, 8) {
      if (i >= valid) continue;
      if constexpr (!ALIGNED) {
        x.at[i] = source[i];
      } else if (i % 4 == 0) {
        const float4 four = *(const float4*)(source + i);
        x.at[i] = four.x, x.at[i + 1] = four.y, x.at[i + 2] = four.z, x.at[i + 3] = four.w;
      }
    }
    return x;
  }
  // Rows of 16-bit numbers have whole octets.
  template <bool, class Narrow> static WF Octet load(const Narrow* source, int valid) {
    const uint4 piece = valid > 0 ? *(const uint4*)source : make_uint4(0, 0, 0, 0);
    const u32 words[4] = {piece.x, piece.y, piece.z, piece.w};
    Octet x;
    WF_UNROLLED(i, 8) x.at[i] = Narrow{(unsigned short)(words[i / 2] >> i % 2 * 16)};
    return x;
  }
  WF float largest() const {
    const auto of_two = [&](int i) { return fmaxf(fabsf(at[i]), fabsf(at[i + 1])); };
    return fmaxf(fmaxf(of_two(0), of_two(2)), fmaxf(of_two(4), of_two(6)));
  }
  template <class Format> WF uint4 piece(int part, float scale) const {
    const auto word = [&](int i) {
      if constexpr (Format::PAIRED) return Format::pair(part, at[2 * i] * scale, at[2 * i + 1] * scale);
      else return Format::word(at[part * 4 + i]);
    };
    return make_uint4(word(0), word(1), word(2), word(3));
  }
};

// ROWS rows of an operand in shared memory, after the scale of each row. PADDING bytes follow each plane.
template <class Format_, int ROWS_, int PADDING = 0> struct Tile {
  using Format = Format_;
  static constexpr int ROWS = ROWS_, LANES = ROWS == 1 ? 1 : ROWS / 4, PLANE = ROWS * 16 + PADDING;
  static constexpr int HEADER = Format::SCALED ? (ROWS + 31) / 32 * 128 : 0, SLICE = Format::PARTS * PLANE;
  // Addresses in shared memory: of the tile, and of the first piece that the lane multiplies by.
  u32 start, own_piece;
  bool has_row_scales;
  // An instruction takes two planes of the same part, which are loaded into neighbouring registers.
  static constexpr bool IS_SPLIT = Format::PAIRED && Format::PARTS == 2;
  static WF int piece_offset() {
    const int plane = IS_SPLIT ? lane() / 8 % 2 * 2 + lane() / 16 : lane() / 8;
    // The instruction takes eight rows, so a single one is given eight times.
    return Format::TENSOR_CORES ? plane * PLANE + lane() % least(ROWS, 8) * 16 : lane() % 4 * 16;
  }
  static WF int row(int j) { return ROWS == 1 ? 0 : lane() % 4 * 2 + Rows<LANES>::offset(j); }

  // A warp converts COUNT rows from `first` on. Of each row's WIDTH values, those from `valid` on become zero.
  template <int COUNT, int WIDTH, bool ALIGNED, class At> WF void fill(int first, At at, int valid = WIDTH) const {
    constexpr int OCTETS = (WIDTH + 7) / 8, AT_ONCE = 32 / COUNT, ROUNDS = (OCTETS + AT_ONCE - 1) / AT_ONCE;
    const int own_row = first + lane() % COUNT, own_octet = lane() / COUNT;
    const auto* const source = at(own_row) + own_octet * 8;
    Octet x[ROUNDS];
    WF_UNROLLED(round, ROUNDS) x[round] = Octet::load<ALIGNED>(source + round * AT_ONCE * 8, valid - (own_octet + round * AT_ONCE) * 8);
    float scale = 1;
    if constexpr (Format::SCALED) {
      Lanes<1> largest(0);
      WF_UNROLLED(round, ROUNDS) largest.at[0] = fmaxf(largest.at[0], x[round].largest());
      const float unscale = unscale_for(across_warp<Max, COUNT>(largest).at[0]);
      if (own_octet == 0) shared_at<float>(start + 4 * own_row) = unscale;
      scale = inverse(unscale);
    }
    WF_UNROLLED(round, ROUNDS) WF_UNROLLED(part, Format::PARTS) {
      const int octet = own_octet + round * AT_ONCE;
      if (octet < OCTETS) shared_at<uint4>(start + HEADER + octet * SLICE + part * PLANE + own_row * 16) = x[round].template piece<Format>(part, scale);
    }
  }

  // Turns a warp's 8 units of a value into the words of an octet. `put` gets each with its distance from `own_word`.
  // Of a single row, only some lanes have words. `put` drops the others', since a branch around all of this would be slow.
  static WF bool has_words() { return ROWS > 1 || (Format::PAIRED ? lane() < 4 : lane() % 4 == 0); }
  static WF int own_word() { return Format::PAIRED ? lane() : (lane() / 16 * ROWS + row(0)) * 4 + lane() / 4 % 4; }
  template <int N, class Put> static WF void encode(Lanes<N> x, Put put) {
    if constexpr (Format::PAIRED) {
      constexpr float SCALE = Format::SCALED ? BOUNDED_SCALE : 1;
      WF_UNROLLED(n, (N + 1) / 2) WF_UNROLLED(part, Format::PARTS) {
        u32 word = Format::pair(part, x.at[2 * n] * SCALE, x.at[(2 * n + 1) % N] * SCALE);
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
        put(part * ROWS * 4 + n * 32, word);
      }
    } else {
      WF_UNROLLED(j, N) put(Rows<N>::offset(j) * 4, Format::word(x.at[j]));
    }
  }
};

// A column of a matmul. Without tensor cores it is the sum of four lanes' partial sums, which another matmul can add to.
template <int N> struct Gate : Lanes<N> {
  float partial_sum;
  WF Gate() : Lanes<N>(0), partial_sum(0) {}
  WF Gate(Lanes<N> x) : Lanes<N>(x), partial_sum(lane() % 4 == 0 ? x.at[0] : 0) {}
};
template <int GATES, int N> struct Gates {
  Gate<N> gate[GATES];
  WF Gate<N> operator[](int index) const { return gate[index]; }
};

// `start` plus a tile times STEPS steps of weights. `fragment(i)` is the lane's part of the i-th.
// RIVALS warps take turns on one tensor core.
template <class Packed, int STEPS, int RIVALS, class Tile, class Fragment>
WF Gates<Packed::GATES, Tile::LANES> multiply(Tile tile, Fragment fragment, Gates<Packed::GATES, Tile::LANES> start = {}) {
  using Format = typename Packed::Format;
  constexpr int GROUPS = (Tile::ROWS + 7) / 8, PAIRS = Packed::PAIRS;
  // With few sums a tensor core waits for its own results, so each is then split in two.
  constexpr bool ARE_FEW = GROUPS * PAIRS * RIVALS <= (STEPS <= 4 ? 4 : 3);
  constexpr bool TWO_SUMS = Format::TENSOR_CORES && (Format::EXTRA != 1 || Packed::FOLDED || (ARE_FEW && STEPS > 1));
  // A split format adds to its second sums twice in a step, so it may need yet more: one set for odd steps, one for even.
  constexpr int SETS = Format::EXTRA != 1 && GROUPS * PAIRS * RIVALS <= 2 && STEPS > 2 ? 2 : 1;
  float sum[SETS][GROUPS][PAIRS][4] = {}, extra[SETS][GROUPS][PAIRS][4] = {};
  WF_UNROLLED(g, Packed::GATES) WF_UNROLLED(j, Tile::LANES) {
    sum[0][j / 2][g / 2][g % 2 * 2 + j % 2] = Format::TENSOR_CORES ? start[g].at[j] : start[g].partial_sum;
  }
  WF_UNROLLED(step, STEPS) {
    uint4 a[Packed::PER_STEP];
    WF_UNROLLED(i, Packed::PER_STEP) a[i] = fragment(step * Packed::PER_STEP + i);
    WF_UNROLLED(n, GROUPS) {
      const u32 planes = tile.own_piece + Tile::HEADER + step * 4 * Tile::PLANE + n * 128;
      const uint4 b = Format::TENSOR_CORES ? load_matrices(planes) : load_piece(planes);
      WF_UNROLLED(p, PAIRS) {
        float(&first)[4] = sum[step % SETS][n][p], (&second)[4] = TWO_SUMS ? extra[step % SETS][n][p] : first;
        if constexpr (Packed::FOLDED) if (Packed::is_folded(p)) {
          Format::multiply_folded(first, second, a[2 * p], b);
          continue;
        }
        Format::multiply(first, second, a[2 * p], a[(2 * p + 1) % Packed::PER_STEP], b);
      }
    }
  }
  Gates<Packed::GATES, Tile::LANES> result;
  WF_UNROLLED(g, Packed::GATES) WF_UNROLLED(j, Tile::LANES) {
    const auto of = [&](const float (&sums)[SETS][GROUPS][PAIRS][4], int gate) {
      const int at = gate % 2 * 2 + j % 2;
      return SETS == 1 ? sums[0][j / 2][g / 2][at] : sums[0][j / 2][g / 2][at] + sums[SETS - 1][j / 2][g / 2][at];
    };
    float total = of(sum, g);
    // In place of a second gate, a folded one has the second half of each step, or the remainders of its weights.
    const float rest = !Packed::is_folded(g / 2) ? of(extra, g) : Format::PARTS == 1 ? of(extra, 1) : of(extra, 0) + of(sum, 1);
    if constexpr (TWO_SUMS) total = fmaf(rest, Format::EXTRA, total);
    if constexpr (!Format::TENSOR_CORES) {
      result.gate[g].partial_sum = total += sum[0][0][g / 2][g % 2 * 2 + 1];
      total += swapped(total, 1);
      total += swapped(total, 2);
    }
    result.gate[g].at[j] = total;
  }
  return result;
}
