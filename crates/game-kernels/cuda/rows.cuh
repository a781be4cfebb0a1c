// The work between matrix products. The residual stream and all products are f32; a product's inputs are `T`.
#pragma once

#include "common.cuh"

// Grid: (rows, pieces of a row).
template <class T, class Out>
DEVICE void gather_rows(const T* from, const int* rows, int width, Out* out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    out[size_t(blockIdx.x) * width + column] = Out(from[size_t(rows[blockIdx.x]) * width + column]);
}

// Grid: (rows, pieces of a row).
DEVICE void add_to_rows(const float* bias, int width, float* x) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < width) x[size_t(blockIdx.x) * width + column] += bias[column];
}

// Grid: (rows, pieces of a row). A row of `x` is `width` gates, and then `width` values.
template <class T>
DEVICE void swiglu(const float* x, int width, T* out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    x += size_t(blockIdx.x) * 2 * width;
    const float gate = x[column];
    out[size_t(blockIdx.x) * width + column] = T(gate / (1.0f + __expf(-gate)) * x[width + column]);
}

// Grid: rows.
template <class T>
DEVICE void rms_norm(const float* x, const float* weight, int width, float eps, T* out) {
    using Slots = float[WARP];
    SHARED(Slots, slots);
    x += size_t(blockIdx.x) * width;
    out += size_t(blockIdx.x) * width;
    float squares = 0.0f;
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += blockDim.x) squares += x[i] * x[i];
    const float factor = rsqrtf(block_reduce(squares, Sum(), 0.0f, slots) / width + eps);
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = T(x[i] * factor * weight[i]);
}
