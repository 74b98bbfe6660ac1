// Cells whose matrices are data, as in attention. A warpgroup owns a strip of 64 rows, and each row lies within four
// lanes. So a reduction is two shuffles, and a product's result is already the left side of the next.

// A thread has two rows, eight apart, and of each two neighbours in every eight columns.
template <int WIDTH> using Strip = Lanes<WIDTH == 1 ? 2 : (WIDTH + 7) / 8 * 4>;
WF int strip_column(int j) { return j / 4 * 8 + lane() % 4 * 2 + j % 2; }
template <int WIDTH> WF bool in_strip(int j) { return j / 4 * 8 + 8 <= WIDTH || strip_column(j) < WIDTH; }

template <int WIDTH> WF Strip<WIDTH> spread(Strip<1> x) {
  Strip<WIDTH> all;
  WF_UNROLLED(j, sizeof(all) / 4) all.at[j] = x.at[j / 2 % 2];
  return all;
}

template <int WIDTH> WF Strip<WIDTH> strip_columns(int first) {
  Strip<WIDTH> x;
  WF_UNROLLED(j, sizeof(x) / 4) x.at[j] = WIDTH == 1 ? 0 : first + strip_column(j);
  return x;
}

template <class How, int WIDTH> WF Strip<1> across_row(Strip<WIDTH> x) {
  Lanes<4> parts(How::nothing());
  WF_UNROLLED(j, sizeof(x) / 4) if (in_strip<WIDTH>(j)) parts.at[j % 4] = j < 4 ? x.at[j] : How::of(parts.at[j % 4], x.at[j]);
  Strip<1> total;
  WF_UNROLLED(half, 2) {
    float own = How::of(parts.at[2 * half], parts.at[2 * half + 1]);
    own = How::of(own, swapped(own, 1));
    total.at[half] = How::of(own, swapped(own, 2));
  }
  return total;
}

// `at` maps a row to its address. Loads past an edge repeat the edge, and stores there are dropped.
struct StripRows {
  Index first, count;
  WF StripRows(Index first_of_strip, Index count) : first(first_of_strip + threadIdx.x / 32 % 4 * 16 + lane() / 4), count(count) {}

  template <int WIDTH, class At> WF Strip<WIDTH> load(At at) const {
    Strip<WIDTH> x;
    WF_UNROLLED(j, sizeof(x) / 4) {
      const int half = WIDTH == 1 ? j : j / 2 % 2;
      x.at[j] = at(least(first + 8 * half, count - 1))[WIDTH == 1 ? 0 : in_strip<WIDTH>(j) ? strip_column(j) : WIDTH - 1];
    }
    return x;
  }

  template <int WIDTH, class At> WF void store(At at, Strip<WIDTH> x) const {
    WF_UNROLLED(half, 2) if (first + 8 * half < count) {
      float* const row = at(first + 8 * half);
      if constexpr (WIDTH == 1) {
        *row = x.at[half];
      } else WF_UNROLLED(group, sizeof(x) / 16) {
        const int j = group * 4 + half * 2;
        if (WIDTH % 2 == 0 && in_strip<WIDTH>(j)) *(float2*)(row + strip_column(j)) = make_float2(x.at[j], x.at[j + 1]);
        if (WIDTH % 2 != 0) WF_UNROLLED(i, 2) if (in_strip<WIDTH>(j + i)) row[strip_column(j + i)] = x.at[j + i];
      }
    }
  }
};

