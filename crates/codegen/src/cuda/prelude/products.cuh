// Matmuls whose operands are found through index maps. Each four warps own 64 rows of a block's tile, and all its columns.
//
// An operand has positions, which are its rows or columns, and channels, which are summed over. A span of its channels
// lies in shared memory as planes of 16-byte pieces, [plane][position]. A step of the sum takes two planes.

// Starts a copy to shared memory, which gets zeros if the source does not exist.
template <int BYTES> WF void copy_later(u32 target, const void* source, bool exists) {
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(exists ? 16 : 0) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(exists ? 4 : 0) : "memory");
}

// Tensor cores ignore the last bits of a number, so half a unit more rounds it. Unlike a sum of integers, this keeps a NaN.
struct UntruncatedTf32 : Whole {
  static WF u32 word(float x) { return __float_as_uint(fmaf(__uint_as_float(__float_as_uint(x) & 0xff800000), 1.f / 2048, x)); }
};

// Rounds in two integer instructions. It may lose a NaN, which the remainder then keeps.
WF u32 tf32_part(u32 x) { return (x + 0x1000) & 0xffffe000; }

// The accuracy of f32 in two instructions. One multiplies the leading bits, in tf32. The other adds each factor's remainder
// times the other factor, which are so small that bf16 will do, and so fit into one word.
struct CrossedTf32 : Whole {
  // Leaves the leading bits in `x`, and returns that word.
  template <bool IS_LEFT> static WF u32 crossed(u32& x) {
    const float whole = __uint_as_float(x), high = __uint_as_float(x = tf32_part(x));
    return IS_LEFT ? Bf16::pair(whole - high, high) : Bf16::pair(high, whole - high);
  }
  template <bool IS_LEFT> static WF uint4 crossed(uint4& x) {
    return make_uint4(crossed<IS_LEFT>(x.x), crossed<IS_LEFT>(x.y), crossed<IS_LEFT>(x.z), crossed<IS_LEFT>(x.w));
  }
};

// Shared memory begins with the barriers of the weights' slots.
[[maybe_unused]] constexpr int BARRIER_BYTES = 128;

// Stores eight channels of one position. With two COPIES, their crossed words go `apart` from them.
template <class Format, int COPIES> WF void put_channels(char* first, int plane, int apart, Lanes<8> x) {
  Octet octet;
  WF_UNROLLED(i, 8) octet.at[i] = x.at[i];
  WF_UNROLLED(part, Format::PARTS) {
    uint4 piece = octet.piece<Format>(part, 1);
    if constexpr (COPIES == 2) *(uint4*)(first + part * plane + apart) = CrossedTf32::crossed<false>(piece);
    *(uint4*)(first + part * plane) = piece;
  }
}

// Stores one channel of eight positions.
template <class Format, int COPIES> WF void put_positions(char* first, int apart, Lanes<8> x) {
  WF_UNROLLED(i, 8) {
    if constexpr (Format::PAIRED) {
      *(u16*)(first + i * 16) = Format::pair(0, x.at[i], 0);
    } else {
      u32 word = Format::word(x.at[i]);
      if constexpr (COPIES == 2) *(u32*)(first + i * 16 + apart) = CrossedTf32::crossed<false>(word);
      *(u32*)(first + i * 16) = word;
    }
  }
}

// An operand that threads load into registers a span ahead, eight numbers in each round. Those are neighbouring positions
// if the threads lie ALONG_CHANNELS, and otherwise neighbouring channels.
template <class Format, int POSITIONS, int CHANNELS, int THREADS, bool ALONG_CHANNELS, int COPIES> struct GatheredOperand {
  static constexpr bool IS_GATHERED = true;
  static constexpr int SLOTS = 2, IN_PIECE = 8 / Format::PARTS, ITEMS = POSITIONS * CHANNELS / 8, ROUNDS = (ITEMS + THREADS - 1) / THREADS;
  // An odd number of pieces spreads the channels of one position over the banks.
  static constexpr int PLANE = (POSITIONS + ALONG_CHANNELS) * 16, COPY = CHANNELS / IN_PIECE * PLANE, BYTES = COPIES * COPY;
  Lanes<8> held[ROUNDS];

  WF void begin() const {}
  WF void request(u32, int, bool) const {}
  WF void await(int) const {}
  WF void end_span() const {}
  WF void end() const {}
  WF void put(char* slot) const {
    WF_UNROLLED(round, ROUNDS) {
      const u32 item = round * THREADS + threadIdx.x;
      if (ITEMS % THREADS != 0 && item >= ITEMS) break;
      if constexpr (ALONG_CHANNELS) {
        const u32 channel = item % CHANNELS;
        put_positions<Format, COPIES>(slot + channel / IN_PIECE * PLANE + channel % IN_PIECE * 16 / IN_PIECE + item / CHANNELS * 128, COPY, held[round]);
      } else {
        put_channels<Format, COPIES>(slot + item / POSITIONS * Format::PARTS * PLANE + item % POSITIONS * 16, PLANE, COPY, held[round]);
      }
    }
  }
};

