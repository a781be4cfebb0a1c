// Number formats and reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

using bf16 = __nv_bfloat16;
using f16 = __half;

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#include "ptx.cuh"
#else
#include "simt.h"
#endif

constexpr int WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;
// Tokens per block of the KV cache.
constexpr int BLOCK_SIZE = 16;
// An index that names nothing.
constexpr int NONE = -1;

// Two values in one word, the first in the low half.
template <class T>
DEVICE uint32_t pack(float low, float high) {
    if constexpr (std::is_same_v<T, bf16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        return pair.x | uint32_t(pair.y) << 16;
    } else {
        const __half2_raw pair = __floats2half2_rn(low, high);
        return pair.x | uint32_t(pair.y) << 16;
    }
}

struct Sum {
    template <class V>
    DEVICE V operator()(V a, V b) const {
        return a + b;
    }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Reduces each run of `LANES` lanes. All of them get the result.
template <int LANES = WARP, class V, class Op>
DEVICE V warp_reduce(V value, Op op) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Every thread gets the result. `slots` is shared, and has one value for each warp.
template <class V, class Op>
DEVICE V block_reduce(V value, Op op, V identity, V* slots) {
    const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    value = warp_reduce(value, op);
    if (lane == 0) slots[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < warps ? slots[lane] : identity;
    __syncthreads();
    return warp_reduce(value, op);
}