// LINES lines of WIDTH values as a tile in shared memory, padded with zeros to whole steps both ways.
// All THREADS of a block convert it, four values at a time. `at` maps a line to its address.
template <class Element_, int LINES, int WIDTH, bool ALIGNED, int THREADS> struct Panel {
  using Element = Element_;
  // A warp takes 32 values of each of four lines, which are whole lines of the cache. A gap after each plane spreads
  // them over all banks.
  static constexpr int ALL_LINES = (LINES + 15) / 16 * 16, PLANE = (ALL_LINES + 2) * 16, RUNS = (WIDTH + 31) / 32;
  static constexpr int ITEMS = ALL_LINES * RUNS * 8, ROUNDS = (ITEMS + THREADS - 1) / THREADS;
  u32 start;
  WF explicit Panel(u32 offset) : start(shared_address(shared) + offset) {}

  struct Item {
    u32 index;
    WF explicit Item(int round) : index(round * THREADS + threadIdx.x % THREADS) {}
    WF u32 line() const { return index / 32 / RUNS * 4 + index / 8 % 4; }
    WF u32 column() const { return index / 32 % RUNS * 32 + index % 8 * 4; }
    WF bool has(int i) const { return ((LINES == ALL_LINES && ITEMS % THREADS == 0) || line() < LINES) && (WIDTH % 32 == 0 || column() + i < WIDTH); }
    WF u32 raw(u32 offset) const { return shared_address(shared) + offset + index * 16; }
  };
  WF void put(Item item, float4 x) const {
    if (ITEMS % THREADS != 0 && item.index >= ITEMS) return;
    shared_at<uint2>(start + item.column() / 8 * PLANE + item.line() * 16 + item.index % 2 * 8) = make_uint2(Element::pair(x.x, x.y), Element::pair(x.z, x.w));
  }

  template <class At> WF void fill(At at) const {
    constexpr int AT_ONCE = least(ROUNDS, THREADS > 256 ? 8 : 16);
    WF_UNROLLED(batch, (ROUNDS + AT_ONCE - 1) / AT_ONCE) {
      float4 x[AT_ONCE] = {};
      WF_UNROLLED(i, AT_ONCE) {
        const Item item(batch * AT_ONCE + i);
        if (batch * AT_ONCE + i >= ROUNDS || !item.has(0)) continue;
        const float* const source = at(item.line()) + item.column();
        if constexpr (ALIGNED) x[i] = __ldg((const float4*)source);
        else x[i] = make_float4(source[0], item.has(1) ? source[1] : 0, item.has(2) ? source[2] : 0, item.has(3) ? source[3] : 0);
      }
      WF_UNROLLED(i, AT_ONCE) if (batch * AT_ONCE + i < ROUNDS) put(Item(batch * AT_ONCE + i), x[i]);
    }
  }

  // The same in two parts, with the values waiting from byte `raw` on. A thread takes back only what it asked for.
  template <class At> static WF void request(u32 raw, At at) {
    WF_UNROLLED(round, ROUNDS) if (const Item item(round); item.has(0)) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(item.raw(raw)), "l"(at(item.line()) + item.column()) : "memory");
    }
  }
  WF void receive(u32 raw) const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    WF_UNROLLED(round, ROUNDS) {
      const Item item(round);
      put(item, item.has(0) ? shared_at<float4>(item.raw(raw)) : make_float4(0, 0, 0, 0));
    }
  }

  // One step of a sum that runs along the lines, or across them. `first` is where the other dimension starts.
  WF Index along(int step, int first) const { return Descriptor(start + first * 16).matrix(step * 2 * PLANE, PLANE); }
  WF Index across(int step, int first) const { return Descriptor(start + first / 8 * PLANE).matrix(step * 256, 128, PLANE); }
};

// Ends the block's writing of panels.
WF void publish_panels() {
  fence_shared_tiles();
  __syncthreads();
}

// The left side of a product, from registers or from a strip of a panel.
template <class Element, int WIDTH> struct Packed {
  uint4 steps[(WIDTH + 15) / 16];
  WF explicit Packed(Strip<WIDTH> x) {
    const auto value = [&](int j) { return j < sizeof(x) / 4 && in_strip<WIDTH>(j) ? x.at[j] : 0; };
    const auto word = [&](int j) {
      u32 pair = Element::pair(value(j), value(j + 1));
      asm volatile("" : "+r"(pair)::"memory");
      return pair;
    };
    WF_UNROLLED(step, (WIDTH + 15) / 16) steps[step] = make_uint4(word(8 * step), word(8 * step + 2), word(8 * step + 4), word(8 * step + 6));
  }
  WF uint4 operator()(int step) const { return steps[step]; }
};
template <class Panel> WF auto strip_of(Panel panel, int strip) { return [=](int step) { return panel.along(step, 64 * strip); }; }

// `sum` plus a product with DEPTH terms by the matrix's columns from `first` on.
template <int DEPTH, bool LINES_ARE_ROWS, int N, class Left, class Panel> WF Lanes<N> strip_product(Left left, Panel matrix, int first, Lanes<N> sum) {
  const auto pin = [&] { WF_UNROLLED(j, N) asm volatile("" : "+f"(sum.at[j])::"memory"); };
  pin();
  begin_products();
  WF_UNROLLED(step, (DEPTH + 15) / 16) {
    const Index right = LINES_ARE_ROWS ? matrix.across(step, first) : matrix.along(step, first);
    group_mma(typename Panel::Element(), sum.at, left(step), right, Transposed<LINES_ARE_ROWS>());
  }
  end_products();
  wait_for_products<0>();
  pin();
  return sum;
}