// Weights, which lie in global memory as their spans will on chip. They arrive IN_BULK, or else piece by piece.
template <class Format, int POSITIONS, int CHANNELS, int THREADS, int SLOTS_, int COPIES, bool IN_BULK> struct PackedOperand {
  static constexpr bool IS_GATHERED = false;
  static constexpr int SLOTS = SLOTS_, PLANE = POSITIONS * 16, COPY = CHANNELS / 8 * Format::PARTS * PLANE, BYTES = COPIES * COPY;
  char* start;

  WF PackedOperand(char* all, Index first_span) : start(all + first_span * BYTES) {}
  WF void pack(int position, int octet, Lanes<8> x) const {
    put_channels<Format, COPIES>(start + octet * Format::PARTS * PLANE + position * 16, PLANE, COPY, x);
  }
  static WF Barrier arrival(u32 span) { return {shared_address(shared) + span % SLOTS * 8}; }
  WF void begin() const {
    if constexpr (IN_BULK) if (threadIdx.x == 0) {
      WF_UNROLLED(slot, SLOTS) arrival(slot).expect_threads(1);
      fence_shared_tiles();
    }
  }
  WF void request(u32 slot, int span, bool exists) const {
    const char* const source = start + Index(span) * BYTES;
    if constexpr (IN_BULK) {
      if (exists && threadIdx.x == 0) arrival(span).arrive_expecting(BYTES), bulk_copy(slot, source, BYTES, arrival(span));
    } else {
      for (int own = threadIdx.x * 16; exists && own < BYTES; own += THREADS * 16) copy_later<16>(slot + own, source + own, true);
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
  }
  WF void await(int span) const { if constexpr (IN_BULK) arrival(span).wait(u32(span) / SLOTS); }
  WF void end_span() const { if constexpr (!IN_BULK) asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory"); }
  WF void end() const {
    if constexpr (IN_BULK) {
      if (threadIdx.x == 0) WF_UNROLLED(slot, SLOTS) arrival(slot).retire();
    }
  }
  WF void put(char*) const {}
};

// The elements of a window, as distances between positions: an OUTER by INNER grid.
template <int OUTER, int OUTER_STRIDE, int INNER, int INNER_STRIDE> struct Taps {
  static constexpr int COUNT = OUTER * INNER;
  static WF constexpr int shift(int tap) { return tap / INNER * OUTER_STRIDE + tap % INNER * INNER_STRIDE; }
};

// Multiplies with Hopper's instruction, which runs on after it is issued.
struct ByWarpgroups {
  template <int COUNT> static WF void hold(float (&sums)[COUNT]) { WF_UNROLLED(i, COUNT) asm volatile("" : "+f"(sums[i])::"memory"); }
  static WF void publish() { fence_shared_tiles(); }
  static WF void begin_step() { begin_matmuls(); }
  template <class Element, int PLANE, int COUNT> static WF void add_product(float (&sums)[COUNT], uint4 left, u32 slot, int offset) {
    group_mma(Element(), sums, left, Descriptor(slot).matrix(offset, PLANE));
  }
  // Waiting frees the registers of earlier steps.
  static WF void end_step(bool waits) {
    end_matmuls();
    if (waits) wait_for_matmuls<2>();
  }
  static WF void end_span() { wait_for_matmuls<0>(); }
};

// Leaves each sum in the same thread.
struct ByWarps {
  template <int COUNT> static WF void hold(float (&)[COUNT]) {}
  static WF void publish() {}
  static WF void begin_step() {}
  template <class Element, int PLANE, int COUNT> static WF void add_product(float (&sums)[COUNT], uint4 left, u32 slot, int offset) {
    WF_UNROLLED(pair, COUNT / 8) {
      const uint4 right = load_matrices(slot + offset + lane() / 8 % 2 * PLANE + (pair * 16 + lane() / 16 * 8 + lane() % 8) * 16);
      mma(Element(), *(float (*)[4])(sums + pair * 8), left, right.x, right.y);
      mma(Element(), *(float (*)[4])(sums + pair * 8 + 4), left, right.z, right.w);
    }
  }
  static WF void end_step(bool) {}
  static WF void end_span() {}
};

// The row of the tile whose place in shared memory the thread gives to the tensor cores.
WF int own_operand_row() { return threadIdx.x / 32 * 16 + lane() % 16; }

// A thread's part of the sums of a tile.
template <class Engine, class Element, bool IS_CROSSED, int COLUMNS> struct TileSums {
  float at[COLUMNS / 2] = {};

  // The last few steps may still be running afterwards.
  template <class Window, class Left, class Right> static WF void start_span(float (&sums)[COLUMNS / 2], u32 own_piece, u32 right) {
    constexpr int EACH = Left::COPY / Left::PLANE / 2, STEPS = Window::COUNT * EACH;
    const auto fragment = [&](int step) { return load_matrices(own_piece + Window::shift(step / EACH) * 16 + step % EACH * 2 * Left::PLANE); };
    uint4 next = fragment(0);
    Engine::hold(sums);
    WF_UNROLLED(step, STEPS) {
      uint4 left = next, crossed = next;
      if (step + 1 < STEPS) next = fragment(step + 1);
      if constexpr (IS_CROSSED) crossed = CrossedTf32::crossed<true>(left);
      Engine::begin_step();
      if constexpr (IS_CROSSED) Engine::template add_product<Bf16, Right::PLANE>(sums, crossed, right, step * 2 * Right::PLANE + Right::COPY);
      Engine::template add_product<Element, Right::PLANE>(sums, left, right, step * 2 * Right::PLANE);
      Engine::end_step(step + 2 < STEPS);
    }
  }

  // Adds the product of two operands. `fetch(span)` fills the registers of those that are gathered. The thread's row has
  // its first tap at this `position`.
  template <class Window, class Left, class Right, class Fetch> WF void multiply(Left& left, Right& right, int position, int spans, Fetch fetch) {
    const auto left_slot = [](u32 span) { return BARRIER_BYTES + Right::SLOTS * Right::BYTES + span % 2 * Left::BYTES; };
    const auto right_slot = [](u32 span) { return BARRIER_BYTES + span % Right::SLOTS * Right::BYTES; };
    const auto bring = [&](int span) WF_INLINED {
      if (span >= 0 && span < spans) left.put(shared + left_slot(span)), right.put(shared + right_slot(span));
      // This waits for all the thread's loads, so it comes while there are none.
      if constexpr (Right::IS_GATHERED) Engine::publish();
      if (span + 1 < spans) fetch(span + 1);
    };
    const u32 start = shared_address(shared), own_piece = start + position * 16 + lane() / 16 * Left::PLANE;
    right.begin();
    for (int span = 0; span < Right::SLOTS; span++) right.request(start + right_slot(span), span, span < spans);
    // Weights are all that may be read before this.
    follow_previous_launch();
#pragma unroll 1
    for (int span = -1; span <= 0; span++) bring(span);
    right.end_span(), __syncthreads();
#pragma unroll 1
    for (int span = 0; span < spans; span++) {
      const int ahead = span + Right::SLOTS - 1;
      if (span > 0) right.request(start + right_slot(ahead), ahead, ahead < spans);
      right.await(span);
      // Tensor cores truncate, which shows at the accuracy of f32. So each span then has a sum of its own.
      float own[COLUMNS / 2] = {};
      auto& sums = IS_CROSSED ? own : at;
      start_span<Window, Left, Right>(sums, own_piece + left_slot(span), start + right_slot(span));
      bring(span + 1);
      Engine::end_span(), Engine::hold(sums);
      if constexpr (IS_CROSSED) {
        WF_UNROLLED(i, COLUMNS / 2) at[i] += own[i];
      }
      right.end_span(), __syncthreads();
    }
    right.end();
  }

  // Leaves the sums in shared memory, with these distances between rows and between columns.
  template <int ROW, int COLUMN> WF void deposit(int first_column) const {
    float* const own = (float*)(shared + BARRIER_BYTES) + (threadIdx.x / 32 * 16 + lane() / 4) * ROW + (first_column + lane() % 4 * 2) * COLUMN;
    WF_UNROLLED(i, COLUMNS / 4) {
      float* const pair = own + i % 2 * 8 * ROW + i / 2 * 8 * COLUMN;
      if constexpr (COLUMN == 1) *(float2*)pair = {at[2 * i], at[2 * i + 1]};
      else pair[0] = at[2 * i], pair[COLUMN] = at[2 * i + 1];
    }
  }
};

WF const float* deposits() { return (const float*)(shared + BARRIER_BYTES); }
