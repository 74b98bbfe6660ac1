// Operations in which any column of the result may need any of a row. Each goes from memory to memory.

// By one warp, 32 columns at a time.
template <int WIDTH, bool IS_REVERSED, class Target, class Source> WF void running_sum(Index row, Target target, Source source) {
  using T = decltype(loaded(*source(0)));
  auto* const sums = target(row);
  const auto* const terms = source(row);
  T before = 0;
  for (Index first = 0; first < WIDTH; first += 32) {
    const Index step = first + lane(), column = IS_REVERSED ? WIDTH - 1 - step : step;
    T sum = step < WIDTH ? loaded(terms[column]) : T(0);
    WF_UNROLLED(level, 5) {
      const T earlier = __shfl_up_sync(~0u, sum, 1 << level);
      if (lane() >= 1 << level) sum = add(earlier, sum);
    }
    if (first > 0) sum = add(before, sum);
    if (step < WIDTH) sums[column] = sum;
    before = __shfl_sync(~0u, sum, 31);
  }
}

// By one warp, 32 terms at a time. Of the lanes that name one column, the first takes the terms of all in their order.
template <class How, int WIDTH, int TERMS, class Target, class Source, class Indices>
WF void scatter(Index row, Target target, Source source, Indices indices) {
  using T = decltype(loaded(*source(0)));
  auto* const totals = target(row);
  const auto* const terms = source(row);
  const Index* const columns = indices(row);
  for (Index column = lane(); column < WIDTH; column += 32) totals[column] = How::template nothing<T>();
  for (Index first = 0; first < TERMS; first += 32) {
    const Index own = least<Index>(first + lane(), TERMS - 1), column = columns[own];
    const T term = terms[own];
    const bool counts = first + lane() < TERMS && u64(column) < WIDTH;
    const u32 peers = __match_any_sync(~0u, counts ? int(column) : -1);
    const bool leads = counts && lane() == __ffs(peers) - 1;
    __syncwarp();
    T total = leads ? loaded(totals[column]) : T(0);
    for (u32 rest = leads ? peers : 0; __any_sync(~0u, rest != 0); rest &= rest - 1) {
      const T next = __shfl_sync(~0u, term, rest != 0 ? __ffs(rest) - 1 : 0);
      if (rest != 0) total = How::of(total, next);
    }
    if (leads) totals[column] = total;
  }
}

// NaN is largest, and ties keep their order.
template <class T> WF bool sorts_before(T a, Index column_of_a, T b, Index column_of_b) {
  if (a == b || (a != a && b != b)) return column_of_a < column_of_b;
  return a < b || b != b;
}

// A bitonic sort by a warp or a whole block. Every exchange moves the larger element up, so columns that the row lacks
// act as the largest of all, and need no room.
template <int WIDTH, int THREADS, class Target, class Source> WF void argsort(Index row, Target target, Source source) {
  Index* const order = target(row);
  const auto* const keys = source(row);
  const Index own = threadIdx.x % THREADS;
  for (Index column = own; column < WIDTH; column += THREADS) order[column] = column;
  for (Index half = 1; half < WIDTH; half *= 2) {
    for (Index apart = half; apart > 0; apart /= 2) {
      if constexpr (THREADS == 32) __syncwarp();
      else __syncthreads();
      for (Index pair = own;; pair += THREADS) {
        const Index low = 2 * pair - (pair & (apart - 1)), high = apart == half ? low ^ (2 * half - 1) : low + apart;
        if (low >= WIDTH) break;
        if (high >= WIDTH) continue;
        const Index a = order[low], b = order[high];
        if (sorts_before(loaded(keys[b]), b, loaded(keys[a]), a)) order[low] = b, order[high] = a;
      }
    }
  }
}

// A warp owns EACH columns, and goes through all the terms twice: to count those of each, and to list them.
template <int COLUMNS, int TERMS, int EACH> WF void sort_by_column(int* table, const Index* columns) {
  constexpr int AHEAD = 16;
  const int first = blockIdx.x * EACH, own = first + lane();
  int next = 0;
#pragma unroll 1
  for (int pass = 0; pass < 2; pass++) {
    int before = 0, count = 0;
    for (int start = 0; start < TERMS; start += 32 * AHEAD) {
      int named[AHEAD];
      WF_UNROLLED(i, AHEAD) named[i] = start + i * 32 + lane() < TERMS ? narrowed(columns[start + i * 32 + lane()], COLUMNS) : -1;
      WF_UNROLLED(i, AHEAD) {
        before += __popc(__ballot_sync(~0u, is_inside(named[i], first)));
        for (u32 found = __ballot_sync(~0u, is_inside(named[i] - first, EACH)); found != 0; found &= found - 1) {
          if (__shfl_sync(~0u, named[i], __ffs(found) - 1) != own) continue;
          if (pass == 1) table[COLUMNS + 1 + next + count] = start + i * 32 + __ffs(found) - 1;
          count++;
        }
      }
    }
    next = before;
    for (int other = 0; other < 32; other++) next += __shfl_sync(~0u, count, other) * (other < lane());
  }
  if (lane() < EACH && own <= COLUMNS) table[own] = next;
}
