// What the attention kernels share: their records, and one warp's online softmax on tensor cores.
//
// A *member* is one query head of one query, numbered `query * group + head within the group`, so that
// members with one KV head are adjacent. A warp has 16 of them. In mma's layout, lane `l` holds members
// `l / 4` and `l / 4 + 8`, and of every eight keys or dimensions, the two from `2 * (l % 4)` on.
#pragma once

#include "cache.cuh"

constexpr int WARP_MEMBERS = 16;

// These two are written by `src/cuda/plan.rs`, which describes their fields.
struct Query {
    int row, position, first_key, context_len, table, edit, stats, first_partial, context_splits, splits;
};

struct Tile {
    int first_member, members, first_key, end_key, table, split;
};

// One layer's inputs and output.
template <class T>
struct Attention {
    const Query* queries;
    // The data that records point into: block tables, edits and tiles.
    const int* pool;
    const T* q;
    const T* cache;
    int layer, heads, kv_heads, head_dim;
    T* out;

    DEVICE float scale() const { return rsqrtf(float(head_dim)); }
};

// One block's keys, or its values. The padding puts the eight rows of an ldmatrix in different banks.
template <class T, int D>
struct alignas(16) Panel {
    T rows[BLOCK_SIZE][D + 8];

    // Called by a whole warp.
    DEVICE void fetch(const T* from) {
#pragma unroll
        for (int pass = 0; pass < BLOCK_SIZE * D / 8 / WARP; pass++) {
            const int i = (pass * WARP + threadIdx.x % WARP) * 8;
            cp_async(&rows[i / D][i % D], from + i);
        }
    }
};

struct Member {
    // False for the padding of a short tile, which repeats the tile's last member and writes nothing.
    bool real;
    int query, head;
    // The keys of the tile that it sees.
    int first_key, end_key;
};

DEVICE float or_zero(float highest) { return highest == -INFINITY ? 0.0f : highest; }

template <class T, int D>
struct Warp {
    Member members[2];
    uint32_t q[D / 16][4];
    // For each member: its highest logit so far, this lane's share of the sum of exp(logit - highest),
    // and the values under those weights.
    float highest[2] = {-INFINITY, -INFINITY}, total[2] = {}, sums[D / 8][4] = {};

    DEVICE static int column() { return threadIdx.x % 4 * 2; }

    // The key of `scores[n][i]`, among scores that start at the key `first`. Its member is `i / 2`.
    DEVICE static int key(int first, int n, int i) { return first + 8 * n + column() + i % 2; }

    // Takes the tile's members from `first` on.
    DEVICE Warp(const Attention<T>& a, const Tile& tile, int first, int kv_head) {
        const int group = a.heads / a.kv_heads;
#pragma unroll
        for (int m = 0; m < 2; m++) {
            const int index = first + threadIdx.x % WARP / 4 + 8 * m;
            const int member = tile.first_member + min(index, tile.members - 1);
            const Query& query = a.queries[member / group];
            members[m] = {index < tile.members, member / group, kv_head * group + member % group,
                          max(tile.first_key, query.first_key), min(tile.end_key, query.position + 1)};
            const T* head = a.q + (size_t(query.row) * a.heads + members[m].head) * D + column();
#pragma unroll
            for (int k = 0; k < D / 16; k++) {
                q[k][m] = *reinterpret_cast<const uint32_t*>(head + 16 * k);
                q[k][m + 2] = *reinterpret_cast<const uint32_t*>(head + 16 * k + 8);
            }
        }
    }

    // Scaled scores for `N / 2` blocks of keys that start at the key `first`. Hidden keys get minus infinity.
    template <int N>
    DEVICE void score(const Panel<T, D>* keys, int first, float scale, float (&scores)[N][4]) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int n = 0; n < N; n++) scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0.0f;
#pragma unroll
        for (int k = 0; k < D / 16; k++) {
#pragma unroll
            for (int n = 0; n < N; n += 2) {
                uint32_t b[4];
                ldmatrix<false>(b, &keys[n / 2].rows[lane % 8 + lane / 16 * 8][16 * k + lane / 8 % 2 * 8]);
                mma<T>(scores[n], q[k], b[0], b[1]);
                mma<T>(scores[n + 1], q[k], b[2], b[3]);
            }
        }
#pragma unroll
        for (int n = 0; n < N; n++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int at = key(first, n, i);
                const bool visible = at >= members[i / 2].first_key && at < members[i / 2].end_key;
                scores[n][i] = visible ? scores[n][i] * scale : -INFINITY;
            }
        }
    }

    // The highest of `floor` and member `m`'s scores.
    template <int N>
    DEVICE static float highest_of(const float (&scores)[N][4], int m, float floor) {
#pragma unroll
        for (int n = 0; n < N; n++) floor = fmaxf(floor, fmaxf(scores[n][2 * m], scores[n][2 * m + 1]));
        return warp_reduce<4>(floor, Max());
    }

    // Adds `N / 2` blocks of values under the softmax of `logits`, which it overwrites.
    template <int N>
    DEVICE void absorb(float (&logits)[N][4], const Panel<T, D>* values) {
#pragma unroll
        for (int m = 0; m < 2; m++) {
            const float next = highest_of(logits, m, highest[m]), base = or_zero(next);
            const float shrink = __expf(highest[m] - base);
            highest[m] = next;
            total[m] *= shrink;
#pragma unroll
            for (int i = 2 * m; i < 2 * m + 2; i++) {
#pragma unroll
                for (int d = 0; d < D / 8; d++) sums[d][i] *= shrink;
#pragma unroll
                for (int n = 0; n < N; n++) total[m] += logits[n][i] = __expf(logits[n][i] - base);
            }
        }
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            const uint32_t weights[4] = {
                pack<T>(logits[n][0], logits[n][1]), pack<T>(logits[n][2], logits[n][3]),
                pack<T>(logits[n + 1][0], logits[n + 1][1]), pack<T>(logits[n + 1][2], logits[n + 1][3])};
#pragma unroll
            for (int d = 0; d < D / 8; d += 2) {
                uint32_t b[4];
                ldmatrix<true>(b, &values[n / 2].rows[lane % 16][8 * d + lane / 16 * 8]);
                mma<T>(sums[d], weights, b[0], b[1]);
                mma<T>(sums[d + 1], weights, b[2], b[3]);
            }
        }
    }
};
