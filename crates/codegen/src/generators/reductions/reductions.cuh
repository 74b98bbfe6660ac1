// Sums over many rows, by blocks of 256 threads. `counts(term)` says whether a term is one of them.

// A row in memory, of floats or of 16-bit numbers.
struct Row {
  const void* start;
  bool is_narrow;
  WF Row(const float* start) : start(start), is_narrow(false) {}
  WF Row(const F16* start) : start(start), is_narrow(true) {}
  WF Row(const Bf16* start) : start(start), is_narrow(true) {}
  // Eight numbers, as they are stored. Those from `valid` on are zero.
  template <bool ALIGNED> WF Octet load(int column, int valid) const {
    if (!is_narrow) return Octet::load<ALIGNED>((const float*)start + column, valid);
    return Octet::load<true>((const float*)((const F16*)start + column), valid > 0 ? 4 : 0);
  }
};

// The terms that one block adds up: its slice of all.
struct Terms {
  Index from, to;
  WF Terms(Index all, Index k_slice, Index k_slices) : from((all + k_slices - 1) / k_slices * k_slice), to(least(from + (all + k_slices - 1) / k_slices, all)) {}
  WF int count() const { return from < to ? to - from : 0; }
};

// Far faster than a division in 64 bits, which only a sum of billions of spans needs.
WF Index whole_runs(Index spans, Index each) { return (spans | each) >> 32 == 0 ? u32(spans) / u32(each) : spans / each; }

// Where a sum goes: to each of N places that is not null. If it has several K slices, each goes to `partial` first.
template <int N, class T = float> struct Targets {
  T *places[N], *partial;
  WF Targets(T* const (&given)[N], T* partial) : partial(partial) { WF_UNROLLED(i, N) places[i] = given[i]; }
  WF void store(Index at, T sum) const {
    if (partial) return void(partial[at] = sum);
    WF_UNROLLED(i, N) if (places[i]) places[i][at] = sum;
  }
  template <int LANES, class Exists> WF void store_lanes(Lanes<LANES, T> sums, Lanes<LANES, int> at, Exists exists) const {
    WF_UNROLLED(nth, LANES) if (exists(nth)) store(at.at[nth], sums.at[nth]);
  }
  // What this thread stored last, if there is but one K slice.
  WF T stored_at(Index at) const {
    WF_UNROLLED(i, N) if (places[i]) return places[i][at];
    return 0;
  }
  WF void add_k_slices(const T* first, Index at, Index elements, Index k_slices) const {
    if (at >= elements) return;
    T sum = 0;
#pragma unroll 8
    for (Index k_slice = 0; k_slice < k_slices; k_slice++) sum += first[k_slice * elements + at];
    store(at, sum);
  }
};

// Sums of doubles have a thread for each element.
template <int WIDTH, class Counts, class At, class Targets>
WF void sum_doubles(int tile, Terms terms, Targets targets, Counts counts, At at) {
  const int column = tile * 256 + threadIdx.x;
  if (column >= WIDTH) return;
  double sum = 0;
  for (Index term = terms.from; term < terms.to; term++) if (counts(term)) sum += at(term)[column];
  targets.store(column, sum);
}
template <int BLOCKS, int K, int N, class Counts, class Left, class Right, class Targets>
WF void sum_products_of_doubles(int tile, Terms terms, Targets targets, Counts counts, Left left, Right right) {
  const int element = tile * 256 + threadIdx.x, down = element / N, across = down / K * N + element % N;
  if (down >= BLOCKS * K) return;
  double sum = 0;
  for (Index term = terms.from; term < terms.to; term++) if (counts(term)) sum = fma(left(term)[down], right(term)[across], sum);
  targets.store(element, sum);
}

// 64 columns of the sum of some rows.
template <class Narrow, int WIDTH, class Counts, class At, class Targets>
WF void sum_rows(int tile, Terms terms, Targets targets, Counts counts, At at) {
  const int own = threadIdx.x % 8 * 8, column = tile * 64 + own;
  Octet sum;
#pragma unroll 4
  for (Index term = terms.from + threadIdx.x / 8; term < terms.to; term += 32) {
    const Row row = at(term);
    const Octet x = row.load<WIDTH % 4 == 0>(column, counts(term) ? WIDTH - column : 0);
    WF_UNROLLED(i, 8) sum.at[i] += row.is_narrow ? float(Narrow{(unsigned short)(__float_as_uint(x.at[i / 2]) >> i % 2 * 16)}) : x.at[i];
  }
  float* const parts = (float*)shared;
  WF_UNROLLED(i, 8) parts[threadIdx.x / 8 * 64 + own + i] = sum.at[i];
  __syncthreads();
  if (threadIdx.x >= least(64, WIDTH - tile * 64)) return;
  float total = 0;
  for (int part = 0; part < 32; part++) total += parts[part * 64 + threadIdx.x];
  targets.store(tile * 64 + threadIdx.x, total);
}

