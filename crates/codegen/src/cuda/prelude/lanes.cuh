// Values of a cell. A thread holds one column of a value, in a few rows of the batch.

#define WF __device__ __forceinline__
#define WF_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

using Index = long long;
using u32 = unsigned;

template <class T> WF constexpr T least(T a, T b) { return a < b ? a : b; }
WF int lane() { return threadIdx.x % 32; }
// Hides where a value came from, so that it stays in a register rather than being worked out again at every step.
WF u32 in_register(u32 x) { return __shfl_sync(~0u, x, lane()); }
template <class T> WF T* in_register(T* x) { return (T*)__shfl_sync(~0u, (Index)x, lane()); }
WF float swapped(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

template <int PER_THREAD> struct Lanes {
  float at[PER_THREAD];
  WF Lanes() {}
  WF explicit Lanes(float x) { WF_UNROLLED(j, PER_THREAD) at[j] = x; }
};

WF float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
WF float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
WF float max(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
WF float min(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
WF float quotient(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
WF float fast_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
WF float fast_sigmoid(float x) { return fmaf(fast_tanh(0.5f * x), 0.5f, 0.5f); }
WF float fast_exp(float x) { return power_of_two(1.442695041f * x); }
WF float sigmoid(float x) { return reciprocal(1 + power_of_two(-1.442695041f * x)); }

// The exponential form cancels near zero, where the series takes over.
WF float tanh(float x) {
  const float s = x * x;
  const float near = fmaf(x * s, fmaf(s, fmaf(s, fmaf(s, 62.f / 2835, -17.f / 315), 2.f / 15), -1.f / 3), x);
  const float far = fmaf(reciprocal(1 + power_of_two(2.885390082f * x)), -2, 1);
  return s < 0.0625f ? near : far;
}

#define WF_UNARY(name, result) \
  template <int N> WF Lanes<N> name(Lanes<N> xs) { \
    WF_UNROLLED(j, N) { const float x = xs.at[j]; xs.at[j] = result; } \
    return xs; \
  }
#define WF_BINARY(name, result) \
  template <int N> WF Lanes<N> name(Lanes<N> as, Lanes<N> bs) { \
    WF_UNROLLED(j, N) { const float a = as.at[j], b = bs.at[j]; as.at[j] = result; } \
    return as; \
  }
WF_UNARY(neg, -x)
WF_UNARY(abs, fabsf(x))
WF_UNARY(exp, expf(x))
WF_UNARY(log, logf(x))
WF_UNARY(sqrt, sqrtf(x))
WF_UNARY(rsqrt, rsqrtf(x))
WF_UNARY(tanh, tanh(x))
WF_UNARY(sigmoid, sigmoid(x))
WF_UNARY(fast_exp, fast_exp(x))
WF_UNARY(fast_tanh, fast_tanh(x))
WF_UNARY(fast_sigmoid, fast_sigmoid(x))
WF_BINARY(operator+, a + b)
WF_BINARY(operator-, a - b)
WF_BINARY(operator*, a * b)
WF_BINARY(operator/, quotient(a, b))
WF_BINARY(max, max(a, b))
WF_BINARY(min, min(a, b))

struct Sum {
  static WF float nothing() { return 0; }
  static WF float of(float a, float b) { return a + b; }
};
struct Max {
  static WF float nothing() { return __int_as_float(0xff800000); }
  static WF float of(float a, float b) { return max(a, b); }
};

template <class How, int N> WF Lanes<N> include(Lanes<N> total, bool counts, Lanes<N> x) {
  WF_UNROLLED(j, N) total.at[j] = How::of(total.at[j], counts ? x.at[j] : How::nothing());
  return total;
}

// Combines the lanes that lie a multiple of APART from each other.
template <class How, int APART, int N> WF Lanes<N> across_warp(Lanes<N> x) {
#pragma unroll
  for (int lanes = APART; lanes < 32; lanes *= 2) {
    WF_UNROLLED(j, N) x.at[j] = How::of(x.at[j], swapped(x.at[j], lanes));
  }
  return x;
}

// A thread's rows, in the tensor cores' order: pairs of neighbours, eight apart.
// `at` maps a row to its address. Loads past an edge repeat the edge, and stores there are dropped.
template <int PER_THREAD> struct Rows {
  Index first, count;
  // Offsets from `first` that are stored lie below this.
  int stored;
  WF Rows(Index first, Index count, int stored) : first(first), count(count), stored(stored) {}
  WF Rows(Index first, Index count) : Rows(first, count, least<Index>(count - first, 8 * PER_THREAD)) {}
  static WF constexpr int offset(int j) { return j / 2 * 8 + j % 2; }
  WF Index clamped(int j) const { return least(first + offset(j), count - 1); }

  template <int WIDTH, class At> WF Lanes<PER_THREAD> load(At at, int column) const {
    Lanes<PER_THREAD> x;
    WF_UNROLLED(j, PER_THREAD) x.at[j] = at(clamped(j))[least(column, WIDTH - 1)];
    return x;
  }

  template <class At, class Wanted> WF void store(At at, int column, bool in_row, Lanes<PER_THREAD> x, Wanted wanted) const {
    WF_UNROLLED(j, PER_THREAD) {
      const Index row = first + offset(j);
      if (in_row && offset(j) < stored && wanted(row)) at(row)[column] = x.at[j];
    }
  }
  template <class At> WF void store(At at, int column, bool in_row, Lanes<PER_THREAD> x) const {
    store(at, column, in_row, x, [](Index) { return true; });
  }

  // A matmul without tensor cores, by BLOCKS diagonal blocks of K by COLUMNS.
  template <int BLOCKS, int K, int COLUMNS, int STRIDE, class Left, class Right>
  WF Lanes<PER_THREAD> dot(Left left, Right right, int column) const {
    column = least(column, BLOCKS * COLUMNS - 1);
    const Index first_k = column / COLUMNS * K;
    Lanes<PER_THREAD> sum(0);
    WF_UNROLLED(j, PER_THREAD) {
      const float *x = left(clamped(j)) + first_k, *w = right(clamped(j)) + first_k * STRIDE + column % COLUMNS;
      for (Index k = 0; k < K; k++) sum.at[j] = fmaf(x[k], w[k * STRIDE], sum.at[j]);
    }
    return sum;
  }
};
