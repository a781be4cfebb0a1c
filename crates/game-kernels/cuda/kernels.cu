// Every kernel, under the name that `src/cuda/kernel.rs` asks for. The second argument is its most threads.

#include "backward.cuh"
#include "decode.cuh"
#include "encoder.cuh"
#include "pick.cuh"
#include "prefill.cuh"
#include "probe.cuh"
#include "rows.cuh"
#include "unattend.cuh"

KERNEL(select_rows, 256, (const float* from, const int* rows, int width, float* out)) {
    gather_rows(from, rows, width, out);
}

KERNEL(add_bias, 256, (const float* bias, int width, float* x)) { add_to_rows(bias, width, x); }

KERNEL(copy_blocks, 256, (uint4 * cache, const int* copies, int count, int blocks, int block_len)) {
    copy_in_order(cache, copies, count, blocks, block_len);
}

KERNEL(pick, 1024,
       (const float* logits, int vocab, const Pick* picks, const int* pool, float* adjusted,
        uint64_t* candidates, Entry* out)) {
    pick_row(logits, vocab, picks, pool, adjusted, candidates, out);
}

KERNEL(pick_backward, 1024,
       (const float* logits, int vocab, const Pull* pulls, const int* pool, float* out)) {
    unpick(logits, vocab, pulls, pool, out);
}

KERNEL(rms_norm_backward, 1024,
       (const float* x, const float* gradient, const float* weight, int width, float eps, float* residual)) {
    add_unnormed(x, gradient, weight, width, eps, residual);
}

KERNEL(layer_norm, 1024, (const float* norm, int width, float eps, float* x)) {
    normalize_row(norm, width, eps, x);
}

KERNEL(gelu, 256, (int width, float* x)) { gelu_rows(width, x); }

KERNEL(disentangled, 128,
       (const float* qkv, const float* positions, const int* buckets, const Place* places, int heads,
        int head_dim, float* out)) {
    attend_disentangled(qkv, positions, buckets, places, heads, head_dim, out);
}

#define ROTATION_PARAMETERS                                                                            \
    const float *qkv, const float2 *angles, const float *query_norm, const float *key_norm, float eps, \
        int heads, int kv_heads, int head_dim, int rotated

KERNEL(store_backward, MAX_DIM, (ROTATION_PARAMETERS, float* gradient)) {
    unstore(qkv, angles, query_norm, key_norm, eps, heads, kv_heads, head_dim, rotated, gradient);
}

#define UNATTEND_PARAMETERS const float *gradient, float *qkv, float2 *map, int stride, int padded_dim
#define UNATTEND {gradient, qkv, map, stride, padded_dim}

#define ATTENTION_PARAMETERS(T)                                                                            \
    const Query *queries, const int *pool, const T *q, const T *cache, int layer, int heads, int kv_heads, \
        int head_dim, T *out
#define ATTENTION {queries, pool, q, cache, layer, heads, kv_heads, head_dim, out}

#define ATTENTION_KERNELS(T, D)                                                                       \
    KERNEL(prefill_##T##_##D, PREFILL_WARPS* WARP, (ATTENTION_PARAMETERS(T), const Tile* tiles)) {    \
        prefill<T, D>(ATTENTION, tiles);                                                              \
    }                                                                                                 \
    KERNEL(split_##T##_##D, WARP, (ATTENTION_PARAMETERS(T), const int* list, Partial<D>* partials)) { \
        split<T, D>(ATTENTION, list, partials);                                                       \
    }                                                                                                 \
    KERNEL(merge_##T##_##D, 128,                                                                      \
           (ATTENTION_PARAMETERS(T), const Partial<D>* partials, int layers, float4* stats)) {        \
        merge<T, D>(ATTENTION, partials, layers, stats);                                              \
    }                                                                                                 \
    KERNEL(probe_##T##_##D, 128, (ATTENTION_PARAMETERS(T), const int* list, float* sums)) {           \
        probe<T, D>(ATTENTION, list, sums);                                                           \
    }

#define TYPED_KERNELS(T)                                                                                     \
    KERNEL(embed_##T, 256, (const T* table, const int* tokens, int width, float* out)) {                     \
        gather_rows(table, tokens, width, out);                                                              \
    }                                                                                                        \
    KERNEL(rms_norm_##T, 1024, (const float* x, const float* weight, int width, float eps, T* out)) {        \
        rms_norm(x, weight, width, eps, out);                                                                \
    }                                                                                                        \
    KERNEL(swiglu_##T, 256, (const float* x, int width, T* out)) { swiglu(x, width, out); }                  \
    KERNEL(store_##T, 128, (ROTATION_PARAMETERS, const int* slots, int padded_dim, T* queries, T* cache)) {  \
        store(qkv, slots, angles, query_norm, key_norm, eps, heads, kv_heads, head_dim, padded_dim, rotated, \
              queries, cache);                                                                               \
    }                                                                                                        \
    KERNEL(narrow_##T, 256, (const float* x, int width, T* out)) { narrow(x, width, out); }                  \
    KERNEL(swiglu_backward_##T, 256, (const float* x, const float* gradient, int width, T* out)) {           \
        unswiglu(x, gradient, width, out);                                                                   \
    }                                                                                                        \
    KERNEL(query_backward_##T, MAX_DIM, (ATTENTION_PARAMETERS(T), UNATTEND_PARAMETERS, float4 * edits)) {    \
        unattend_query<T>(ATTENTION, UNATTEND, edits);                                                       \
    }                                                                                                        \
    KERNEL(key_backward_##T, MAX_DIM, (ATTENTION_PARAMETERS(T), UNATTEND_PARAMETERS)) {                      \
        unattend_key<T>(ATTENTION, UNATTEND);                                                                \
    }                                                                                                        \
    ATTENTION_KERNELS(T, 64)                                                                                 \
    ATTENTION_KERNELS(T, 96)                                                                                 \
    ATTENTION_KERNELS(T, 128)

TYPED_KERNELS(bf16)
TYPED_KERNELS(f16)
