// Cells whose matrices are data, as in attention. A warpgroup owns a fragment of 64 rows, and each row lies within four
// lanes. So a reduction is two shuffles, and a matmul's result is already the left side of the next.

// A thread has two rows, eight apart, and of each two neighbours in every eight columns.
template <int WIDTH> constexpr int FRAGMENT_LANES = WIDTH == 1 ? 2 : (WIDTH + 7) / 8 * 4;
template <int WIDTH, class T = float> using Fragment = Lanes<FRAGMENT_LANES<WIDTH>, T>;
WF int fragment_column(int j) { return j / 4 * 8 + lane() % 4 * 2 + j % 2; }
template <int WIDTH> WF bool in_fragment(int j) { return j / 4 * 8 + 8 <= WIDTH || fragment_column(j) < WIDTH; }

template <int WIDTH, class T> WF Fragment<WIDTH, T> spread(Fragment<1, T> x) {
  Fragment<WIDTH, T> all;
  WF_UNROLLED(j, FRAGMENT_LANES<WIDTH>) all.at[j] = x.at[j / 2 % 2];
  return all;
}

template <int WIDTH> WF Fragment<WIDTH, i64> fragment_columns(int first) {
  Fragment<WIDTH, i64> x;
  WF_UNROLLED(j, FRAGMENT_LANES<WIDTH>) x.at[j] = WIDTH == 1 ? 0 : first + fragment_column(j);
  return x;
}

// A row is reduced within each of its lanes, and then across the four.
template <class How, int WIDTH> WF Fragment<1> within_lane(Fragment<WIDTH> x) {
  Lanes<4> parts(How::nothing());
  WF_UNROLLED(j, sizeof(x) / 4) if (in_fragment<WIDTH>(j)) parts.at[j % 4] = j < 4 ? x.at[j] : How::of(parts.at[j % 4], x.at[j]);
  Fragment<1> own;
  WF_UNROLLED(half, 2) own.at[half] = How::of(parts.at[2 * half], parts.at[2 * half + 1]);
  return own;
}
template <class How> WF Fragment<1> across_row(Fragment<1> x) {
  WF_UNROLLED(level, 2) WF_UNROLLED(half, 2) x.at[half] = How::of(x.at[half], swapped(x.at[half], 1 << level));
  return x;
}
// A sum as the parts of four lanes.
WF Fragment<1> in_parts(Fragment<1> x) { return lane() % 4 == 0 ? x : Fragment<1>(0); }

// A product that is rounded, even if it is then added to.
template <int N> WF Lanes<N> scaled(Lanes<N> x, float factor) {
  WF_UNROLLED(j, N) x.at[j] = __fmul_rn(x.at[j], factor);
  return x;
}

// exp(x * factor - level) in two instructions for each value. Large levels would not cancel exactly that way.
template <int WIDTH> WF Fragment<WIDTH> exp_below(Fragment<WIDTH> x, float factor, Fragment<1> level) {
  constexpr float LOG2_E = 1.442695041f, LARGE = 256;
  if (__any_sync(~0u, fmaxf(fabsf(level.at[0]), fabsf(level.at[1])) > LARGE)) {
    x = scaled(x, factor) - spread<WIDTH>(level), factor = 1, level = Fragment<1>(0);
  }
  WF_UNROLLED(j, sizeof(x) / 4) x.at[j] = power_of_two(fmaf(x.at[j], factor * LOG2_E, -LOG2_E * level.at[j / 2 % 2]));
  return x;
}

// `at` maps a row to its address. Loads past an edge repeat the edge, and stores there are dropped.
struct FragmentRows {
  Index first, count;
  WF FragmentRows(Index first_of_fragment, Index count) : first(first_of_fragment + threadIdx.x / 32 % 4 * 16 + lane() / 4), count(count) {}

  template <int WIDTH, class At> WF auto load(At at) const {
    Fragment<WIDTH, decltype(loaded(*at(0)))> x;
    WF_UNROLLED(j, FRAGMENT_LANES<WIDTH>) {
      const int half = WIDTH == 1 ? j : j / 2 % 2;
      x.at[j] = at(least(first + 8 * half, count - 1))[WIDTH == 1 ? 0 : in_fragment<WIDTH>(j) ? fragment_column(j) : WIDTH - 1];
    }
    return x;
  }

