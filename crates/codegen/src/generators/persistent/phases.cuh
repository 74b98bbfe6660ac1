// Kernels that take all steps on the whole GPU, in phases.

#define WF_PRAGMA(text) _Pragma(#text)
#define WF_UNROLLED_BY(i, count, by) WF_PRAGMA(unroll by) for (int i = 0; i < (count); i++)
#define WF_STRIDED(i, first, end, stride) _Pragma("unroll 1") for (int i = (first); i < (end); i += (stride))

// The generator's `THREADS`.
[[maybe_unused]] constexpr int BLOCK_THREADS = 512;

// The thread's number, read anew. The compiler would otherwise keep every address of every phase in a register.
WF int thread_anew() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % BLOCK_THREADS;
}

// The block's shared memory. On Hopper the compiler would otherwise read a special register for each address.
WF char* shared_memory() { return (char*)__cvta_shared_to_generic(in_register(shared_address(shared))); }

WF bool is_below(Index index, Index length) { return u64(index) < u64(length); }
template <class T> WF T* array_at(char* memory, Index offset) { return (T*)(memory + offset); }

// A fence costs as much as the rest of a barrier. Without one, a barrier only says that the stores before it are under way.
enum Fence { RELAXED, FENCED };

// Each of the COUNT barriers has a counter, in a cache line of its own. The counters only grow, until the last block leaves.
template <int COUNT> struct GridBarriers {
  static constexpr int LINE = 32;
  u32 *counters, *error_flag;
  WF SpinLimit spin_limit() const { return {counters + (COUNT + 1) * LINE, error_flag}; }
  WF void arrive(int barrier, Fence fence) const {
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (fence == FENCED) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counters + barrier * LINE) : "memory");
    else asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counters + barrier * LINE) : "memory");
  }
  WF void wait(int barrier, u32 arrivals, Fence fence) const {
    if (threadIdx.x < 32) {
      const auto count = [&] { return fence == FENCED ? acquire(counters + barrier * LINE) : peek(counters + barrier * LINE); };
#pragma unroll 1
      for (u32 tries = 1; __any_sync(~0u, int(count() - arrivals) < 0) && spin_limit().allows(tries);) tries++;
    }
    __syncthreads();
  }
  WF void leave() const {
    if (threadIdx.x != 0) return;
    __threadfence();
    if (atomicAdd(counters + COUNT * LINE, 1) + 1 < gridDim.x) return;
    __threadfence();
    WF_ROLLED(barrier, COUNT + 1) counters[barrier * LINE] = 0;
  }
};

// The last bit of a float says whether an odd or an even turn of its ring wrote it. Each float is one atomic access, so a
// reader that finds the mark of its own turn has the number, and needs no fence. Cleared memory has that of turn -1.
struct Mark {
  u32 bit;
  WF explicit Mark(Index turn) : bit(~u32(turn) & 1) {}
  WF u32 on(float x) const { return (__float_as_uint(x) & ~1u) | bit; }
  WF void store_marked(float* to, float x) const { post((u32*)to, on(x)); }
};
// For a ring whose barriers have fences.
struct NoMark {
  WF u32 on(float x) const { return __float_as_uint(x); }
};
template <class Kind> struct MarkedSlot {
  float* first;
  Kind mark;
};
template <class Kind> WF MarkedSlot<Kind> marked_slot(float* first, Kind mark) { return {first, mark}; }

WF void clear_marks(char* rings, Index bytes) {
#pragma unroll 1
  for (Index at = blockIdx.x * BLOCK_THREADS + threadIdx.x; at < bytes / 16; at += gridDim.x * BLOCK_THREADS) ((uint4*)rings)[at] = make_uint4(0, 0, 0, 0);
}

