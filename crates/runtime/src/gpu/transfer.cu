// Copies up to MOST matrices in one launch, converting and transposing them. A block moves SIDE * SIDE numbers.
// If a call has raised its error flag, it spoils them: see `spoilt`.

typedef unsigned long long Word;

constexpr int MOST = 96, SIDE = 64, THREADS = 256, EACH = SIDE * SIDE / THREADS;
// In the order of `DType`.
enum DType { BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };

struct Transfer {
    Word source, target, rows, columns;
    unsigned first_block;
    unsigned char source_dtype, via, target_dtype, transposes;
};

// Unused entries start at a block that does not exist.
struct Transfers {
    // Both null unless the targets are the results of a call that can fail.
    const unsigned* error_flag;
    unsigned* report;
    Transfer list[MOST];
};

// Where this thread's number `i` lies in a block's part of a matrix, or -1 beyond the matrix.
struct Part {
    long long first, stride, rows, columns, elements;

    __device__ long long at(int i) const {
        const int row = i * (THREADS / SIDE) + threadIdx.x / SIDE, column = threadIdx.x % SIDE;
        const long long index = first + row * stride + column;
        return row < rows && column < columns && index < elements ? index : -1;
    }
};

template <int DTYPE>
__device__ void load(Word source, const Part& part, float (&numbers)[EACH]) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const long long at = part.at(i);
        if (DTYPE == F32) {
            numbers[i] = at < 0 ? 0.f : ((const float*)source)[at];
        } else {
            const unsigned short bits = at < 0 ? 0 : ((const unsigned short*)source)[at];
            if (DTYPE == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(numbers[i]) : "h"(bits));
            else numbers[i] = __uint_as_float((unsigned)bits << 16);
        }
    }
}

__device__ void store(Word target, int dtype, long long at, float number) {
    if (dtype == F32) {
        ((float*)target)[at] = number;
        return;
    }
    unsigned short bits;
    if (dtype == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    ((unsigned short*)target)[at] = bits;
}

// The bits of a number of any dtype, as memory has them.

__device__ int bytes_of(int dtype) {
    return dtype <= I8 ? 1 : dtype <= I16 || dtype == F16 || dtype == BF16 ? 2 : dtype <= I32 || dtype == F32 ? 4 : 8;
}

__device__ bool is_unsigned(int dtype) { return dtype == BOOL || dtype == U8 || dtype == U16 || dtype == U32 || dtype == U64; }

__device__ Word read_bits(Word address, int dtype, long long at) {
    switch (bytes_of(dtype)) {
        case 1: return ((const unsigned char*)address)[at];
        case 2: return ((const unsigned short*)address)[at];
        case 4: return ((const unsigned*)address)[at];
        default: return ((const Word*)address)[at];
    }
}

__device__ void write_bits(Word address, int dtype, long long at, Word bits) {
    switch (bytes_of(dtype)) {
        case 1: ((unsigned char*)address)[at] = bits; break;
        case 2: ((unsigned short*)address)[at] = bits; break;
        case 4: ((unsigned*)address)[at] = bits; break;
        default: ((Word*)address)[at] = bits;
    }
}

__device__ Word bits_of_float(float number, int dtype) {
    unsigned short half;
    if (dtype == F32) return __float_as_uint(number);
    if (dtype == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(number));
    else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(number));
    return half;
}

// As `Scalar::cast` defines it.
__device__ __noinline__ Word cast(Word bits, int from, int to) {
    if (from == to) return bits;
    if (from < F16) {
        const int unused = 64 - 8 * bytes_of(from);
        const long long integer = is_unsigned(from) ? bits << unused >> unused : (long long)(bits << unused) >> unused;
        if (to < F16) return to == BOOL ? integer != 0 : integer;
        if (to == F64) return __double_as_longlong(from == U64 ? (double)bits : (double)integer);
        return bits_of_float(from == U64 ? (float)bits : (float)integer, to);
    }
    float narrow = __uint_as_float(from == BF16 ? bits << 16 : bits);
    if (from == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(narrow) : "h"((unsigned short)bits));
    const double number = from == F64 ? __longlong_as_double(bits) : narrow;
    if (to == BOOL) return number != 0;
    if (to == F64) return __double_as_longlong(number);
    if (to >= F16) return bits_of_float((float)number, to);
    return number != number ? 0 : to == U64 && number > 0 ? (Word)number : (Word)(long long)number;
}

