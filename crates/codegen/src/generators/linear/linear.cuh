// Scans whose carries are linear, in chunks of time that run side by side.

// A value of the cell as `slope * h + offset`, for the state h that its chunk starts from. The cell runs on these as it
// is written, so the offset is what a zero state would give. A product of many gates outruns the range of a float.
struct Linear {
  double slope;
  Lanes<1> offset;
  WF Linear(double slope, Lanes<1> offset) : slope(slope), offset(offset) {}
  WF Linear(Lanes<1> known) : Linear(0, known) {}
};

WF Linear unknown_state() { return {1, Lanes<1>(0)}; }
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

WF Lanes<1> state_after(Linear chunk, Lanes<1> h) { return Lanes<1>(float(fma(chunk.slope, double(h.at[0]), double(chunk.offset.at[0])))); }

// Whether that is as good as taking the chunk's steps: it is finite, and not what is left of two huge terms.
// A state that is not finite always fails, since only the steps can tell whether a reset discards it.
WF bool can_skip(Linear chunk, Lanes<1> h) {
  const float before = fabsf(h.at[0]), after = fabsf(state_after(chunk, h).at[0]);
  return after < __int_as_float(0x7f800000) && fabs(chunk.slope) * before <= 4.0 * fmaxf(before, after);
}