// A thread's reading of marked numbers, which starts again if any was old. That is rare, since a barrier has come first.
struct Attempt {
  SpinLimit limit;
  u32 tries = 0, old_marks = 0;
  bool is_due = true;
  WF void end_attempt() {
    is_due = false;
    if (__builtin_expect(old_marks % 2 == 0, 1)) return;
    if (++tries > SpinLimit::MOST_TRIES / 16) post(limit.has_run_out, 1), *(volatile u32*)limit.error_flag = 1;
    old_marks = 0, is_due = tries % 32 != 0 || peek(limit.has_run_out) == 0;
  }
  WF float unmarked(u32 word, Mark mark) {
    old_marks |= word ^ mark.bit;
    return __uint_as_float(word & ~1u);
  }
  WF float unmarked(u32 word, NoMark) { return __uint_as_float(word); }
  // Unlike `peek`, it lets the compiler keep what it has read of other memory.
  static WF u32 word_at(const float* from) {
    u32 word;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
  }
  static WF uint4 words_at(const float* from) {
    uint4 r;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(from));
    return r;
  }
  // As `sum_of_k_slices`.
  template <int K_SLICES> WF float sum_of_marked_slices(const float* first, Index apart, Mark mark) {
    float sum = unmarked(word_at(first), mark);
    WF_UNROLLED_BY(slice, K_SLICES - 1, 32) sum += unmarked(word_at(first + (slice + 1) * apart), mark);
    return sum;
  }
};
#define WF_UNTIL_ARRIVED(attempt, limit) _Pragma("unroll 1") for (wf::Attempt attempt{limit}; attempt.is_due; attempt.end_attempt())

// One warp starts copying a tensor into shared memory.
template <int COUNT, class T> WF void fetch_tensor(T* to, const T* from) {
  constexpr int BYTES = COUNT * sizeof(T), PIECE = BYTES % 16 == 0 ? 16 : BYTES % 8 == 0 ? 8 : 4;
  WF_UNROLLED_BY(i, (BYTES / PIECE + 31) / 32, 4) {
    const int at = (i * 32 + lane()) * PIECE;
    if (at < BYTES) fetch<PIECE>((char*)to + at, (const char*)from + at);
  }
}
// The same into the L2 cache.
template <int COUNT, class T> WF void prefetch_tensor(const T* from) {
  WF_STRIDED(at, lane() * (128 / sizeof(T)), COUNT, 32 * (128 / sizeof(T))) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
}

// A number of a product's result, which is the sum of its K slices in their order.
template <int K_SLICES> WF float sum_of_k_slices(const float* first, Index apart) {
  float sum = first[0];
  WF_UNROLLED_BY(slice, K_SLICES - 1, 32) sum += first[(slice + 1) * apart];
  return sum;
}

// Reduces what the first thread of each of some warps has left in shared memory.
template <class How, int WARPS, int APART, class T> WF T among_warps(const T* first) {
  T total = first[0];
  WF_UNROLLED(warp, WARPS - 1) total = How::of(total, first[(warp + 1) * APART]);
  return total;
}

// Adds the terms of earlier lanes, and all that came before those, which then includes these.
template <int LANES, class T> WF T running_sum_of_lanes(T term, T& before) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const T earlier = T(__shfl_up_sync(~0u, term, distance));
    if (lane() % LANES >= distance) term = add(earlier, term);
  }
  const T sum = add(before, term);
  before = add(before, T(__shfl_sync(~0u, term, lane() | (LANES - 1))));
  return sum;
}

// 1 if another element of a row sorts before this one. NaN is largest, and ties keep their order.
template <class T> WF i64 count_if_before(T other, T own, bool is_left) {
  const bool is_smaller = other < own || (own != own && other == other), is_larger = own < other || (other != other && own == own);
  return is_left ? !is_larger : is_smaller;
}

// Whether any of the flags that fall to this thread is set.
template <class Kind> WF bool any_own_flag(MarkedSlot<Kind> flags, int count, SpinLimit limit) {
  bool is_set;
  WF_UNTIL_ARRIVED(attempt, limit) {
    is_set = false;
    WF_STRIDED(at, threadIdx.x, count, BLOCK_THREADS) is_set |= attempt.unmarked(Attempt::word_at(flags.first + at), flags.mark) != 0;
  }
  return is_set;
}
