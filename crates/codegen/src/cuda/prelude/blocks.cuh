// What the threads of a block do together.

#define WF_ROLLED(i, count) _Pragma("unroll 1") for (int i = 0; i < (count); i++)

template <class T> WF T* tile(int offset) { return (T*)(shared + offset); }

// Starts copying into shared memory.
template <int BYTES> WF void fetch(void* to, const void* from) {
  const u32 address = __cvta_generic_to_shared(to);
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(BYTES) : "memory");
}
// Waits for what all threads of the block have fetched.
WF void await_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Reduces among lanes that lie APART from each other. All get the same bits.
template <class How, int LANES, int APART, class T> WF T among_lanes(T x) {
#pragma unroll
  for (int lanes = APART; lanes < LANES * APART; lanes *= 2) x = How::of(x, T(__shfl_xor_sync(~0u, x, lanes)));
  return x;
}

// Lets the compiler move N neighbours at once.
template <int N, class T> WF T* aligned(T* address) { return (T*)__builtin_assume_aligned(address, N * sizeof(T)); }
