// Values of a cell. A thread holds one column of a value, in a few rows of the batch.

WF int lane() { return threadIdx.x % 32; }
// Hides where a value came from, so that it stays in a register rather than being worked out again at every step.
WF u32 in_register(u32 x) { return __shfl_sync(~0u, x, lane()); }
template <class T> WF T* in_register(T* x) { return (T*)__shfl_sync(~0u, (Index)x, lane()); }
template <class T> WF T swapped(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

template <int PER_THREAD, class T = float> struct Lanes {
  template <class Other> using Of = Lanes<PER_THREAD, Other>;
  T at[PER_THREAD];
  WF Lanes() {}
  WF explicit Lanes(T x) { WF_UNROLLED(j, PER_THREAD) at[j] = x; }
};

// Lanes that come from a matmul. Without overloads of its own, a template for single numbers would match it best.
template <int N> struct Gate;

// Each function of single numbers, for all lanes.
#define WF_UNARY(name) \
  template <int N, class T> WF auto name(Lanes<N, T> x) { \
    Lanes<N, decltype(name(T()))> result; \
    WF_UNROLLED(j, N) result.at[j] = name(x.at[j]); \
    return result; \
  } \
  template <int N> WF auto name(Gate<N> x) { return name(Lanes<N>(x)); }
#define WF_BINARY_AS(name, formula) \
  template <int N, class T> WF auto name(Lanes<N, T> as, Lanes<N, T> bs) { \
    const auto of = [](T a, T b) { return formula; }; \
    Lanes<N, decltype(of(T(), T()))> result; \
    WF_UNROLLED(j, N) result.at[j] = of(as.at[j], bs.at[j]); \
    return result; \
  } \
  template <int N> WF auto name(Gate<N> a, Gate<N> b) { return name(Lanes<N>(a), Lanes<N>(b)); }
#define WF_BINARY(name) WF_BINARY_AS(name, name(a, b))
WF_UNARY(neg)
WF_UNARY(abs)
WF_UNARY(exp)
WF_UNARY(log)
WF_UNARY(sqrt)
WF_UNARY(rsqrt)
WF_UNARY(expm1)
WF_UNARY(log1p)
WF_UNARY(erf)
WF_UNARY(erfc)
WF_UNARY(erfinv)
WF_UNARY(floor)
WF_UNARY(round_to_even)
WF_UNARY(sin)
WF_UNARY(cos)
WF_UNARY(tan)
WF_UNARY(asin)
WF_UNARY(acos)
WF_UNARY(atan)
WF_UNARY(sinh)
WF_UNARY(cosh)
WF_UNARY(asinh)
WF_UNARY(acosh)
WF_UNARY(atanh)
WF_UNARY(lgamma)
WF_UNARY(digamma)
WF_UNARY(trigamma)
WF_UNARY(tanh)
WF_UNARY(sigmoid)
WF_UNARY(fast_exp)
WF_UNARY(fast_tanh)
WF_UNARY(fast_sigmoid)
WF_UNARY(to_bool)
WF_UNARY(to_f16)
WF_UNARY(to_bf16)
WF_BINARY_AS(operator+, add(a, b))
WF_BINARY_AS(operator-, sub(a, b))
WF_BINARY_AS(operator*, mul(a, b))
WF_BINARY_AS(operator/, quotient(a, b))
WF_BINARY(div)
WF_BINARY(fmod)
WF_BINARY(pow)
WF_BINARY(max)
WF_BINARY(min)
WF_BINARY(less)
WF_BINARY(equal)
WF_BINARY(atan2)
WF_BINARY(copysign)
WF_BINARY(bit_and)
WF_BINARY(bit_or)
WF_BINARY(bit_xor)
WF_BINARY(shift_left)
WF_BINARY(shift_right)
WF_BINARY(hash)

template <class To, int N, class From> WF Lanes<N, To> cast(Lanes<N, From> x) {
  Lanes<N, To> result;
  WF_UNROLLED(j, N) result.at[j] = cast<To>(x.at[j]);
  return result;
}
template <class To, int N> WF Lanes<N, To> cast(Gate<N> x) { return cast<To>(Lanes<N>(x)); }

template <int N, class T> WF Lanes<N, T> select(Lanes<N> mask, Lanes<N, T> yes, Lanes<N, T> no) {
  WF_UNROLLED(j, N) yes.at[j] = select(mask.at[j], yes.at[j], no.at[j]);
  return yes;
}

template <class How, int N, class T> WF Lanes<N, T> include(Lanes<N, T> total, bool counts, Lanes<N, T> x) {
  WF_UNROLLED(j, N) total.at[j] = How::of(total.at[j], counts ? x.at[j] : How::template nothing<T>());
  return total;
}

// Combines the lanes that lie a multiple of APART from each other.
template <class How, int APART, int N, class T> WF Lanes<N, T> across_warp(Lanes<N, T> x) {
#pragma unroll
  for (int lanes = APART; lanes < 32; lanes *= 2) {
    WF_UNROLLED(j, N) x.at[j] = How::of(x.at[j], swapped(x.at[j], lanes));
  }
  return x;
}

// A thread's rows, in the tensor cores' order: pairs of neighbours, eight apart.
// `at` maps a row to its address. Loads past an edge repeat some row before it, and stores there are dropped.
template <int PER_THREAD> struct Rows {
  Index first, count;
  // Offsets from `first` that are stored lie below this.
  int stored;
  WF Rows(Index first, Index count, int stored) : first(first), count(count), stored(stored) {}
  WF Rows(Index first, Index count) : Rows(first, count, least<Index>(count - first, 8 * PER_THREAD)) {}
  static WF constexpr int offset(int j) { return j / 2 * 8 + j % 2; }
  WF Index clamped(int j) const { return least(first + offset(j), count - 1); }

  template <int WIDTH, class At> WF auto load(At at, int column) const {
    Lanes<PER_THREAD, decltype(loaded(*at(0)))> x;
    WF_UNROLLED(j, PER_THREAD) x.at[j] = at(clamped(j))[least(column, WIDTH - 1)];
    return x;
  }

  // Rows that lie `pitch` apart share one address, which saves most of the instructions.
  template <int WIDTH, class T> WF auto load(const T* row_0, Index pitch, int column) const {
    const T* const own = row_0 + clamped(0) * pitch + least(column, WIDTH - 1);
    const int existing = least<Index>(count - first, 8 * PER_THREAD);
    Lanes<PER_THREAD, decltype(loaded(*own))> x(loaded(*own));
    WF_UNROLLED(j, PER_THREAD) if (j > 0 && offset(j) < existing) x.at[j] = own[offset(j) * pitch];
    return x;
  }
  template <class T, class Number> WF void store(T* row_0, Index pitch, int column, bool in_row, Lanes<PER_THREAD, Number> x) const {
    T* const own = row_0 + first * pitch + column;
    const int wanted = in_row ? stored : 0;
    WF_UNROLLED(j, PER_THREAD) if (offset(j) < wanted) own[offset(j) * pitch] = x.at[j];
  }

  template <class At, class T, class Wanted> WF void store(At at, int column, bool in_row, Lanes<PER_THREAD, T> x, Wanted wanted) const {
    WF_UNROLLED(j, PER_THREAD) {
      const Index row = first + offset(j);
      if (in_row && offset(j) < stored && wanted(row)) at(row)[column] = x.at[j];
    }
  }
  template <class At, class T> WF void store(At at, int column, bool in_row, Lanes<PER_THREAD, T> x) const {
    store(at, column, in_row, x, [](Index) { return true; });
  }

  // Lanes past an edge may hold anything, so only those that would be stored count.
  WF void check(bool in_row, Lanes<PER_THREAD> holds, u32* error_flag, u32 fault) const {
    WF_UNROLLED(j, PER_THREAD) if (in_row && offset(j) < stored && holds.at[j] == 0) raise_fault(error_flag, fault);
  }

  // A matmul without tensor cores, by BLOCKS diagonal blocks of K by COLUMNS.
  template <int BLOCKS, int K, int COLUMNS, int STRIDE, class Left, class Right>
  WF auto dot(Left left, Right right, int column) const {
    column = least(column, BLOCKS * COLUMNS - 1);
    const Index first_k = column / COLUMNS * K;
    using T = decltype(loaded(*left(0)));
    Lanes<PER_THREAD, T> sum(0);
    WF_UNROLLED(j, PER_THREAD) {
      const auto *x = left(clamped(j)) + first_k, *w = right(clamped(j)) + first_k * STRIDE + column % COLUMNS;
      for (Index k = 0; k < K; k++) sum.at[j] = multiply_add<T>(x[k], w[k * STRIDE], sum.at[j]);
    }
    return sum;
  }
};