  template <int WIDTH, class At, class T> WF void store(At at, Fragment<WIDTH, T> x) const {
    WF_UNROLLED(half, 2) if (first + 8 * half < count) {
      auto* const row = at(first + 8 * half);
      if constexpr (WIDTH == 1) {
        *row = x.at[half];
      } else {
        WF_UNROLLED(group, FRAGMENT_LANES<WIDTH> / 4) {
          const int j = group * 4 + half * 2;
          if constexpr (WIDTH % 2 == 0 && sizeof(*row) == sizeof(float)) {
            if (in_fragment<WIDTH>(j)) *(float2*)(row + fragment_column(j)) = make_float2(x.at[j], x.at[j + 1]);
          } else {
            WF_UNROLLED(i, 2) if (in_fragment<WIDTH>(j + i)) row[fragment_column(j + i)] = x.at[j + i];
          }
        }
      }
    }
  }
};

// LINES lines of WIDTH values as a tile in shared memory, padded with zeros to whole steps both ways.
// All THREADS of a block convert it, four values at a time. `at` maps a line to its address.
template <class Element_, int LINES, int WIDTH, bool ALIGNED, int THREADS> struct SharedTile {
  using Element = Element_;
  // A warp takes 32 values of each of four lines, which are whole lines of the cache. A gap after each plane spreads
  // them over all banks.
  static constexpr int ALL_LINES = (LINES + 15) / 16 * 16, PLANE = (ALL_LINES + 2) * 16, RUNS = (WIDTH + 31) / 32;
  static constexpr int SIDE_BY_SIDE = THREADS / 8, ROUNDS = (ALL_LINES + SIDE_BY_SIDE - 1) / SIDE_BY_SIDE * RUNS;
  u32 start;
  WF explicit SharedTile(u32 offset) : start(shared_address(shared) + offset) {}

  // All of a thread's items lie a fixed way from its first, so that they share the registers of one address.
  struct Item {
    int line, column;
    WF explicit Item(int round)
        : line(round / RUNS * SIDE_BY_SIDE + threadIdx.x % THREADS / 8), column(round % RUNS * 32 + threadIdx.x % 8 * 4) {}
    WF bool has(int i) const { return (LINES % SIDE_BY_SIDE == 0 || line < LINES) && (WIDTH % 32 == 0 || column + i < WIDTH); }
    WF u32 raw(u32 offset) const { return shared_address(shared) + offset + (line * WIDTH + column) * 4; }
  };
  WF void put(int round, float4 x) const {
    if (ALL_LINES % SIDE_BY_SIDE != 0 && Item(round).line >= ALL_LINES) return;
    const u32 own = Item(0).column / 8 * PLANE + Item(0).line * 16 + threadIdx.x % 2 * 8;
    shared_at<uint2>(start + own + (round % RUNS * 4 * PLANE + round / RUNS * SIDE_BY_SIDE * 16)) = make_uint2(Element::pair(x.x, x.y), Element::pair(x.z, x.w));
  }

  template <class At> WF void fill(At at) const {
    constexpr int AT_ONCE = least(ROUNDS, THREADS > 256 && LINES < 128 ? 8 : 16);
    WF_UNROLLED(batch, (ROUNDS + AT_ONCE - 1) / AT_ONCE) {
      float4 x[AT_ONCE] = {};
      WF_UNROLLED(i, AT_ONCE) {
        const Item item(batch * AT_ONCE + i);
        if (batch * AT_ONCE + i >= ROUNDS || !item.has(0)) continue;
        const float* const source = at(item.line) + item.column;
        if constexpr (ALIGNED) x[i] = __ldg((const float4*)source);
        else x[i] = make_float4(source[0], item.has(1) ? source[1] : 0, item.has(2) ? source[2] : 0, item.has(3) ? source[3] : 0);
      }
      WF_UNROLLED(i, AT_ONCE) if (batch * AT_ONCE + i < ROUNDS) put(batch * AT_ONCE + i, x[i]);
    }
  }

  template <class At> static WF void warm(At at) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < LINES * RUNS; i += THREADS) asm volatile("prefetch.global.L2 [%0];" ::"l"(at(i / RUNS) + i % RUNS * 32));
  }

  // A shared tile can also be filled in two parts, with the values waiting from byte `raw` on.
  // A thread takes back only what it asked for.
  template <class At> static WF void request(u32 raw, At at) {
    WF_UNROLLED(round, ROUNDS) if (const Item item(round); item.has(0)) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(item.raw(raw)), "l"(at(item.line) + item.column) : "memory");
    }
  }
  WF void receive(u32 raw) const {
    WF_UNROLLED(round, ROUNDS) {
      const Item item(round);
      put(round, item.has(0) ? shared_at<float4>(item.raw(raw)) : make_float4(0, 0, 0, 0));
    }
  }

  // A matmul calls these around its work.
  WF void before() const {}
  WF void during() const {}
  WF void after() const {}

  // One step of a sum that runs along the lines, or across them. `first` is where the other dimension starts.
  WF Index along(int step, int first) const { return Descriptor(start + first * 16).matrix(step * 2 * PLANE, PLANE); }
  WF Index across(int step, int first) const { return Descriptor(start + first / 8 * PLANE).matrix(step * 256, 128, PLANE); }
};

