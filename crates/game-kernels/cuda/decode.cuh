// Split-KV attention with edits and statistics, for decoding and other short runs of rows.
//
// No split straddles the end of the context, so the weights that merge the splits are the statistics,
// and `flat` and `sink` only shift those weights. `sharpen` is relative to the context's highest score,
// which no split knows. Each keeps its logits relative to its own highest, and the merge moves them.
#pragma once

#include "tile.cuh"

struct Edit {
    float decay, flat, sink;
    // exp(sharpen), which is finite and not 0.
    float factor;
};

// One split's result for one query head. Without `flat`, its highest logit is `top + highest`.
template <int D>
struct alignas(16) Partial {
    float sums[D];
    float top, highest, total;
};

template <class T>
DEVICE Edit edit_of(const Attention<T>& a, int edit, int head) {
    if (edit == NONE) return {0.0f, 0.0f, 0.0f, 1.0f};
    return reinterpret_cast<const Edit*>(a.pool + edit)[a.layer * a.heads + head];
}

template <class T, int D>
struct Stage {
    Panel<T, D> keys, values;
};

template <class T, int D>
DEVICE void attend_split(const Attention<T>& a, const Tile& tile, int kv_head, Stage<T, D> (&stages)[2],
                         Partial<D>* partials) {
    const int first = tile.first_key / BLOCK_SIZE, last = (tile.end_key - 1) / BLOCK_SIZE;
    const auto fetch = [&](int block) {
        if (block <= last) {
            const T* keys = a.cache + cache_offset(a.pool[tile.table + block], a.kv_heads, kv_head, D);
            stages[block % 2].keys.fetch(keys);
            stages[block % 2].values.fetch(keys + BLOCK_SIZE * D);
        }
        cp_async_commit();
    };
    fetch(first);
    fetch(first + 1);

    Warp<T, D> warp(a, tile, 0, kv_head);
    float top[2], factor[2], decay[2];
#pragma unroll
    for (int m = 0; m < 2; m++) {
        const Query& query = a.queries[warp.members[m].query];
        const Edit edit = edit_of(a, query.edit, warp.members[m].head);
        top[m] = -INFINITY;
        factor[m] = tile.split < query.context_splits ? edit.factor : 1.0f;
        decay[m] = edit.decay;
    }

    for (int block = first; block <= last; block++) {
        cp_async_wait<1>();
        __syncwarp();
        float scores[2][4];
        warp.score(&stages[block % 2].keys, block * BLOCK_SIZE, a.scale(), scores);
#pragma unroll
        for (int m = 0; m < 2; m++) {
            const float next = warp.highest_of(scores, m, top[m]), base = or_zero(next);
            warp.highest[m] += factor[m] * (top[m] - base);
            top[m] = next;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const int n = j / 2, i = 2 * m + j % 2;
                const float position = float(warp.key(block * BLOCK_SIZE, n, i) + 1);
                scores[n][i] = factor[m] * (scores[n][i] - base) + __fdividef(decay[m], position);
            }
        }
        warp.absorb(scores, &stages[block % 2].values);
        __syncwarp();
        fetch(block + 2);
    }

#pragma unroll
    for (int m = 0; m < 2; m++) {
        const float total = warp_reduce<4>(warp.total[m], Sum());
        const Member& member = warp.members[m];
        if (!member.real) continue;
        Partial<D>& out =
            partials[size_t(a.queries[member.query].first_partial + tile.split) * a.heads + member.head];
#pragma unroll
        for (int d = 0; d < D / 8; d++) {
            *reinterpret_cast<float2*>(&out.sums[8 * d + warp.column()]) = {warp.sums[d][2 * m],
                                                                            warp.sums[d][2 * m + 1]};
        }
        if (warp.column() == 0) {
            out.top = top[m];
            out.highest = warp.highest[m];
            out.total = total;
        }
    }
}

