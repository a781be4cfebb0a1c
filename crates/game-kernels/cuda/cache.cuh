// Writing the KV cache. A layer of it is [block][KV head][keys, then values][token][padded head size].
#pragma once

#include "common.cuh"

// The largest f16. Attention hides a stale row by a weight of 0, so the cache must hold only finite values.
constexpr float MAX_CACHED = 65504.0f;

// Where one head's keys start in a block. Its values follow them.
DEVICE size_t cache_offset(int block, int kv_heads, int kv_head, int padded_dim) {
    return (size_t(block) * kv_heads + kv_head) * 2 * BLOCK_SIZE * padded_dim;
}

// Grid: (pieces of a block, layers). One thread moves the same 16 bytes of every block, so copies keep their
// order.
DEVICE void copy_in_order(uint4* cache, const int* copies, int count, int blocks, int block_len) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= block_len) return;
    cache += size_t(blockIdx.y) * blocks * block_len + i;
    for (int copy = 0; copy < count; copy++) {
        cache[size_t(copies[2 * copy + 1]) * block_len] = cache[size_t(copies[2 * copy]) * block_len];
    }
}

// Normalizes and rotates a head, and writes it to `queries` or to the cache, padded with zeros.
// Grid: (rows, heads of all three kinds), a warp to a head. A row's `angles` are `rotated` pairs of sine and
// cosine.
template <class T>
DEVICE void store(const float* qkv, const int* slots, const float2* angles, const float* query_norm,
                  const float* key_norm, float eps, int heads, int kv_heads, int head_dim, int padded_dim,
                  int rotated, T* queries, T* cache) {
    const int row = blockIdx.x, lane = threadIdx.x % WARP, slot = slots[row];
    const int head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, all_heads = heads + 2 * kv_heads;
    if (slot == NONE || head >= all_heads) return;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    const float* x = qkv + (size_t(row) * all_heads + head) * head_dim;

    const float* norm = is_value ? nullptr : is_query ? query_norm : key_norm;
    float factor = 1.0f;
    if (norm) {
        float squares = 0.0f;
        for (int d = lane; d < head_dim; d += WARP) squares += x[d] * x[d];
        factor = rsqrtf(warp_reduce(squares, Sum()) / head_dim + eps);
    }
    const auto normed = [&](int d) { return norm ? x[d] * factor * norm[d] : x[d]; };

    T* out = queries + (size_t(row) * heads + head) * padded_dim;
    if (!is_query) {
        out = cache + cache_offset(slot / BLOCK_SIZE, kv_heads, (head - heads) % kv_heads, padded_dim) +
              (is_value * BLOCK_SIZE + slot % BLOCK_SIZE) * padded_dim;
    }
    for (int d = lane; d < padded_dim; d += WARP) {
        float value = d < head_dim ? normed(d) : 0.0f;
        if (!is_value && d < 2 * rotated) {
            const bool low = d < rotated;
            const float2 angle = angles[size_t(row) * rotated + (low ? d : d - rotated)];
            value = value * angle.y + (low ? -normed(d + rotated) : normed(d - rotated)) * angle.x;
        }
        out[d] = T(is_query ? value : fminf(fmaxf(value, -MAX_CACHED), MAX_CACHED));
    }
}