// Ends the block's writing of shared tiles.
WF void publish_shared_tiles() {
  fence_shared_tiles();
  __syncthreads();
}

// The COUNT matrices that are fetched ahead have a barrier each, at the start of shared memory.
WF void end_requests() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int COUNT> WF void begin_relays() {
  WF_UNROLLED(i, COUNT) end_requests();
  if (threadIdx.x < COUNT) Barrier{shared_address(shared) + 8 * threadIdx.x}.expect_threads(blockDim.x / 32);
}

// The shared tile of one step, in one of two places BYTES apart. Its matmul also fills the other for the next step, and
// asks for the values of the step after that. No warp waits for the others until the same matmul of the next step,
// so warpgroups drift apart, and the matmuls of one overlap the other work of the rest.
template <class SharedTile, int START, int BYTES, int INDEX, int COUNT, class At> struct Relay : SharedTile {
  u32 step, length;
  At later;
  WF Relay(u32 step, u32 length, At later) : SharedTile(START + step % 2 * BYTES), step(step), length(length), later(later) {}
  static WF Barrier barrier() { return {shared_address(shared) + 8 * INDEX}; }

  WF void before() const {
    barrier().wait(step + 1);
    asm volatile("cp.async.wait_group %0;" ::"n"(COUNT - 1) : "memory");
    if (step + 1 < length) SharedTile(START + (step + 1) % 2 * BYTES).receive(START + 2 * BYTES);
    fence_shared_tiles();
  }
  WF void during() const {
    if (step + 2 < length) SharedTile::request(START + 2 * BYTES, later);
    end_requests();
  }
  WF void after() const {
    __syncwarp();
    if (lane() == 0) barrier().arrive();
  }
};
template <class SharedTile, int START, int BYTES, int INDEX, int COUNT, class At> WF auto relay(u32 step, u32 length, At later) {
  return Relay<SharedTile, START, BYTES, INDEX, COUNT, At>(step, length, later);
}

// The left side of a matmul, from registers or from a fragment of a shared tile.
template <class Element, int WIDTH> struct Packed {
  uint4 steps[(WIDTH + 15) / 16];
  WF explicit Packed(Fragment<WIDTH> x) {
    const auto value = [&](int j) { return j < sizeof(x) / 4 && in_fragment<WIDTH>(j) ? x.at[j] : 0; };
    const auto word = [&](int j) {
      u32 pair = Element::pair(value(j), value(j + 1));
      asm volatile("" : "+r"(pair)::"memory");
      return pair;
    };
    WF_UNROLLED(step, (WIDTH + 15) / 16) steps[step] = make_uint4(word(8 * step), word(8 * step + 2), word(8 * step + 4), word(8 * step + 6));
  }
  WF uint4 operator()(int step) const { return steps[step]; }
};
template <class SharedTile> WF auto fragment_of(SharedTile shared_tile, int fragment) { return [=](int step) { return shared_tile.along(step, 64 * fragment); }; }

// `sum` plus a matmul with DEPTH terms by the matrix's columns from `first` on.
template <int DEPTH, bool LINES_ARE_ROWS, int N, class Left, class SharedTile> WF Lanes<N> fragment_matmul(Left left, SharedTile matrix, int first, Lanes<N> sum) {
  const auto pin = [&] { WF_UNROLLED(j, N) asm volatile("" : "+f"(sum.at[j])::"memory"); };
  matrix.before();
  pin();
  begin_matmuls();
  WF_UNROLLED(step, (DEPTH + 15) / 16) {
    const Index right = LINES_ARE_ROWS ? matrix.across(step, first) : matrix.along(step, first);
    group_mma(typename SharedTile::Element(), sum.at, left(step), right, Transposed<LINES_ARE_ROWS>());
  }
  end_matmuls();
  matrix.during();
  wait_for_matmuls<0>();
  pin();
  matrix.after();
  return sum;
}
