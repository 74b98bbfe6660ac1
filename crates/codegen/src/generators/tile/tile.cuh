// Kernels whose threads own the state for all steps.

#define WF_ROLLED(i, count) _Pragma("unroll 1") for (int i = 0; i < (count); i++)
#define WF_IN_FLIGHT(i, count) _Pragma("unroll 8") for (int i = 0; i < (count); i++)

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

#define WF_INLINED __attribute__((always_inline))
// Takes steps in groups, within which the compiler can overlap them. A step must be inlined, or its state is in memory.
template <int GROUP, class Step> WF void each_step(int steps, Step step) {
  int done = 0;
  if constexpr (GROUP > 1) {
#pragma unroll 1
    for (; done + GROUP <= steps; done += GROUP) WF_UNROLLED(i, GROUP) step(done + i);
  }
#pragma unroll 1
  for (; done < steps; done++) step(done);
}

template <int N> struct Run { alignas(4 * N) float at[N]; };
// Stores neighbours by one instruction.
template <int N, class Number> WF void store_run(float* to, Number number) {
  Run<N> run;
  WF_UNROLLED(i, N) run.at[i] = number(i);
  *(Run<N>*)to = run;
}

// Reduces a thread's own terms, in chains that do not wait for each other.
template <class How, int TERMS, int CHAINS, class Term> WF auto reduce(Term term) {
  decltype(term(0)) chains[CHAINS];
  WF_UNROLLED(i, TERMS) chains[i % CHAINS] = i < CHAINS ? term(i) : How::of(chains[i % CHAINS], term(i));
#pragma unroll
  for (int half = CHAINS / 2; half > 0; half /= 2) WF_UNROLLED(i, half) chains[i] = How::of(chains[i], chains[i + half]);
  return chains[0];
}

template <class T> WF T from_lane(T x, int lane) { return T(__shfl_sync(~0u, x, lane)); }

// Reduces among lanes that lie APART from each other. All get the same bits.
template <class How, int LANES, int APART, class T> WF T among_lanes(T x) {
#pragma unroll
  for (int lanes = APART; lanes < LANES * APART; lanes *= 2) x = How::of(x, T(__shfl_xor_sync(~0u, x, lanes)));
  return x;
}

// Lets the compiler load N neighbours at once.
template <int N, class T> WF const T* aligned(const T* address) { return (const T*)__builtin_assume_aligned(address, N * sizeof(T)); }

// As exact as its arguments are, and without branches.
WF float fast_pow(float base, float exponent) {
  const float size = fabsf(base), whole = truncf(exponent);
  float power = size == 1 || exponent == 0 ? 1 : exp2f(exponent * __log2f(size));
  if (whole == exponent && truncf(whole / 2) != whole / 2) power = copysignf(power, base);
  return base < 0 && size < __int_as_float(0x7f800000) && whole != exponent ? __int_as_float(0x7fffffff) : power;
}