// Grid: any number of single warps, so that one graph serves any lengths. `list` holds the tiles' place
// in the pool, and their count.
template <class T, int D>
DEVICE void split(const Attention<T>& a, const int* list, Partial<D>* partials) {
    using Stages = Stage<T, D>[2];
    SHARED(Stages, stages);
    const Tile* tiles = reinterpret_cast<const Tile*>(a.pool + list[0]);
    const int tasks = list[1] * a.kv_heads;
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        const Tile tile = tiles[task / a.kv_heads];
        attend_split(a, tile, task % a.kv_heads, stages, partials);
    }
}

// Merges the splits with the sink. Grid: (queries, heads), a warp to a head. Lane `l` weighs split `l`,
// and sums the four dimensions from `4 * l` on.
template <class T, int D>
DEVICE void merge(const Attention<T>& a, const Partial<D>* partials, int layers, float4* stats) {
    const Query query = a.queries[blockIdx.x];
    const int lane = threadIdx.x % WARP, head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    if (query.first_partial == NONE || head >= a.heads) return;
    const Edit edit = edit_of(a, query.edit, head);
    partials += size_t(query.first_partial) * a.heads + head;
    const int dimension = min(4 * lane, D - 4);

    float sink = -INFINITY, sums[4] = {};
    if (query.first_key == 0 && query.context_len > 0) {
        const int kv_head = head / (a.heads / a.kv_heads);
        const T* key = a.cache + cache_offset(a.pool[query.table], a.kv_heads, kv_head, D) + dimension;
        const T* q = a.q + (size_t(query.row) * a.heads + head) * D + dimension;
        float dot = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            dot += float(q[i]) * float(key[i]);
            sums[i] = float(key[BLOCK_SIZE * D + i]);
        }
        sink = warp_reduce(4 * lane < D ? dot : 0.0f, Sum()) * a.scale() + edit.sink + edit.decay;
    }

    float top = -INFINITY, logit = -INFINITY, total = 0.0f;
    if (lane < query.splits) {
        const Partial<D>& mine = partials[lane * a.heads];
        top = mine.top;
        logit = mine.highest;
        total = mine.total;
    }
    const bool in_context = lane < query.context_splits;
    const float context_top = or_zero(warp_reduce(in_context ? top : -INFINITY, Max()));
    logit += in_context ? edit.factor * (top - context_top) + context_top + edit.flat : top;

    const float highest = fmaxf(sink, warp_reduce(logit, Max()));
    const float weight = __expf(logit - highest), on_sink = __expf(sink - highest);
    const float on_context = warp_reduce(in_context ? weight * total : 0.0f, Sum());
    const float on_generated = warp_reduce(in_context ? 0.0f : weight * total, Sum());
    const float factor = 1.0f / (on_sink + on_context + on_generated);

#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] *= on_sink;
#pragma unroll 8
    for (int s = 0; s < query.splits; s++) {
        const float4 part = *reinterpret_cast<const float4*>(&partials[s * a.heads].sums[dimension]);
        const float share = __shfl_sync(ALL_LANES, weight, s);
        sums[0] += share * part.x;
        sums[1] += share * part.y;
        sums[2] += share * part.z;
        sums[3] += share * part.w;
    }
    T* out = a.out + (size_t(blockIdx.x) * a.heads + head) * a.head_dim;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (4 * lane + i < a.head_dim) out[4 * lane + i] = T(sums[i] * factor);
    }

    const float peak = warp_reduce(in_context ? weight : 0.0f, Max());
    if (lane == 0 && query.stats != NONE) {
        const int end = query.position + 1, context_end = min(max(query.context_len, query.first_key), end);
        const float c = (on_sink + on_context) / max(context_end - query.first_key, 1);
        const float g = on_generated / max(end - context_end, 1);
        stats[(size_t(query.stats) * layers + a.layer) * a.heads + head] = {
            on_sink * factor, on_context * factor, peak * factor, c / (c + g)};
    }
}