// What a failed call returns: NaN, false, or the integer that is farthest from zero.
__device__ Word spoilt(int dtype) {
    if (dtype == BOOL) return 0;
    return dtype >= F16 || is_unsigned(dtype) ? ~Word(0) : Word(1) << (8 * bytes_of(dtype) - 1);
}

__device__ bool fits_float(int dtype) { return dtype == F16 || dtype == BF16 || dtype == F32; }

extern "C" __global__ void __launch_bounds__(THREADS) wavefold_transfer(const __grid_constant__ Transfers all) {
    int own = 0;
    for (int step = 64; step > 0; step /= 2) {
        if (own + step < MOST && all.list[own + step].first_block <= blockIdx.x) own += step;
    }
    const Transfer transfer = all.list[own];
    const long long rows = transfer.rows, columns = transfer.columns, block = blockIdx.x - transfer.first_block;
    const unsigned raised = all.error_flag ? *all.error_flag : 0;
    const float nan = __int_as_float(0x7fffffff);
    if (raised && blockIdx.x == 0 && threadIdx.x == 0) *(volatile unsigned*)all.report = raised;
    // A result that is already in place has a single block, since failures are rare.
    if (transfer.source == 0) {
        for (long long at = threadIdx.x; raised && at < rows * columns; at += THREADS) {
            write_bits(transfer.target, transfer.target_dtype, at, spoilt(transfer.target_dtype));
        }
        return;
    }

    Part from = {block * SIDE * SIDE, SIDE, SIDE, SIDE, rows * columns}, to = from;
    if (transfer.transposes) {
        const long long across = (columns + SIDE - 1) / SIDE, row = block / across * SIDE, column = block % across * SIDE;
        from = {row * columns + column, columns, rows - row, columns - column, rows * columns};
        to = {column * rows + row, rows, columns - column, rows - row, rows * columns};
    }

    const bool rounds_once = transfer.via == F32 || transfer.via == transfer.source_dtype || transfer.via == transfer.target_dtype;
    if (!fits_float(transfer.source_dtype) || !fits_float(transfer.target_dtype) || !rounds_once) {
#pragma unroll 1
        for (int i = 0; i < EACH; ++i) {
            const long long at = from.at(i);
            if (at < 0) continue;
            const Word bits = cast(read_bits(transfer.source, transfer.source_dtype, at), transfer.source_dtype, transfer.via);
            write_bits(transfer.target, transfer.target_dtype, transfer.transposes ? at % columns * rows + at / columns : at,
                       raised ? spoilt(transfer.target_dtype) : cast(bits, transfer.via, transfer.target_dtype));
        }
        return;
    }

    float numbers[EACH];
    if (transfer.source_dtype == F32) load<F32>(transfer.source, from, numbers);
    else if (transfer.source_dtype == F16) load<F16>(transfer.source, from, numbers);
    else load<BF16>(transfer.source, from, numbers);

    if (transfer.transposes) {
        __shared__ float tile[SIDE][SIDE + 1];
        const int row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
#pragma unroll
        for (int i = 0; i < EACH; ++i) tile[i * (THREADS / SIDE) + row][column] = numbers[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < EACH; ++i) numbers[i] = tile[column][i * (THREADS / SIDE) + row];
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        if (to.at(i) >= 0) store(transfer.target, transfer.target_dtype, to.at(i), raised ? nan : numbers[i]);
    }
}
