// The judge's encoder, between its matrix products. All of it is in f32.
#pragma once

#include "common.cuh"

// Grid: rows. `norm` is `width` weights, and then as many biases.
DEVICE void normalize_row(const float* norm, int width, float eps, float* x) {
    using Slots = float[WARP];
    SHARED(Slots, slots);
    x += size_t(blockIdx.x) * width;
    float sum = 0.0f, squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) sum += x[i];
    const float mean = block_reduce(sum, Sum(), 0.0f, slots) / width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
    const float factor = rsqrtf(block_reduce(squares, Sum(), 0.0f, slots) / width + eps);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        x[i] = (x[i] - mean) * factor * norm[i] + norm[width + i];
    }
}

// Grid: (rows, pieces of a row).
DEVICE void gelu_rows(int width, float* x) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    float& value = x[size_t(blockIdx.x) * width + column];
    value *= 0.5f * (1.0f + erff(value * 0.70710678f));
}

// A query's row, and the rows of its sequence.
struct Place {
    int row, first, end;
};

// Grid: (queries, heads), a warp to a head. `buckets` points at distance 0. Sequences are short, so
// tensor cores would gain little.
DEVICE void attend_disentangled(const float* qkv, const float* positions, const int* buckets,
                                const Place* places, int heads, int head_dim, float* out) {
    constexpr int PER_LANE = 4;
    const int lane = threadIdx.x % WARP, head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    if (head >= heads) return;
    const Place place = places[blockIdx.x];
    const size_t width = size_t(heads) * head_dim;
    const auto at = [&](const float* rows, int row) {
        return rows + 3 * width * row + head * head_dim + lane;
    };
    const auto each_dimension = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (WARP * i + lane < head_dim) visit(i, WARP * i);
        }
    };

    float q[PER_LANE] = {}, sums[PER_LANE] = {}, highest = -INFINITY, total = 0.0f;
    each_dimension([&](int i, int d) { q[i] = at(qkv, place.row)[d]; });
    // Three kinds of score are summed.
    const float scale = rsqrtf(3.0f * head_dim);
#pragma unroll 2
    for (int key = place.first; key < place.end; key++) {
        const float *k = at(qkv, key) + width, *position = at(positions, buckets[place.row - key]);
        float dot = 0.0f;
        each_dimension(
            [&](int i, int d) { dot += q[i] * (k[d] + position[width + d]) + k[d] * position[d]; });
        const float score = warp_reduce(dot, Sum()) * scale, next = fmaxf(highest, score);
        const float shrink = __expf(highest - next), weight = __expf(score - next);
        highest = next;
        total = total * shrink + weight;
        each_dimension([&](int i, int d) { sums[i] = sums[i] * shrink + weight * k[width + d]; });
    }
    out += blockIdx.x * width + head * head_dim + lane;
    each_dimension([&](int i, int d) { out[d] = sums[i] / total; });
}
