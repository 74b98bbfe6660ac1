// Every elementwise function, on single numbers. `float` and `double` have overloads, and templates serve the integers.

#define WF __device__ __forceinline__
#define WF_INLINED __attribute__((always_inline))
#define WF_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

using Index = long long;
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

template <class T> WF constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> WF constexpr bool is_float() { return T(0.5f) != T(0); }
template <class T> WF constexpr bool is_signed() { return !(T(-1) > T(0)); }
template <class T> WF bool is_negative(T x) { return is_signed<T>() && i64(x) < 0; }
template <class T> WF T lowest() {
  if constexpr (is_float<T>()) return __int_as_float(0xff800000);
  else return is_signed<T>() ? T(~0ull << (8 * sizeof(T) - 1)) : T(0);
}

// In memory, every integer takes 64 bits.
template <class T> struct Held {
  i64 bits;
  WF void operator=(T x) { bits = x; }
  WF operator T() const { return T(bits); }
};
// A number from memory, in the type that it is computed in. Only narrowed floats are stored in two bytes.
template <class T> WF T loaded(Held<T> x) { return x; }
template <class T> WF auto loaded(T x) {
  if constexpr (sizeof(T) == 2) return float(x);
  else return x;
}

WF float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
WF float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
WF float fast_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
WF float fast_sigmoid(float x) { return fmaf(fast_tanh(0.5f * x), 0.5f, 0.5f); }
WF float fast_exp(float x) { return power_of_two(1.442695041f * x); }

