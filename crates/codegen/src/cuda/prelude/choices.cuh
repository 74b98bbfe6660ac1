// Comparisons, choices and the rarer functions of a cell. Booleans and integers are floats like any other value.

WF_UNARY(expm1, expm1f(x))
WF_UNARY(log1p, log1pf(x))
WF_UNARY(erf, erff(x))
WF_UNARY(floor, floorf(x))
WF_BINARY(pow, powf(a, b))
WF_BINARY(less, a < b ? 1.f : 0.f)
WF_BINARY(equal, a == b ? 1.f : 0.f)

// Bit for bit the interpreter's.
WF u32 mix_bits(u32 state, float number) {
  u32 x = state ^ __float_as_uint(__fadd_rn(number, 0.f));
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}
WF_BINARY(hash, float(mix_bits(mix_bits(0x9e3779b9u, a), b) >> 8) * 0x1p-24f)

template <int N> WF Lanes<N> select(Lanes<N> mask, Lanes<N> yes, Lanes<N> no) {
  WF_UNROLLED(j, N) yes.at[j] = mask.at[j] != 0 ? yes.at[j] : no.at[j];
  return yes;
}

template <int N, class Position> WF Lanes<N> positions(Rows<N> rows, Position position) {
  Lanes<N> x;
  WF_UNROLLED(j, N) x.at[j] = float(position(rows.clamped(j)));
  return x;
}

// Lists are never empty here, so 0 is always a safe answer.
WF Index checked_index(float index, Index length, u32* error_flag, u32 fault) {
  if (index >= 0 && index < float(length) && index == floorf(index)) return Index(index);
  *(volatile u32*)error_flag = fault;
  return 0;
}

// One column of a list that is read at computed indices.
template <class At> struct Table {
  At element;
  Index length;
  u32 *error_flag, fault;
  template <int N> WF Lanes<N> operator()(Lanes<N> x) const {
    WF_UNROLLED(j, N) x.at[j] = *element(checked_index(x.at[j], length, error_flag, fault));
    return x;
  }
};
template <class At> WF Table<At> table(At element, Index length, u32* error_flag, u32 fault) { return {element, length, error_flag, fault}; }
