// The gradient of edited attention. One kernel takes each query, and leaves its weights for another, which
// takes each key. So no sum needs an atomic, and the result is repeatable.
#pragma once

#include "probe.cuh"

// A thread for each dimension of the largest head.
constexpr int MAX_DIM = 128;

// One layer's gradient, beside its `Attention`.
struct Unattend {
    // Of attention's output, and of the queries, keys and values.
    const float* gradient;
    float* out;
    // For each query head, `stride` pairs from its first key on: a weight, and the gradient of q · k.
    float2* map;
    int stride, padded_dim;
};

struct Head {
    float q[MAX_DIM], gradient[MAX_DIM], slots[WARP];
};

template <class T>
DEVICE float dot(const float* x, const T* y, int padded_dim) {
    float sum = 0.0f;
    for (int piece = 0; piece < padded_dim / 8; piece++) {
        const Eight<T> eight = reinterpret_cast<const Eight<T>*>(y)[piece];
#pragma unroll
        for (int i = 0; i < 8; i++) sum += x[8 * piece + i] * float(eight.values[i]);
    }
    return sum;
}

// Grid: (rows, heads). `edits` gets the gradient of each one's decay, flat, sink and sharpen.
template <class T>
DEVICE void unattend_query(const Attention<T>& a, const Unattend& u, float4* edits) {
    SHARED(Head, own);
    const int row = blockIdx.x, head = blockIdx.y, d = threadIdx.x;
    const size_t member = size_t(row) * a.heads + head;
    const Query query = a.queries[row];
    const Edit edit = edit_of(a, query.edit, head);
    own.q[d] = d < u.padded_dim ? float(a.q[member * u.padded_dim + d]) * a.scale() : 0.0f;
    own.gradient[d] = d < a.head_dim ? u.gradient[member * a.head_dim + d] : 0.0f;
    __syncthreads();

    float2* map = u.map + member * u.stride;
    const auto key_of = [&](int key) {
        const int block = a.pool[query.table + key / BLOCK_SIZE], kv_head = head / (a.heads / a.kv_heads);
        return a.cache + cache_offset(block, a.kv_heads, kv_head, u.padded_dim) +
               key % BLOCK_SIZE * u.padded_dim;
    };
    const auto in_context = [&](int key) { return 0 < key && key < query.context_len; };
    const auto is_sink = [&](int key) { return key == 0 && query.context_len > 0; };
    // A thread keeps to the same keys, so it needs no barrier to read back their pairs.
    const auto each_key = [&](auto visit) {
        for (int key = query.first_key + d; key <= query.position; key += MAX_DIM) {
            visit(key, map[key - query.first_key]);
        }
    };
    const auto sum = [&](float value) { return block_reduce(value, Sum(), 0.0f, own.slots); };
    const auto most = [&](float value) { return block_reduce(value, Max(), -INFINITY, own.slots); };

    // Until the last pass, a pair is the raw score and the weight's gradient.
    float top = -INFINITY;
    each_key([&](int key, float2& pair) {
        const T* k = key_of(key);
        pair = {dot(own.q, k, u.padded_dim), dot(own.gradient, k + BLOCK_SIZE * u.padded_dim, u.padded_dim)};
        if (in_context(key)) top = fmaxf(top, pair.x);
    });
    top = most(top);
    const auto logit = [&](int key, float raw) {
        const float edited =
            in_context(key) ? top + edit.factor * (raw - top) + edit.flat : raw + is_sink(key) * edit.sink;
        return edited + edit.decay / float(key + 1);
    };

    float highest = -INFINITY, first_top = -INFINITY, total = 0.0f, mean = 0.0f;
    each_key([&](int key, float2& pair) {
        highest = fmaxf(highest, logit(key, pair.x));
        if (in_context(key) && pair.x == top) first_top = fmaxf(first_top, -float(key));
    });
    highest = most(highest);
    first_top = -most(first_top);
    each_key([&](int key, float2& pair) {
        const float weight = __expf(logit(key, pair.x) - highest);
        total += weight;
        mean += weight * pair.y;
    });
    total = sum(total);
    mean = sum(mean) / total;

    float decay = 0.0f, flat = 0.0f, sink = 0.0f, sharpen = 0.0f;
    each_key([&](int key, float2& pair) {
        const float weight = __expf(logit(key, pair.x) - highest) / total, slope = weight * (pair.y - mean);
        decay += slope / float(key + 1);
        if (is_sink(key)) sink = slope;
        if (in_context(key)) {
            flat += slope;
            sharpen += slope * edit.factor * (pair.x - top);
        }
        pair = {weight, slope * (in_context(key) ? edit.factor : 1.0f) * a.scale()};
    });
    const float4 columns = {sum(decay), sum(flat), sum(sink), sum(sharpen)};
    if (d == 0) {
        edits[member] = columns;
        // The top score is in every sharpened one.
        if (first_top < INFINITY) {
            map[int(first_top) - query.first_key].y += (1.0f - edit.factor) * columns.y * a.scale();
        }
    }
    __syncthreads();

    if (d >= a.head_dim) return;
    float q = 0.0f;
#pragma unroll 4
    for (int key = query.first_key; key <= query.position; key++) {
        q += map[key - query.first_key].y * float(key_of(key)[d]);
    }
    u.out[(size_t(row) * (a.heads + 2 * a.kv_heads) + head) * a.head_dim + d] = q;
}

// Sums over the queries that saw a row's key: its own, and later ones of its segment. Grid: (rows, KV heads).
template <class T>
DEVICE void unattend_key(const Attention<T>& a, const Unattend& u) {
    const int d = threadIdx.x, group = a.heads / a.kv_heads;
    if (d >= a.head_dim) return;
    const Query own = a.queries[blockIdx.x];
    float key = 0.0f, value = 0.0f;
    for (int row = blockIdx.x; row < int(gridDim.x) && a.queries[row].table == own.table; row++) {
        const int index = own.position - a.queries[row].first_key;
        if (index < 0) break;
        for (int i = 0; i < group; i++) {
            const size_t member = size_t(row) * a.heads + blockIdx.y * group + i;
            const float2 pair = u.map[member * u.stride + index];
            key += pair.y * float(a.q[member * u.padded_dim + d]);
            value += pair.x * u.gradient[member * a.head_dim + d];
        }
    }
    float* out =
        u.out + (size_t(blockIdx.x) * (a.heads + 2 * a.kv_heads) + a.heads + blockIdx.y) * a.head_dim;
    out[d] = key;
    out[a.kv_heads * a.head_dim + d] = value;
}