// Arithmetic. Integers wrap, which C++ promises only of unsigned ones.
template <class T> WF T neg(T x) {
  if constexpr (is_float<T>()) return -x;
  else return T(0 - u64(x));
}
template <class T> WF T add(T a, T b) {
  if constexpr (is_float<T>()) return a + b;
  else return T(u64(a) + u64(b));
}
template <class T> WF T sub(T a, T b) {
  if constexpr (is_float<T>()) return a - b;
  else return T(u64(a) - u64(b));
}
template <class T> WF T mul(T a, T b) {
  if constexpr (is_float<T>()) return a * b;
  else return T(u64(a) * u64(b));
}
template <class T> WF T multiply_add(T a, T b, T c) {
  if constexpr (is_float<T>()) return ::fma(a, b, c);
  else return add(mul(a, b), c);
}
template <class T> WF T div(T a, T b) {
  if constexpr (is_float<T>()) return a / b;
  else return b == 0 ? T(0) : is_signed<T>() && b == T(-1) ? neg(a) : T(a / b);
}
// Faster, but a float may be off in its last two bits, even where the exact result is whole.
WF float quotient(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
template <class T> WF T quotient(T a, T b) { return div(a, b); }
template <class T> WF T fmod(T a, T b) {
  if constexpr (is_float<T>()) return ::fmod(a, b);
  else return b == 0 || (is_signed<T>() && b == T(-1)) ? T(0) : T(a % b);
}
template <class T> WF T abs(T x) {
  if constexpr (is_float<T>()) return ::fabs(x);
  else return is_negative(x) ? neg(x) : x;
}
template <class T> WF T pow(T base, T exponent) {
  if constexpr (is_float<T>()) {
    return ::pow(base, exponent);
  } else {
    if (is_negative(exponent) && base != 1 && base != T(-1)) return 0;
    T product = 1;
#pragma unroll 1
    for (u64 rest = u64(exponent); rest != 0; rest /= 2, base = mul(base, base)) product = rest % 2 ? mul(product, base) : product;
    return product;
  }
}

// As exact as its arguments are, and without branches.
WF float fast_pow(float base, float exponent) {
  const float size = fabsf(base), whole = truncf(exponent);
  float power = size == 1 || exponent == 0 ? 1 : exp2f(exponent * __log2f(size));
  if (whole == exponent && truncf(whole / 2) != whole / 2) power = copysignf(power, base);
  return base < 0 && size < __int_as_float(0x7f800000) && whole != exponent ? __int_as_float(0x7fffffff) : power;
}

// Comparisons and choices. A boolean is the float 0 or 1, and a NaN is passed on.
template <class T> WF float less(T a, T b) { return a < b ? 1.f : 0.f; }
template <class T> WF float equal(T a, T b) { return a == b ? 1.f : 0.f; }
template <class T> WF T select(float mask, T yes, T no) { return mask != 0 ? yes : no; }
WF float max(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
WF float min(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
template <class T> WF T max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> WF T min(T a, T b) { return a < b || a != a ? a : b; }

// Bits. A count beyond the width, or a negative one, shifts all of them out.
template <class T> WF T bit_and(T a, T b) { return a & b; }
template <class T> WF T bit_or(T a, T b) { return a | b; }
template <class T> WF T bit_xor(T a, T b) { return a ^ b; }
template <class T> WF T shift_left(T x, T count) { return u64(count) < 8 * sizeof(T) ? T(u64(x) << count) : T(0); }
template <class T> WF T shift_right(T x, T count) { return u64(count) < 8 * sizeof(T) ? T(x >> count) : is_negative(x) ? T(-1) : T(0); }
// SplitMix64.
WF i64 hash(i64 seed, i64 position) {
  u64 x = u64(seed) + (u64(position) + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return i64(x ^ x >> 31);
}

// A float saturates to 64 bits and then wraps. The hardware would not make 0 of a NaN.
template <class To, class From> WF To cast(From x) {
  if constexpr (is_float<To>() || !is_float<From>()) {
    return To(x);
  } else {
    if constexpr (sizeof(To) == 8 && !is_signed<To>()) if (x > 0) return __double2ull_rz(x);
    return x != x ? To(0) : To(sizeof(From) == 4 ? __float2ll_rz(x) : __double2ll_rz(x));
  }
}
template <class From> WF float to_bool(From x) { return x != 0 ? 1.f : 0.f; }
template <class From> WF float to_f16(From number) {
  float x = float(number);
  asm("{.reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h;}" : "+f"(x));
  return x;
}
template <class From> WF float to_bf16(From number) {
  float x = float(number);
  asm("{.reg .b16 h, zero; cvt.rn.bf16.f32 h, %0; mov.b16 zero, 0; mov.b32 %0, {zero, h};}" : "+f"(x));
  return x;
}

#define WF_OF_LIBRARY(name) \
  WF float name(float x) { return ::name##f(x); } \
  WF double name(double x) { return ::name(x); }
WF_OF_LIBRARY(exp)
WF_OF_LIBRARY(log)
WF_OF_LIBRARY(sqrt)
WF_OF_LIBRARY(rsqrt)
WF_OF_LIBRARY(expm1)
WF_OF_LIBRARY(log1p)
WF_OF_LIBRARY(erf)
WF_OF_LIBRARY(erfc)
WF_OF_LIBRARY(erfinv)
WF_OF_LIBRARY(floor)
WF_OF_LIBRARY(sin)
WF_OF_LIBRARY(cos)
WF_OF_LIBRARY(tan)
WF_OF_LIBRARY(asin)
WF_OF_LIBRARY(acos)
WF_OF_LIBRARY(atan)
WF_OF_LIBRARY(sinh)
WF_OF_LIBRARY(cosh)
WF_OF_LIBRARY(asinh)
WF_OF_LIBRARY(acosh)
WF_OF_LIBRARY(atanh)
WF_OF_LIBRARY(lgamma)
template <class T> WF T round_to_even(T x) { return ::rint(x); }
template <class T> WF T atan2(T a, T b) { return ::atan2(a, b); }
template <class T> WF T copysign(T a, T b) { return ::copysign(a, b); }

WF float sigmoid(float x) { return reciprocal(1 + power_of_two(-1.442695041f * x)); }
WF double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }

// The exponential form cancels near zero, where the series takes over.
WF float tanh(float x) {
  const float s = x * x;
  const float near = fmaf(x * s, fmaf(s, fmaf(s, fmaf(s, 62.f / 2835, -17.f / 315), 2.f / 15), -1.f / 3), x);
  const float far = fmaf(reciprocal(1 + power_of_two(2.885390082f * x)), -2, 1);
  return s < 0.0625f ? near : far;
}
WF double tanh(double x) { return ::tanh(x); }

// The derivatives of lgamma reflect a negative argument, and step it up to where their asymptotic series has converged.
// Their terms cancel, so floats are widened.
template <class T> WF T digamma(T number) {
  constexpr double PI = 3.141592653589793;
  double x = number, sum = 0;
  if (x == 0) return T(-1 / x);
  if (x < 0) sum = x == ::trunc(x) ? ::nan("") : -PI / ::tan(PI * (x - ::trunc(x))), x = 1 - x;
#pragma unroll 1
  for (; x < 12; x += 1) sum -= 1 / x;
  const double s = 1 / (x * x);
  const double series = s * (1. / 12 - s * (1. / 120 - s * (1. / 252 - s * (1. / 240 - s * (1. / 132 - s * (691. / 32760))))));
  return T(sum + ::log(x) - 0.5 / x - series);
}
template <class T> WF T trigamma(T number) {
  constexpr double PI = 3.141592653589793;
  double x = number < 0 ? 1 - double(number) : number, sum = 0;
#pragma unroll 1
  for (; x < 12; x += 1) sum += 1 / (x * x);
  const double s = 1 / (x * x);
  sum += 1 / x + s / 2 + s / x * (1. / 6 - s * (1. / 30 - s * (1. / 42 - s * (1. / 30 - s * (5. / 66 - s * (691. / 2730))))));
  if (!(number < 0)) return T(sum);
  const double pole = PI / ::sin(PI * (number - ::trunc(double(number))));
  return T(pole * pole - sum);
}

// The ways to reduce.
struct Sum {
  template <class T = float> static WF T nothing() { return 0; }
  template <class T> static WF T of(T a, T b) { return add(a, b); }
};
struct Max {
  template <class T = float> static WF T nothing() { return lowest<T>(); }
  template <class T> static WF T of(T a, T b) { return max(a, b); }
};

WF void raise_fault(u32* error_flag, u32 fault) { *(volatile u32*)error_flag = fault; }

// Lists are never empty here, so 0 is always a safe answer.
WF Index checked_index(Index index, Index length, u32* error_flag, u32 fault) {
  if (u64(index) < u64(length)) return index;
  raise_fault(error_flag, fault);
  return 0;
}
