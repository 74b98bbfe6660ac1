// Kernels whose threads own the state for all steps.

#define WF_IN_FLIGHT(i, count) _Pragma("unroll 8") for (int i = 0; i < (count); i++)

WF void fetch_into_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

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

// One of the words that a thread gives of a row or a column. An instruction takes two.
template <class Format, int TERMS> WF u32 operand_word(const float (&terms)[TERMS], int at) {
  if constexpr (Format::PAIRED) return Format::pair(0, terms[2 * at], terms[2 * at + 1]);
  else return Format::word(terms[at]);
}

template <class Format> WF void add_fragments(Format, float (&sum)[4], uint4 a, u32 b0, u32 b1) {
  if constexpr (Format::PAIRED) mma(typename Format::Element(), sum, a, b0, b1);
  else mma(Tf32(), sum, a, b0, b1);
}
WF u32 tf32_remainder(u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(tf32_part(x))); }
WF void add_fragments(SplitTf32, float (&sum)[4], uint4 a, u32 b0, u32 b1) {
  const uint4 high = make_uint4(tf32_part(a.x), tf32_part(a.y), tf32_part(a.z), tf32_part(a.w));
  const uint4 low = make_uint4(tf32_remainder(a.x), tf32_remainder(a.y), tf32_remainder(a.z), tf32_remainder(a.w));
  mma(Tf32(), sum, low, tf32_part(b0), tf32_part(b1));
  mma(Tf32(), sum, high, tf32_remainder(b0), tf32_remainder(b1));
  mma(Tf32(), sum, high, tf32_part(b0), tf32_part(b1));
}

// Tensor cores truncate their sums. For the accuracy of f32 each step starts from zero, and is then added with rounding.
template <class Format> WF constexpr bool sums_apart(Format) { return false; }
WF constexpr bool sums_apart(SplitTf32) { return true; }

// One step along the sum of a warp's matmul. Each instruction fills two of a thread's rows and two of its columns.
template <class Format, int ROWS, int COLUMNS, int TERMS>
WF void add_product(float (&sums)[ROWS][COLUMNS], const float (&left)[ROWS][TERMS], const float (&right)[COLUMNS / 2][TERMS]) {
  WF_UNROLLED(i, ROWS / 2) WF_UNROLLED(j, COLUMNS / 2) {
    const auto total = [&](int e) -> float& { return sums[2 * i + e / 2][2 * j + e % 2]; };
    float sum[4];
    WF_UNROLLED(e, 4) sum[e] = sums_apart(Format()) ? 0 : total(e);
    WF_UNROLLED(k, TERMS / (Format::PAIRED ? 4 : 2)) {
      const auto a = [&](int at) { return operand_word<Format>(left[2 * i + at % 2], 2 * k + at / 2); };
      const auto b = [&](int at) { return operand_word<Format>(right[j], 2 * k + at); };
      add_fragments(Format(), sum, make_uint4(a(0), a(1), a(2), a(3)), b(0), b(1));
    }
    WF_UNROLLED(e, 4) total(e) = sums_apart(Format()) ? total(e) + sum[e] : sum[e];
  }
}
