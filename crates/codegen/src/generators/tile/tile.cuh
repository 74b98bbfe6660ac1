// Kernels whose threads own the state for all steps.

#define WF_IN_FLIGHT(i, count) _Pragma("unroll 8") for (int i = 0; i < (count); i++)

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

// Lets the compiler load N neighbours at once.
template <int N, class T> WF const T* aligned(const T* address) { return (const T*)__builtin_assume_aligned(address, N * sizeof(T)); }
