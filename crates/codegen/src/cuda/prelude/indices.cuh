// Values that follow from where they lie, or that are read at computed indices.

template <int N, class Position> WF Lanes<N, Index> positions(Rows<N> rows, Position position) {
  Lanes<N, Index> x;
  WF_UNROLLED(j, N) x.at[j] = position(rows.clamped(j));
  return x;
}

// For each row, the column of its source that its index names, or 0 if there is none.
template <int WIDTH, int N, class Source, class Indices> WF auto gather(Rows<N> rows, Source source, Indices indices) {
  Lanes<N, decltype(loaded(*source(0)))> x(0);
  WF_UNROLLED(j, N) {
    const Index column = *indices(rows.clamped(j));
    if (u64(column) < WIDTH) x.at[j] = source(rows.clamped(j))[column];
  }
  return x;
}

// One column of a list that is read at computed indices.
template <class At> struct Table {
  At element;
  Index length;
  u32 *error_flag, fault;
  template <int N> WF auto operator()(Lanes<N, Index> indices) const {
    Lanes<N, decltype(loaded(*element(0)))> x;
    WF_UNROLLED(j, N) x.at[j] = *element(checked_index(indices.at[j], length, error_flag, fault));
    return x;
  }
};
template <class At> WF Table<At> table(At element, Index length, u32* error_flag, u32 fault) { return {element, length, error_flag, fault}; }
