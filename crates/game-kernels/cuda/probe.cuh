// How a few heads divide their attention among spans of the context. It reads those heads' keys a
// second time, so that the split kernel pays nothing for it.
#pragma once

#include "decode.cuh"

// Written by `src/cuda/probe.rs`, which describes its fields.
struct Probe {
    int row, head, table, edit, first_key, end_key, edges, spans, out;
};

template <class T>
struct alignas(16) Eight {
    T values[8];
};

// Writes the log of the sum of exp(logit) over each span, up to a term that one probe's spans share.
// Grid: any size, so that one graph serves any prompts. A column of blocks takes a probe, a warp a span,
// and a lane a key. `list` holds the probes' place in the pool, and their count.
template <class T, int D>
DEVICE void probe(const Attention<T>& a, const int* list, float* sums) {
    const int lane = threadIdx.x % WARP, warp = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    for (int task = blockIdx.x; task < list[1]; task += gridDim.x) {
        const Probe probe = reinterpret_cast<const Probe*>(a.pool + list[0])[task];
        const Edit edit = edit_of(a, probe.edit, probe.head);
        const int kv_head = probe.head / (a.heads / a.kv_heads);
        const auto* q = reinterpret_cast<const Eight<T>*>(a.q + (size_t(probe.row) * a.heads + probe.head) * D);
        for (int span = warp; span < probe.spans; span += gridDim.y * blockDim.x / WARP) {
            const int first = max(a.pool[probe.edges + span], probe.first_key);
            const int end = min(a.pool[probe.edges + span + 1], probe.end_key);
            float highest = -INFINITY, total = 0.0f;
            for (int key = first + lane; key < end; key += WARP) {
                const T* block =
                    a.cache + cache_offset(a.pool[probe.table + key / BLOCK_SIZE], a.kv_heads, kv_head, D);
                const auto* k = reinterpret_cast<const Eight<T>*>(block + key % BLOCK_SIZE * D);
                float dot = 0.0f;
#pragma unroll 4
                for (int piece = 0; piece < D / 8; piece++) {
                    const Eight<T> x = q[piece], y = k[piece];
#pragma unroll
                    for (int i = 0; i < 8; i++) dot += float(x.values[i]) * float(y.values[i]);
                }
                const float logit = edit.factor * (dot * a.scale()) + edit.decay / float(key + 1);
                const float next = fmaxf(highest, logit);
                total = total * __expf(highest - next) + __expf(logit - next);
                highest = next;
            }
            const float base = or_zero(warp_reduce(highest, Max()));
            total = warp_reduce(total * __expf(highest - base), Sum());
            if (lane == 0) sums[probe.out + span] = base + logf(total);
        }
    }
}
