// Elements that are found through index maps. A thread has a few of them, and `nth` counts those.

template <int N, class At> WF auto each(At at) {
  Lanes<N, decltype(at(0))> x;
  WF_UNROLLED(nth, N) x.at[nth] = at(nth);
  return x;
}

// Indices are never negative where they count, and unsigned division is cheaper.
template <int UNIT> WF int top_digit(int index) { return u32(index) / UNIT; }
template <int UNIT, int COUNT> WF int digit(int index) { return u32(index) / UNIT % COUNT; }
WF bool is_inside(int index, int count) { return u32(index) < u32(count); }

// An index that the cell has computed, or -1 if it is out of range.
WF int narrowed(Index index, int count) { return u64(index) < u64(count) ? int(index) : -1; }

template <class T, class Fill> WF auto load_or(bool exists, const T* address, Fill fill) {
  using Number = decltype(loaded(*address));
  return exists ? loaded(*address) : Number(fill);
}

template <int N, class T, class Exists, class At> WF void store_each(Lanes<N, T> x, Exists exists, At at) {
  WF_UNROLLED(nth, N) if (exists(nth)) *at(nth) = x.at[nth];
}

template <int N, class Exists> WF bool has_zero(Lanes<N> x, Exists exists) {
  bool found = false;
  WF_UNROLLED(nth, N) found |= exists(nth) && x.at[nth] == 0;
  return found;
}

template <class How, int N, class T, class Exists> WF Lanes<N, T> include_each(Lanes<N, T> total, Lanes<N, T> x, Exists exists) {
  WF_UNROLLED(nth, N) total.at[nth] = How::of(total.at[nth], exists(nth) ? x.at[nth] : How::template nothing<T>());
  return total;
}

// Combines all lanes of TEAM threads that lie APART from each other. The first of them gets the result.
template <class How, int TEAM, int APART, int N, class T> WF T across_team(Lanes<N, T> x) {
  T total = x.at[0];
  WF_UNROLLED(nth, N - 1) total = How::of(total, x.at[nth + 1]);
#pragma unroll
  for (int lanes = APART; lanes < least(32, APART * TEAM); lanes *= 2) total = How::of(total, T(swapped(total, lanes)));
  if constexpr (TEAM > 1 && APART * TEAM > 32) {
    constexpr int STEP = APART > 32 ? APART : 32;
    T* const parts = (T*)shared + threadIdx.x;
    __syncthreads();
    *parts = total;
    __syncthreads();
    if (threadIdx.x % (APART * TEAM) < APART) WF_UNROLLED(other, APART * TEAM / STEP - 1) total = How::of(total, parts[(other + 1) * STEP]);
  }
  return total;
}
