// Copies up to MOST matrices in one launch, converting and transposing them. A block moves SIDE * SIDE numbers.
// If a call has raised its error flag, it writes NaN in their place.

typedef unsigned long long Word;

constexpr int MOST = 96, SIDE = 64, THREADS = 256, EACH = SIDE * SIDE / THREADS;
constexpr int F32 = 0, F16 = 1, BF16 = 2;

struct Transfer {
    Word source, target, rows, columns;
    unsigned first_block;
    unsigned char source_format, target_format, transposes;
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

template <int FORMAT>
__device__ void load(Word source, const Part& part, float (&numbers)[EACH]) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const long long at = part.at(i);
        if (FORMAT == F32) {
            numbers[i] = at < 0 ? 0.f : ((const float*)source)[at];
        } else {
            const unsigned short bits = at < 0 ? 0 : ((const unsigned short*)source)[at];
            if (FORMAT == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(numbers[i]) : "h"(bits));
            else numbers[i] = __uint_as_float((unsigned)bits << 16);
        }
    }
}

__device__ void store(Word target, int format, long long at, float number) {
    if (format == F32) {
        ((float*)target)[at] = number;
        return;
    }
    unsigned short bits;
    if (format == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    ((unsigned short*)target)[at] = bits;
}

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
        for (long long at = threadIdx.x; raised && at < rows * columns; at += THREADS) ((float*)transfer.target)[at] = nan;
        return;
    }

    Part from = {block * SIDE * SIDE, SIDE, SIDE, SIDE, rows * columns}, to = from;
    if (transfer.transposes) {
        const long long across = (columns + SIDE - 1) / SIDE, row = block / across * SIDE, column = block % across * SIDE;
        from = {row * columns + column, columns, rows - row, columns - column, rows * columns};
        to = {column * rows + row, rows, columns - column, rows - row, rows * columns};
    }

    float numbers[EACH];
    if (transfer.source_format == F32) load<F32>(transfer.source, from, numbers);
    else if (transfer.source_format == F16) load<F16>(transfer.source, from, numbers);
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
        if (to.at(i) >= 0) store(transfer.target, transfer.target_format, to.at(i), raised ? nan : numbers[i]);
    }
}
