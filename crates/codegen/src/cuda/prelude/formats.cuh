// How the operands of a matmul are stored and multiplied.
//
// Weights are the left operand of the matrix instruction: a warp owns 8 units, and an instruction's 16 rows are
// two gates of those units. Batch rows are its columns. They lie in shared memory as a tile of 16-byte pieces,
// [octet of 8 values][part][row]. Every format takes a step of four such planes and two fragments of weights.

struct F16 {
  unsigned short bits;
  WF void operator=(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  WF operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
  static WF u32 pair(float a, float b) { u32 r; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b)); return r; }
};
struct Bf16 {
  unsigned short bits;
  WF void operator=(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  WF operator float() const { return __uint_as_float(u32(bits) << 16); }
  static WF u32 pair(float a, float b) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b)); return r; }
};
struct Tf32 {
  static WF u32 nearest(float x) { u32 r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(x)); return r; }
};

#define WF_MMA(Type, instruction) \
  WF void mma(Type, float (&sum)[4], uint4 a, u32 b0, u32 b1) { \
    asm("mma.sync.aligned." instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1)); \
  }
WF_MMA(F16, "m16n8k16.row.col.f32.f16.f16.f32")
WF_MMA(Bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
WF_MMA(Tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")

WF u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
template <class T> WF T& shared_at(u32 address) { return *(T*)__cvta_shared_to_generic(address); }

WF uint4 load_piece(u32 address) {
  uint4 r;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(address) : "memory");
  return r;
}
WF uint4 load_matrices(u32 own_row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(own_row) : "memory");
  return r;
}

// Scaled formats bring a row's or column's largest value to this power of two; a bounded value just takes it.
[[maybe_unused]] constexpr float BOUNDED_SCALE = 16384;
WF float unscale_for(float largest) {
  const int exponent = __float_as_int(largest) >> 23;
  return __int_as_float((exponent < 15 ? 1 : exponent - 14) << 23);
}
WF float inverse(float power) { return __int_as_float((254 << 23) - __float_as_int(power)); }

template <class Type, bool IS_SCALED> struct Half {
  using Element = Type;
  static constexpr int PARTS = 1;
  static constexpr bool SCALED = IS_SCALED, PAIRED = true, TENSOR_CORES = true;
  static constexpr float EXTRA = 1;
  static WF u32 pair(int, float a, float b) { return Type::pair(a, b); }
  static WF void multiply(float (&sum)[4], float (&extra)[4], uint4 a0, uint4 a1, uint4 b) {
    mma(Type(), sum, a0, b.x, b.y);
    mma(Type(), extra, a1, b.z, b.w);
  }
  static WF void multiply_folded(float (&sum)[4], float (&extra)[4], uint4 a, uint4 b) { multiply(sum, extra, a, a, b); }
};
using PlainF16 = Half<F16, false>;
using PlainBf16 = Half<Bf16, false>;
using ScaledF16 = Half<F16, true>;

// An f16 and the f16 of its remainder, which is magnified so that it does not underflow first.
struct SplitF16 {
  using Element = F16;
  static constexpr int PARTS = 2;
  static constexpr bool SCALED = true, PAIRED = true, TENSOR_CORES = true;
  static constexpr float EXTRA = 1.f / 2048;
  static WF u32 pair(int part, float a, float b) {
    const u32 high = F16::pair(a, b);
    float high_a, high_b;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(high_a), "=f"(high_b) : "r"(high));
    return part == 0 ? high : F16::pair((a - high_a) / EXTRA, (b - high_b) / EXTRA);
  }
  static WF void multiply(float (&sum)[4], float (&extra)[4], uint4 high, uint4 low, uint4 b) {
    mma(F16(), extra, high, b.z, b.w);
    mma(F16(), sum, high, b.x, b.y);
    mma(F16(), extra, low, b.x, b.y);
  }
  static WF void multiply_folded(float (&sum)[4], float (&extra)[4], uint4 a, uint4 b) { Half<F16, true>::multiply_folded(sum, extra, a, b); }
};

// Values as they are.
struct Whole {
  static constexpr int PARTS = 2;
  static constexpr bool SCALED = false, PAIRED = false, TENSOR_CORES = true;
  static constexpr float EXTRA = 1;
  static WF u32 word(float x) { return __float_as_uint(x); }
};

struct PlainTf32 : Whole {
  static WF u32 word(float x) { return Tf32::nearest(x); }
  static WF void multiply(float (&sum)[4], float (&extra)[4], uint4 a0, uint4 a1, uint4 b) {
    mma(Tf32(), sum, a0, b.x, b.y);
    mma(Tf32(), extra, a1, b.z, b.w);
  }
};

struct SplitTf32 : Whole {
  // Volatile, or both parts of every weight would be kept in registers across the steps of a recurrence.
  static WF void split(u32& x, u32& low) {
    const float whole = __uint_as_float(x);
    asm volatile("{.reg .b32 t; add.u32 t, %0, 0x1000; and.b32 %0, t, 0xffffe000;}" : "+r"(x));
    low = __float_as_uint(whole - __uint_as_float(x));
  }
  static WF uint4 split(uint4& x) {
    uint4 low;
    split(x.x, low.x), split(x.y, low.y), split(x.z, low.z), split(x.w, low.w);
    return low;
  }
  static WF void multiply(float (&sum)[4], float (&extra)[4], uint4 a0, uint4 a1, uint4 b) {
    const uint4 low0 = split(a0), low1 = split(a1), low = split(b);
    mma(Tf32(), extra, low0, b.x, b.y), mma(Tf32(), sum, a0, b.x, b.y), mma(Tf32(), extra, a0, low.x, low.y);
    mma(Tf32(), extra, low1, b.z, b.w), mma(Tf32(), sum, a1, b.z, b.w), mma(Tf32(), extra, a1, low.z, low.w);
  }
};

// One row without tensor cores: the four lanes of a unit each take a plane.
struct Fma : Whole {
  static constexpr bool TENSOR_CORES = false;
  static WF void add(float& sum, u32 a, u32 b) { sum = fmaf(__uint_as_float(a), __uint_as_float(b), sum); }
  static WF void multiply(float (&sum)[4], float (&)[4], uint4 a0, uint4 a1, uint4 b) {
    add(sum[0], a0.x, b.x), add(sum[1], a0.y, b.y), add(sum[0], a0.z, b.z), add(sum[1], a0.w, b.w);
    add(sum[2], a1.x, b.x), add(sum[3], a1.y, b.y), add(sum[2], a1.z, b.z), add(sum[3], a1.w, b.w);
  }
  static WF void multiply_folded(float (&sum)[4], float (&)[4], uint4 a, uint4 b) {
    add(sum[0], a.x, b.x), add(sum[1], a.y, b.y), add(sum[0], a.z, b.z), add(sum[1], a.w, b.w);
  }
};