// A warp owns 128 columns of the results from `first` to `end`. It goes through the terms once, and adds those whose
// `index` is one of its own in their order. The result that it added to last stays in registers.
template <int WIDTH, class Counts, class Indices, class At, class TargetsAt>
WF void sum_scattered_rows(int tile, Terms terms, Index first, Index end, TargetsAt targets_at, Counts counts, Indices index, At at) {
  const auto column = [&](int i) { return tile * 128 + i * 32 + lane(); };
  decltype(loaded(*at(0))) sum[4] = {};
  const auto put = [&](Index result) { WF_UNROLLED(i, 4) if (column(i) < WIDTH) targets_at(result).store(column(i), sum[i]); };
  for (Index result = first + 1; result < end; result++) put(result);
  Index current = first;
  for (Index span = terms.from; span < terms.to; span += 32) {
    const Index own = least(span + lane(), terms.to - 1), named = index(own);
    for (u32 found = __ballot_sync(~0u, own == span + lane() && named >= first && named < end && counts(own)); found; found &= found - 1) {
      const auto* const row = at(span + __ffs(found) - 1);
      if (const Index result = __shfl_sync(~0u, named, __ffs(found) - 1); result != current) {
        put(current);
        current = result;
        WF_UNROLLED(i, 4) if (column(i) < WIDTH) sum[i] = targets_at(current).stored_at(column(i));
      }
      WF_UNROLLED(i, 4) sum[i] += row[least(column(i), WIDTH - 1)];
    }
  }
  put(current);
}

// Rounds one octet of a factor of f32 ahead of its sum, with zeros beyond the row.
template <class Format, int WIDTH, class Target, class At> WF void round_octet(Index term, int octet, Target target, At at) {
  const Octet x = Octet::load<WIDTH % 4 == 0>((const float*)at(term).start + octet * 8, WIDTH - octet * 8);
  ((uint4*)target(term))[octet] = x.piece<Format>(0, 1);
}

// COLUMNS columns of one factor of an outer product, for a span of terms. They lie in shared memory as [term][column],
// padded to spread them over the banks.
template <class Format, int COLUMNS, bool ALIGNED> struct FactorTile {
  static constexpr int SIZE = 2 * Format::PARTS, TERMS = 128 / SIZE, ACROSS = 256 / TERMS, PITCH = (COLUMNS + 8) * SIZE;
  static constexpr int BYTES = TERMS * PITCH, OCTETS = (COLUMNS / 8 + ACROSS - 1) / ACROSS;
  // Fills the thread's part of one term, with zeros from column `valid` on. What needs no conversion arrives later.
  static WF void fetch(u32 tile_address, Row row, int first, int valid) {
    const u32 term_address = tile_address + threadIdx.x / ACROSS * PITCH;
    if constexpr (Format::PAIRED) fetch_halves(term_address, row, first, valid);
    else fetch_floats(term_address, (const float*)row.start, first, valid);
  }
  static WF void fetch_floats(u32 term_address, const float* row, int first, int valid) {
    constexpr int EACH = ALIGNED ? 4 : 1;
    WF_UNROLLED(i, COLUMNS / ACROSS / EACH) {
      const int column = (i * ACROSS + threadIdx.x % ACROSS) * EACH;
      copy_later<EACH * 4>(term_address + column * 4, row + (column < valid ? first + column : 0), column < valid);
    }
  }
  static WF void fetch_halves(u32 term_address, Row row, int first, int valid) {
    const int own = threadIdx.x % ACROSS * 8;
    if (own >= COLUMNS) return;
    const u32 target = term_address + own * SIZE;
    if (row.is_narrow) {
      WF_UNROLLED(i, OCTETS) {
        const bool exists = own + i * ACROSS * 8 < valid;
        copy_later<16>(target + i * ACROSS * 16, (const F16*)row.start + (exists ? first + own + i * ACROSS * 8 : 0), exists);
      }
      return;
    }
    constexpr int AT_ONCE = least(OCTETS, 2);
    WF_UNROLLED(round, OCTETS / AT_ONCE) {
      const auto column = [&](int i) { return (round * AT_ONCE + i) * ACROSS * 8; };
      Octet x[AT_ONCE];
      WF_UNROLLED(i, AT_ONCE) x[i] = Octet::load<ALIGNED>((const float*)row.start + first + own + column(i), valid - own - column(i));
      WF_UNROLLED(i, AT_ONCE) shared_at<uint4>(target + column(i) * SIZE) = x[i].template piece<Format>(0, 1);
    }
  }
  // A step's terms of 16 columns, as four squares: the left operand of one instruction, or the right ones of two.
  static WF uint4 squares(u32 tile_address, int step, int column) {
    uint4 r;
    if constexpr (Format::PAIRED) {
      const u32 own_row = tile_address + (step * 16 + lane() / 16 * 8 + lane() % 8) * PITCH + (column + lane() / 8 % 2 * 8) * SIZE;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(own_row) : "memory");
    } else {
      const auto word = [&](int i) {
        return Format::word(shared_at<float>(tile_address + (step * 8 + i / 2 * 4 + lane() % 4) * PITCH + (column + i % 2 * 8 + lane() / 4) * SIZE));
      };
      r = make_uint4(word(0), word(1), word(2), word(3));
    }
    return r;
  }
};

