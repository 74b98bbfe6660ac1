// Matrices of 16 by 16 that a warp holds as the tensor cores do, and the tiles in shared memory that they come from.

struct Square {
  float halves[2][4];
  WF Square() {}
  WF explicit Square(float x) { WF_UNROLLED(j, 8) (*this)[j] = x; }
  WF float& operator[](int j) { return halves[j / 4][j % 4]; }
  // Where a thread's `j`th number lies.
  static WF int row_of(int j) { return lane() / 4 + j / 2 % 2 * 8; }
  static WF int column_of(int j) { return lane() % 4 * 2 + j % 2 + j / 4 * 8; }
  template <class Number> static WF Square filled(Number number) {
    Square x;
    WF_UNROLLED(j, 8) x[j] = number(j);
    return x;
  }
  template <class Number> static WF Square by_row(Number number) { return filled([&](int j) { return number(row_of(j)); }); }
  template <class Number> static WF Square by_column(Number number) { return filled([&](int j) { return number(column_of(j)); }); }
  friend WF Square operator*(Square a, Square b) { return filled([&](int j) { return a[j] * b[j]; }); }
  friend WF Square operator+(Square a, Square b) { return filled([&](int j) { return a[j] + b[j]; }); }
  friend WF Square operator-(Square a, Square b) { return filled([&](int j) { return a[j] - b[j]; }); }
  friend WF Square operator-(Square a) { return filled([&](int j) { return -a[j]; }); }
};

WF uint4 load_flipped_matrices(u32 own_row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(own_row) : "memory");
  return r;
}
// Only from Hopper on.
template <bool IS_FLIPPED> WF void store_matrices(u32 own_row, uint4 r) {
  if constexpr (IS_FLIPPED) asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(own_row), "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w) : "memory");
  else asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(own_row), "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w) : "memory");
}
WF u32 transposed_block(u32 word) { asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word)); return word; }

// A square as an operand. Each word is a block of 8 by 8: upper left, lower left, upper right, lower right.
template <class Element> struct Rounded {
  uint4 words;
  WF Rounded() {}
  WF explicit Rounded(uint4 words) : words(words) {}
  WF explicit Rounded(Square x)
      : words{Element::pair(x[0], x[1]), Element::pair(x[2], x[3]), Element::pair(x[4], x[5]), Element::pair(x[6], x[7])} {}
  WF u32 block(int i) const { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }
  WF Square widened() const { return Square::filled([&](int j) { return float(Element{u16(block(j / 2) >> j % 2 * 16)}); }); }
  WF Rounded flipped() const {
    return Rounded(uint4{transposed_block(words.x), transposed_block(words.z), transposed_block(words.y), transposed_block(words.w)});
  }
  // With zeros for the numbers `j` that it does not keep.
  template <class Keeps> WF Rounded only(Keeps keeps) const {
    const auto kept = [&](int i) { return block(i) & ((keeps(2 * i) ? 0xffffu : 0) | (keeps(2 * i + 1) ? 0xffff0000u : 0)); };
    return Rounded(uint4{kept(0), kept(1), kept(2), kept(3)});
  }
};

// Adds `left` times the transpose of `right`: the dot products of their rows.
template <class Element> WF void add_dots(Square& sum, Rounded<Element> left, Rounded<Element> right) {
  mma(Element(), sum.halves[0], left.words, right.words.x, right.words.z);
  mma(Element(), sum.halves[1], left.words, right.words.y, right.words.w);
}

#define WF_IN_PAIRS(i, count) _Pragma("unroll 2") for (int i = 0; i < (count); i++)

// Eight neighbouring numbers of one step, which is what a thread moves between a tile and global memory.
struct OctetPlace {
  int step, column;
};

