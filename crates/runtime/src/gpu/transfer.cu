// Makes up to MOST dense copies of views in one launch, and converts their numbers. A block moves SIDE * SIDE of them.
// If a call has raised its error flag, it spoils them: see `spoilt`.

typedef unsigned long long Word;
typedef long long Index;

constexpr int MOST = 56, SIDE = 64, THREADS = 256, EACH = SIDE * SIDE / THREADS, DOWN = THREADS / SIDE;
// In the order of `DType`.
enum DType { BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };
enum Mode { DENSE, STRIDED, TRANSPOSED, ZERO, GUARD };

struct Transfer {
    Word source, target;
    // Those of the source, in the order of the target.
    Index shape[3], strides[3];
    unsigned first_block;
    unsigned char source_dtype, via, target_dtype, mode;

    __device__ Index elements() const { return shape[0] * shape[1] * shape[2]; }

    // For a view that is small enough to be `STRIDED`.
    __device__ Index offset(unsigned position) const {
        const unsigned row = position / (unsigned)shape[2], column = position - row * (unsigned)shape[2];
        const unsigned outer = row / (unsigned)shape[1];
        return outer * strides[0] + (row - outer * (unsigned)shape[1]) * strides[1] + column * strides[2];
    }
};

// Unused entries start at a block that does not exist.
struct Transfers {
    // Both null unless the targets are the results of a call that can fail.
    const unsigned* error_flag;
    unsigned* report;
    Transfer list[MOST];
};

// A thread's numbers at one end: `count` of them, a `step` apart.
struct Run {
    Index first, step;
    int count;
};

// Those of a column, in a tile of a matrix that has so many rows and columns from the tile's corner on.
__device__ Run column_of(Index corner, Index stride, Index rows, Index columns) {
    const int row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
    const int count = column < columns ? ((int)min(rows, (Index)SIDE) - row + DOWN - 1) / DOWN : 0;
    return {corner + row * stride + column, DOWN * stride, count};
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

__device__ float float_of(unsigned bits, int dtype) {
    if (dtype == BOOL) return bits != 0;
    float number = __uint_as_float(dtype == BF16 ? bits << 16 : bits);
    if (dtype == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"((unsigned short)bits));
    return number;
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
    const double number = from == F64 ? __longlong_as_double(bits) : float_of(bits, from);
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

// All loads are under way before the first is used.
template <class Bits> __device__ void load(const Transfer& transfer, Run from, unsigned (&bits)[EACH]) {
    const Bits* const source = (const Bits*)transfer.source;
    if (transfer.mode == STRIDED) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) bits[i] = i < from.count ? source[transfer.offset(from.first + i * THREADS)] : 0;
    } else {
#pragma unroll
        for (int i = 0; i < EACH; ++i) bits[i] = i < from.count ? source[from.first + i * from.step] : 0;
    }
}

template <class Bits> __device__ void store(const Transfer& transfer, Run to, const unsigned (&bits)[EACH]) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        if (i < to.count) ((Bits*)transfer.target)[to.first + i * to.step] = bits[i];
    }
}

// The usual case, from floats of up to 32 bits or from a mask, to such floats.
__device__ void move_floats(const Transfer& transfer, Run from, Run to) {
    unsigned bits[EACH];
    if (transfer.source_dtype == F32) load<unsigned>(transfer, from, bits);
    else if (transfer.source_dtype == BOOL) load<unsigned char>(transfer, from, bits);
    else load<unsigned short>(transfer, from, bits);
    if (transfer.source_dtype != transfer.target_dtype) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) bits[i] = bits_of_float(float_of(bits[i], transfer.source_dtype), transfer.target_dtype);
    }
    if (transfer.mode == TRANSPOSED) {
        __shared__ unsigned tile[SIDE][SIDE + 1];
        const int row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
#pragma unroll
        for (int i = 0; i < EACH; ++i) tile[i * DOWN + row][column] = bits[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < EACH; ++i) bits[i] = tile[column][i * DOWN + row];
    }
    if (transfer.target_dtype == F32) store<unsigned>(transfer, to, bits);
    else store<unsigned short>(transfer, to, bits);
}

__device__ void cast_each(const Transfer& transfer, Run to) {
#pragma unroll 1
    for (int i = 0; i < to.count; ++i) {
        const Index at = to.first + i * to.step, columns = transfer.shape[2];
        const Index from = transfer.mode == DENSE ? at
                           : transfer.mode == STRIDED ? transfer.offset(at)
                                                      : at / columns + at % columns * transfer.strides[2];
        const Word bits = cast(read_bits(transfer.source, transfer.source_dtype, from), transfer.source_dtype, transfer.via);
        write_bits(transfer.target, transfer.target_dtype, at, cast(bits, transfer.via, transfer.target_dtype));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) wavefold_transfer(const __grid_constant__ Transfers all) {
    int own = 0;
    for (int step = 32; step > 0; step /= 2) {
        if (own + step < MOST && all.list[own + step].first_block <= blockIdx.x) own += step;
    }
    const Transfer transfer = all.list[own];
    const unsigned block = blockIdx.x - transfer.first_block, raised = all.error_flag ? *all.error_flag : 0;
    if (raised && blockIdx.x == 0 && threadIdx.x == 0) *(volatile unsigned*)all.report = raised;
    // A result that is already in place has a single block, since failures are rare.
    if (transfer.mode == GUARD) {
#pragma unroll 1
        for (Index at = threadIdx.x; raised && at < transfer.elements(); at += THREADS) {
            write_bits(transfer.target, transfer.target_dtype, at, spoilt(transfer.target_dtype));
        }
        return;
    }

    const Index first = (Index)block * SIDE * SIDE + threadIdx.x;
    Run to = {first, THREADS, ((int)min(transfer.elements() - first, (Index)SIDE * SIDE) + THREADS - 1) / THREADS}, from = to;
    if (transfer.mode == TRANSPOSED) {
        const Index rows = transfer.shape[1], columns = transfer.shape[2];
        const unsigned across = (columns + SIDE - 1) / SIDE;
        const Index row = (Index)(block / across) * SIDE, column = (Index)(block % across) * SIDE;
        to = column_of(row * columns + column, columns, rows - row, columns - column);
        from = column_of(column * transfer.strides[2] + row, transfer.strides[2], columns - column, rows - row);
    }

    const bool rounds_once = transfer.via == F32 || transfer.via == transfer.source_dtype || transfer.via == transfer.target_dtype;
    if (raised || transfer.mode == ZERO) {
        const Word bits = raised ? spoilt(transfer.target_dtype) : 0;
#pragma unroll 1
        for (int i = 0; i < to.count; ++i) write_bits(transfer.target, transfer.target_dtype, to.first + i * to.step, bits);
    } else if ((fits_float(transfer.source_dtype) || transfer.source_dtype == BOOL) && fits_float(transfer.target_dtype) && rounds_once) {
        move_floats(transfer, from, to);
    } else {
        cast_each(transfer, to);
    }
}
