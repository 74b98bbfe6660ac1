// Every way in which one warp waits for another. All are bounded.

// Only warps of the same cluster arrive at a barrier, and their own waits give up far sooner, so the trap is a last
// resort. The first test stands outside the loop, so that it can overlap the work before it.
#define WF_WAIT(test) \
  const auto has_ended = [&] { \
    u32 ended; \
    asm volatile("{.reg .pred p; mbarrier." test ".shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" \
                 : "=r"(ended) : "r"(address), "r"(round % 2) : "memory"); \
    return ended; \
  }; \
  if (!has_ended()) _Pragma("unroll 1") for (u32 tries = 0; !has_ended();) if (++tries == 1 << 30) __trap()

// Counts arrivals in shared memory, round after round.
struct Barrier {
  u32 address;
  WF void expect_threads(int count) const { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory"); }
  WF void arrive() const { asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address) : "memory"); }
  WF void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  WF void expect_bytes(u32 bytes) const { asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory"); }
  // Holds the round up until the thread's `cp.async` copies have landed.
  WF void expect_own_copies() const { asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address) : "memory"); }
  WF void retire() const { asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(address) : "memory"); }

  // Round -1 counts as ended.
  WF void wait(u32 round) const {
#if __CUDA_ARCH__ >= 900
    WF_WAIT("try_wait.parity");
#else
    WF_WAIT("test_wait.parity");
#endif
  }
  // Also makes visible what the cluster's other blocks stored in this one's shared memory.
  WF void wait_for_cluster(u32 round) const {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    // Acquiring only shared memory leaves the L1 cache valid.
    WF_WAIT("try_wait.parity.relaxed.cluster");
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
    WF_WAIT("try_wait.parity.acquire.cluster");
#endif
  }
};

WF u32 peek(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}
WF void post(u32* word, u32 value) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory"); }
// Like those, but what was written before the one can be read after the other.
WF void release(u32* word, u32 value) { asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory"); }
WF u32 acquire(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// Bounds the waits for other blocks. Counting tries, not time, is immune to the GPU being shared.
// The first warp to give up raises the host's error flag and releases all others; the launch then runs to its end.
struct SpinLimit {
  static constexpr u32 MOST_TRIES = 1 << 23;
  u32 *has_run_out, *error_flag;
  WF bool allows(u32 tries) const {
    if (tries % 32 != 0) return true;
    if (tries > MOST_TRIES) post(has_run_out, 1), *(volatile u32*)error_flag = 1;
    return __all_sync(~0u, peek(has_run_out) == 0);
  }
};

// Between blocks, each 32-bit word travels with a tag in one atomic 64-bit access. A reader that sees the tag it
// expects has the data, so neither side needs a fence.
WF void put_tagged(char* first, int index, u32 word, u32 tag, u32 is_wanted = true) {
  asm volatile("{.reg .b64 t; .reg .pred p; setp.ne.u32 p, %3, 0; mov.b64 t, {%1, %2}; @p st.relaxed.gpu.global.b64 [%0], t;}"
               ::"l"(first + index * 8), "r"(word), "r"(tag), "r"(is_wanted) : "memory");
}
WF void put_two_tagged(char* target, u32 first, u32 second, u32 tag) {
  asm volatile("{.reg .b64 a, b; mov.b64 a, {%1, %3}; mov.b64 b, {%2, %3}; st.relaxed.gpu.global.v2.b64 [%0], {a, b};}"
               ::"l"(target), "r"(first), "r"(second), "r"(tag) : "memory");
}
WF uint4 get_two_tagged(const char* source) {
  uint4 r;
  asm volatile("{.reg .b64 a, b; ld.relaxed.gpu.global.v2.b64 {a, b}, [%4]; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b;}"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(source) : "memory");
  return r;
}

// A warp copies a part of BYTES of tagged data to shared memory, once it has arrived. A GAP follows each ROW of bytes.
template <int BYTES, int PARTS, int ROW = BYTES, int GAP = 0> struct TaggedCopy {
  static constexpr int PIECES = BYTES / 8, ROUNDS = (PIECES + 32 * PARTS - 1) / (32 * PARTS);
  static WF void run(u32 target, const char* source, int part, u32 tag, SpinLimit spin_limit) {
    const auto piece = [&](int round) { return least((part * ROUNDS + round) * 32 + lane(), PIECES - 1); };
    uint4 got[ROUNDS];
#pragma unroll 1
    for (u32 tries = 0;;) {
      bool all_fresh = true;
      WF_UNROLLED(round, ROUNDS) got[round] = get_two_tagged(source + piece(round) * 16);
      WF_UNROLLED(round, ROUNDS) all_fresh &= got[round].y == tag && got[round].w == tag;
      if (__all_sync(~0u, all_fresh) || !spin_limit.allows(++tries)) break;
    }
    WF_UNROLLED(round, ROUNDS) shared_at<uint2>(target + piece(round) * 8 + piece(round) * 8 / ROW * GAP) = make_uint2(got[round].x, got[round].z);
  }
};
