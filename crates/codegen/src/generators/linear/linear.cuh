// Scans whose carries are linear, in chunks of time that run side by side.

// A value of the cell as `slope * h + offset`, for one number h of the state that its chunk starts from.
// The cell runs on these as it is written, so the offset is what a zero state would give.
// A product of many gates outruns the range of a float.
struct Linear {
  double slope;
  Lanes<1> offset;
  WF Linear(double slope, Lanes<1> offset) : slope(slope), offset(offset) {}
  WF Linear(Lanes<1> known) : Linear(0, known) {}
};

WF Linear unknown_state(bool is_h) { return {is_h ? 1.0 : 0.0, Lanes<1>(0)}; }
WF Linear neg(Linear x) { return {-x.slope, neg(x.offset)}; }
WF Linear operator+(Linear x, Linear y) { return {x.slope + y.slope, x.offset + y.offset}; }
WF Linear operator-(Linear x, Linear y) { return {x.slope - y.slope, x.offset - y.offset}; }
WF Linear operator*(Linear x, Lanes<1> y) { return {x.slope * y.at[0], x.offset * y}; }
WF Linear operator*(Lanes<1> x, Linear y) { return y * x; }
WF Linear operator/(Linear x, Lanes<1> y) { return {x.slope / y.at[0], x.offset / y}; }
WF Linear div(Linear x, Lanes<1> y) { return {x.slope / y.at[0], div(x.offset, y)}; }
WF Linear select(Lanes<1> mask, Linear yes, Linear no) {
  return {mask.at[0] != 0 ? yes.slope : no.slope, select(mask, yes.offset, no.offset)};
}

// What a chunk does to N states that affect each other.
template <int N> struct Summary {
  double slopes[N][N];
  float offsets[N];
};

// Its numbers lie `pitch` apart.
template <int N> WF Summary<N> summary_at(const double* slopes, const float* offsets, Index pitch) {
  Summary<N> chunk;
  WF_UNROLLED(i, N) WF_UNROLLED(j, N) chunk.slopes[i][j] = slopes[(i * N + j) * pitch];
  WF_UNROLLED(i, N) chunk.offsets[i] = offsets[i * pitch];
  return chunk;
}

template <int N> struct Skip {
  Lanes<1> after[N];
  // Whether that is as good as taking the chunk's steps: it is finite, and not what is left of two huge terms.
  // Huge is beside the largest of the N states, since each alone passes through zero whenever they oscillate.
  // A state that is not finite always fails, since only the steps can tell whether a reset discards it.
  bool is_trusted;
};

template <int N, class... States> WF Skip<N> skip(const Summary<N>& chunk, States... states) {
  const float before[N] = {states.at[0]...};
  Skip<N> result;
  float largest = 0, largest_term = 0;
  WF_UNROLLED(i, N) {
    double term = 0;
    WF_UNROLLED(j, N) term = fma(chunk.slopes[i][j], double(before[j]), term);
    const float after = term + chunk.offsets[i];
    result.after[i] = Lanes<1>(after);
    largest = max(largest, max(fabsf(before[i]), fabsf(after)));
    largest_term = max(largest_term, fabsf(term));
  }
  result.is_trusted = largest < __int_as_float(0x7f800000) && largest_term <= 4 * N * largest;
  return result;
}
