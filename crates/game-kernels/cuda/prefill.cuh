// Attention for long runs of rows with no edit and no statistics. No score leaves the registers.
#pragma once

#include "tile.cuh"

// Each has 16 members of its own, and fetches one block of keys and values for all.
constexpr int PREFILL_WARPS = 4;

template <class T, int D>
struct PrefillPanels {
    Panel<T, D> keys[PREFILL_WARPS], values[PREFILL_WARPS];
};

// Grid: tiles x KV heads, the heads adjacent.
template <class T, int D>
DEVICE void prefill(const Attention<T>& a, const Tile* tiles) {
    using Panels = PrefillPanels<T, D>;
    SHARED(Panels, panels);
    const Tile tile = tiles[blockIdx.x / a.kv_heads];
    const int kv_head = blockIdx.x % a.kv_heads, index = threadIdx.x / WARP;
    const int last = (tile.end_key - 1) / BLOCK_SIZE;
    // Past the end this is the last block again, whose keys are then hidden.
    const auto mine = [&](int first) {
        return a.cache + cache_offset(a.pool[tile.table + min(first + index, last)], a.kv_heads, kv_head, D);
    };

    int block = tile.first_key / BLOCK_SIZE;
    panels.keys[index].fetch(mine(block));
    cp_async_commit();
    Warp<T, D> warp(a, tile, index * WARP_MEMBERS, kv_head);
    // Values arrive while keys are scored, and the next keys while values are summed.
    for (; block <= last; block += PREFILL_WARPS) {
        cp_async_wait<0>();
        __syncthreads();
        panels.values[index].fetch(mine(block) + BLOCK_SIZE * D);
        cp_async_commit();
        float scores[2 * PREFILL_WARPS][4];
        warp.score(panels.keys, block * BLOCK_SIZE, a.scale(), scores);

        cp_async_wait<0>();
        __syncthreads();
        if (block + PREFILL_WARPS <= last) panels.keys[index].fetch(mine(block + PREFILL_WARPS));
        cp_async_commit();
        warp.absorb(scores, panels.values);
    }

#pragma unroll
    for (int m = 0; m < 2; m++) {
        const float factor = 1.0f / warp_reduce<4>(warp.total[m], Sum());
        const Member& member = warp.members[m];
        T* out = a.out + (size_t(member.query) * a.heads + member.head) * a.head_dim;
#pragma unroll
        for (int d = 0; d < D / 8; d++) {
            const int at = 8 * d + warp.column();
            if (member.real && at < a.head_dim) {
                *reinterpret_cast<uint32_t*>(out + at) =
                    pack<T>(warp.sums[d][2 * m] * factor, warp.sums[d][2 * m + 1] * factor);
            }
        }
    }
}
