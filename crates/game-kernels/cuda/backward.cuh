// The backward pass between matrix products. Gradients are f32, but for a product's inputs, which are `T`.
#pragma once

#include "common.cuh"

// Written by `src/cuda/backward.rs`, which describes their fields.
struct Pull {
    int token, anchor, anchor_len;
    float weight, anchor_weight;
};

struct Anchor {
    int token;
    float probability;
};

// Grid: (rows, pieces of a row).
template <class T>
DEVICE void narrow(const float* x, int width, T* out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < width) out[size_t(blockIdx.x) * width + column] = T(x[size_t(blockIdx.x) * width + column]);
}

// Grid: (rows, pieces of a row). A row of `x`, and of `out`, is `width` gates and then `width` values.
template <class T>
DEVICE void unswiglu(const float* x, const float* gradient, int width, T* out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    const size_t at = size_t(blockIdx.x) * 2 * width + column;
    const float gate = x[at], sigmoid = 1.0f / (1.0f + __expf(-gate));
    const float through = gradient[size_t(blockIdx.x) * width + column] * sigmoid;
    out[at] = T(through * x[at + width] * (1.0f + gate * (1.0f - sigmoid)));
    out[at + width] = T(through * gate);
}

// Gives `emit` each index of a norm's input, with its gradient. The whole block calls it.
template <class Emit>
DEVICE void unnorm(const float* x, const float* gradient, const float* weight, int width, float eps,
                   float* slots, Emit emit) {
    float squares = 0.0f, along = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        squares += x[i] * x[i];
        along += gradient[i] * weight[i] * x[i];
    }
    const float variance = block_reduce(squares, Sum(), 0.0f, slots) / width + eps;
    along = block_reduce(along, Sum(), 0.0f, slots) / (width * variance);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        emit(i, rsqrtf(variance) * (gradient[i] * weight[i] - x[i] * along));
    }
}

// Grid: rows.
DEVICE void add_unnormed(const float* x, const float* gradient, const float* weight, int width, float eps,
                         float* residual) {
    using Slots = float[WARP];
    SHARED(Slots, slots);
    const size_t row = size_t(blockIdx.x) * width;
    unnorm(x + row, gradient + row, weight, width, eps, slots,
           [&](int i, float value) { residual[row + i] += value; });
}

// Undoes `store`'s rotation and norm, in place. `qkv` is read only if there are norms.
// Grid: (rows, query and key heads).
DEVICE void unstore(const float* qkv, const float2* angles, const float* query_norm, const float* key_norm,
                    float eps, int heads, int kv_heads, int head_dim, int rotated, float* gradient) {
    using Slots = float[WARP];
    SHARED(Slots, slots);
    const size_t at = (size_t(blockIdx.x) * (heads + 2 * kv_heads) + blockIdx.y) * head_dim;
    float* g = gradient + at;
    for (int d = threadIdx.x; d < rotated; d += blockDim.x) {
        const float2 angle = angles[size_t(blockIdx.x) * rotated + d];
        const float low = g[d], high = g[d + rotated];
        g[d] = low * angle.y + high * angle.x;
        g[d + rotated] = high * angle.y - low * angle.x;
    }
    const float* norm = int(blockIdx.y) < heads ? query_norm : key_norm;
    if (!norm) return;
    __syncthreads();
    unnorm(qkv + at, g, norm, head_dim, eps, slots, [&](int d, float value) { g[d] = value; });
}

// The gradient of a `Pull`'s objective with respect to its logits. Grid: rows.
DEVICE void unpick(const float* logits, int vocab, const Pull* pulls, const int* pool, float* out) {
    using Slots = float[WARP];
    SHARED(Slots, slots);
    const Pull pull = pulls[blockIdx.x];
    const Anchor* anchors = reinterpret_cast<const Anchor*>(pool + pull.anchor);
    logits += size_t(blockIdx.x) * vocab;
    out += size_t(blockIdx.x) * vocab;

    float highest = -INFINITY;
    for (int i = threadIdx.x; i < vocab; i += blockDim.x) highest = fmaxf(highest, logits[i]);
    highest = block_reduce(highest, Max(), -INFINITY, slots);
    for (int i = threadIdx.x; i < vocab; i += blockDim.x) out[i] = __expf(logits[i] - highest);
    __syncthreads();

    // The unlisted tokens are summed apart, since they may hold too little to find by subtraction.
    float listed = 0.0f, unlisted = 0.0f, anchored = 0.0f;
    for (int i = threadIdx.x; i < pull.anchor_len; i += blockDim.x) {
        listed += out[anchors[i].token];
        anchored += anchors[i].probability;
        out[anchors[i].token] = 0.0f;
    }
    listed = block_reduce(listed, Sum(), 0.0f, slots);
    const float rest = fmaxf(1.0f - block_reduce(anchored, Sum(), 0.0f, slots), 0.0f);
    for (int i = threadIdx.x; i < vocab; i += blockDim.x) unlisted += out[i];
    unlisted = block_reduce(unlisted, Sum(), 0.0f, slots);

    const float fall = (pull.anchor_weight + pull.weight) / (listed + unlisted);
    const float factor = pull.anchor_weight * rest / fmaxf(unlisted, 1e-30f) - fall;
    for (int i = threadIdx.x; i < vocab; i += blockDim.x) out[i] *= factor;
    __syncthreads();
    for (int i = threadIdx.x; i < pull.anchor_len; i += blockDim.x) {
        const Anchor anchor = anchors[i];
        out[anchor.token] =
            pull.anchor_weight * anchor.probability - fall * __expf(logits[anchor.token] - highest);
    }
    __syncthreads();
    if (threadIdx.x == 0) out[pull.token] += pull.weight;
}