template <class Format> WF void add_matmul(Format, float (&sum)[2][4], uint4 a, uint4 b) {
  if constexpr (Format::PAIRED) mma(typename Format::Element(), sum[0], a, b.x, b.z), mma(typename Format::Element(), sum[1], a, b.y, b.w);
  else mma(Tf32(), sum[0], a, b.x, b.z), mma(Tf32(), sum[1], a, b.y, b.w);
}
WF void add_matmul(SplitTf32, float (&sum)[2][4], uint4 a, uint4 b) {
  const auto high = [](uint4 x) { return make_uint4(x.x & 0xffffe000, x.y & 0xffffe000, x.z & 0xffffe000, x.w & 0xffffe000); };
  const auto rest = [](u32 x) { return Tf32::nearest(__uint_as_float(x) - __uint_as_float(x & 0xffffe000)); };
  const auto low = [&](uint4 x) { return make_uint4(rest(x.x), rest(x.y), rest(x.z), rest(x.w)); };
  add_matmul(Whole(), sum, low(a), high(b)), add_matmul(Whole(), sum, high(a), low(b)), add_matmul(Whole(), sum, high(a), high(b));
}

// One tile, HEIGHT by 128, of the sum of `left(term)` transposed times `right(term)`: diagonal blocks of K by N.
// SLOTS spans of terms are under way at once.
template <class Format, int HEIGHT, int SLOTS, int K, int N, class Counts, class Left, class Right, class Targets>
WF void sum_outer_products(int tile, Terms terms, Targets targets, Counts counts, Left left, Right right) {
  using Down = FactorTile<Format, HEIGHT, K % 4 == 0>;
  using Across = FactorTile<Format, 128, N % 4 == 0>;
  constexpr int HIGH = (K + HEIGHT - 1) / HEIGHT, WIDE = (N + 127) / 128, ROWS = HEIGHT / 32;
  const int block = tile / (HIGH * WIDE), top = tile / WIDE % HIGH * HEIGHT, side = tile % WIDE * 128;
  const int own_top = threadIdx.x / 128 * (HEIGHT / 2), own_side = threadIdx.x / 32 % 4 * 32;
  const int spans = (terms.to - terms.from + Down::TERMS - 1) / Down::TERMS;
  const auto slot = [](u32 span) { return shared_address(shared) + span % SLOTS * (Down::BYTES + Across::BYTES); };
  float total[ROWS][2][2][4] = {};
#pragma unroll 1
  for (int span = 1 - SLOTS; span < spans; span++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
    __syncthreads();
    if (const int ahead = span + SLOTS - 1; ahead < spans) {
      const Index wanted = terms.from + (Index)ahead * Down::TERMS + threadIdx.x / Down::ACROSS, term = least(wanted, terms.to - 1);
      const bool is_term = wanted < terms.to && counts(term);
      Across::fetch(slot(ahead) + Down::BYTES, right(term), block * N + side, is_term ? N - side : 0);
      Down::fetch(slot(ahead), left(term), block * K + top, is_term ? K - top : 0);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (span < 0) continue;
    // Tensor cores truncate, which only the 16-bit formats are too rough to show. So the others add a few steps apart.
    constexpr int STEPS = Format::PAIRED ? 1 : 2;
#pragma unroll(Format::PAIRED ? 4 : 1)
    for (int first = 0; first < 4; first += STEPS) {
      uint4 b[STEPS][2];
      WF_UNROLLED(step, STEPS) WF_UNROLLED(j, 2) b[step][j] = Across::squares(slot(span) + Down::BYTES, first + step, own_side + j * 16);
      WF_UNROLLED(i, ROWS) {
        float own[2][2][4] = {};
        WF_UNROLLED(step, STEPS) {
          const uint4 a = Down::squares(slot(span), first + step, own_top + i * 16);
          WF_UNROLLED(j, 2) add_matmul(Format(), Format::PAIRED ? total[i][j] : own[j], a, b[step][j]);
        }
        if constexpr (!Format::PAIRED) {
          WF_UNROLLED(j, 16) total[i][j / 8][j / 4 % 2][j % 4] += own[j / 8][j / 4 % 2][j % 4];
        }
      }
    }
  }
  // By way of shared memory, so that warps store whole lines.
  auto& sums = *(float (*)[HEIGHT][136])shared;
  __syncthreads();
  WF_UNROLLED(i, ROWS) WF_UNROLLED(j, 16) {
    sums[own_top + i * 16 + j / 2 % 2 * 8 + lane() / 4][own_side + j / 4 * 8 + lane() % 4 * 2 + j % 2] = total[i][j / 8][j / 4 % 2][j % 4];
  }
  __syncthreads();
  const int column = threadIdx.x % 128;
#pragma unroll 2
  for (int row = threadIdx.x / 128; row < least(HEIGHT, K - top) && side + column < N; row += 2) {
    targets.store(((Index)block * K + top + row) * N + side + column, sums[row][column]);
  }
}