template <class T> WF Lanes<8> load_octet(const T* from) {
  Lanes<8> x;
  if constexpr (sizeof(T) == 4) {
    const float4 low = *(const float4*)from, high = *(const float4*)(from + 4);
    const float numbers[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    WF_UNROLLED(j, 8) x.at[j] = numbers[j];
  } else {
    Square numbers = Rounded<T>(*(const uint4*)from).widened();
    WF_UNROLLED(j, 8) x.at[j] = numbers[j];
  }
  return x;
}
template <class T> WF void store_octet(T* to, Lanes<8> x) {
  if constexpr (sizeof(T) == 4) {
    WF_UNROLLED(i, 2) ((float4*)to)[i] = float4{x.at[4 * i], x.at[4 * i + 1], x.at[4 * i + 2], x.at[4 * i + 3]};
  } else {
    *(uint4*)to = Rounded<T>(Square::filled([&](int j) { return x.at[j]; })).words;
  }
}

// Reduces a row of WIDTH numbers, for each of the neighbouring lanes that have its octets.
template <class How, int WIDTH> WF float reduce_row(Lanes<8> x) {
  WF_UNROLLED(round, 3) WF_UNROLLED(j, 4 >> round) x.at[j] = How::of(x.at[j], x.at[j + (4 >> round)]);
  return among_lanes<How, WIDTH / 8, 1>(x.at[0]);
}

WF bool holds(float mask) { return mask != 0; }
WF void prefetch_octet(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
WF void await_own_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A row for each of some steps. The gap after each row spreads a column over the banks.
template <class T, int STEPS, int WIDTH> struct StepTile {
  static constexpr int PITCH = (WIDTH + 8) * sizeof(T), BYTES = STEPS * PITCH;
  u32 address;
  WF u32 address_of(int step, int column) const { return address + step * PITCH + column * int(sizeof(T)); }
  WF T& number_at(int step, int column) const { return shared_at<T>(address_of(step, column)); }

  // The `i`th octet of each of THREADS.
  template <int THREADS> static WF OctetPlace octet(int i, int first_step = 0) {
    const unsigned thread = threadIdx.x % THREADS, across = WIDTH / 8, index = i * THREADS + thread;
    // The same, in a way that the compiler sees through.
    if constexpr (THREADS % across == 0) return {first_step + int(i * (THREADS / across) + thread / across), int(thread % across * 8)};
    else return {first_step + int(index / across), int(index % across * 8)};
  }
  WF void fetch_octet(OctetPlace place, bool exists, const T* from) const {
    WF_UNROLLED(i, int(sizeof(T)) / 2) copy_later<16>(address_of(place.step, place.column) + 16 * i, (const char*)from + 16 * i, exists);
  }
  WF void put_octet(OctetPlace place, bool exists, Lanes<8> x, float otherwise = 0) const {
    WF_UNROLLED(j, 8) x.at[j] = exists ? x.at[j] : otherwise;
    store_octet(&number_at(place.step, place.column), x);
  }
  WF Lanes<8> get_octet(OctetPlace place) const { return load_octet(&number_at(place.step, place.column)); }
  WF void copy_octet(OctetPlace place, T* to) const {
    WF_UNROLLED(i, int(sizeof(T)) / 2) ((uint4*)to)[i] = shared_at<uint4>(address_of(place.step, place.column) + 16 * i);
  }

  // The rest take a square by its numbers among those down and across. Flipped, its rows are the tile's columns.
  template <bool IS_ACROSS_FIRST> WF u32 own_row(int down, int across) const {
    const int second = lane() / 8 % 2 * 8, third = lane() / 16 * 8;
    return address_of(down * 16 + lane() % 8 + (IS_ACROSS_FIRST ? third : second), across * 16 + (IS_ACROSS_FIRST ? second : third));
  }
  // The two sides of a product want their blocks in different registers.
  template <bool IS_FLIPPED, bool IS_RIGHT> WF Rounded<T> operand(int down, int across) const {
    const u32 row = own_row<IS_FLIPPED != IS_RIGHT>(down, across);
    const uint4 r = IS_FLIPPED ? load_flipped_matrices(row) : load_matrices(row);
    return Rounded<T>(IS_RIGHT ? uint4{r.x, r.z, r.y, r.w} : r);
  }
  WF Rounded<T> left_side(int down, int across) const { return operand<false, false>(down, across); }
  WF Rounded<T> right_side(int down, int across) const { return operand<false, true>(down, across); }
  WF Rounded<T> flipped_left(int down, int across) const { return operand<true, false>(down, across); }
  WF Rounded<T> flipped_right(int down, int across) const { return operand<true, true>(down, across); }

  template <bool IS_FLIPPED> WF T& own_number(int down, int across, int j) const {
    const int row = Square::row_of(j), column = Square::column_of(j);
    return number_at(down * 16 + (IS_FLIPPED ? column : row), across * 16 + (IS_FLIPPED ? row : column));
  }
  template <bool IS_FLIPPED = false> WF Square read_square(int down, int across) const {
    if constexpr (sizeof(T) == 4) return Square::filled([&](int j) { return own_number<IS_FLIPPED>(down, across, j); });
    else return operand<IS_FLIPPED, false>(down, across).widened();
  }
  template <bool IS_FLIPPED = false> WF void write_square(int down, int across, Square x) const {
    if constexpr (sizeof(T) == 4) {
      WF_UNROLLED(j, 8) own_number<IS_FLIPPED>(down, across, j) = x[j];
    } else {
#if __CUDA_ARCH__ >= 900
      store_matrices<IS_FLIPPED>(own_row<IS_FLIPPED>(down, across), Rounded<T>(x).words);
#else
      const Rounded<T> rounded = IS_FLIPPED ? Rounded<T>(x).flipped() : Rounded<T>(x);
      WF_UNROLLED(i, 4) *(u32*)&own_number<false>(down, across, 2 * i) = rounded.block(i);
#endif
    }
  }
};
