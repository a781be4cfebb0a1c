// Choosing a token from a row of logits, without sorting. Masses are integers, so a draw does not
// depend on the order in which threads add them.
#pragma once

#include "common.cuh"

// Written by `src/cuda/pick.rs`, which describes its fields.
struct Pick {
    double uniform;
    int out, given, logprobs, repeated, repeated_len, bias, bias_len, top_k;
    float repetition_penalty, inverse_temperature, min_p, top_p;
};

struct Entry {
    int token;
    float value;
};

struct PickShared {
    uint64_t integers[WARP];
    float floats[WARP];
    int candidates;
};

// Orders by value, and then puts the lower token first.
DEVICE uint64_t rank_of(float value, int token) {
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~uint32_t(token);
}

DEVICE int token_of(uint64_t rank) { return int(~uint32_t(rank)); }

// The best token weighs 1, so 2^23 tokens cannot overflow a sum.
DEVICE uint64_t mass_of(float weight) { return uint64_t(weight * 0x1p40f); }

// One thread block's view of a row. Every thread calls each method, and gets the same result.
struct Picker {
    PickShared& shared;
    int vocab;
    // Tokens that may be drawn, in any order. Each is its weight's bits above its token's, inverted.
    uint64_t* candidates;

    DEVICE int token_bits() const { return 32 - __clz(vocab); }
    DEVICE uint64_t token_mask() const { return (uint64_t(1) << token_bits()) - 1; }

    template <class Op>
    DEVICE uint64_t reduce(uint64_t value, Op op) const {
        return block_reduce(value, op, uint64_t(0), shared.integers);
    }

    // The highest rank under `limit`.
    DEVICE uint64_t best(const float* logits, uint64_t limit) const {
        uint64_t found = 0;
#pragma unroll 4
        for (int token = threadIdx.x; token < vocab; token += blockDim.x) {
            const uint64_t rank = rank_of(logits[token], token);
            if (rank < limit) found = Max()(found, rank);
        }
        return reduce(found, Max());
    }

    // The count, or else the mass, of the candidates whose bits under `mask` are at least `floor`.
    DEVICE uint64_t measure(bool count, uint64_t mask, uint64_t floor) const {
        const int len = shared.candidates, shift = token_bits();
        uint64_t sum = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < len; i += blockDim.x) {
            const uint64_t key = candidates[i];
            if ((key & mask) >= floor) sum += count ? 1 : mass_of(__uint_as_float(uint32_t(key >> shift)));
        }
        return reduce(sum, Sum());
    }

    // The candidate at which the running measure, from the highest down, passes `target`.
    DEVICE uint64_t passing(bool count, uint64_t mask, uint64_t target) const {
        uint64_t key = 0;
        for (uint64_t bit = mask / 2 + 1; bit > 0; bit /= 2) {
            if (measure(count, mask, key | bit) > target) key |= bit;
        }
        return key;
    }

    DEVICE int sample(const Pick& pick, const float* logits, float highest) const {
        const auto weight_of = [&](int token) {
            const float weight = expf((logits[token] - highest) * pick.inverse_temperature);
            return weight >= pick.min_p ? weight : 0.0f;
        };
        uint64_t total = 0;
        float heaviest = 0.0f;
        for (int token = threadIdx.x; token < vocab; token += blockDim.x) {
            const float weight = weight_of(token);
            total += mass_of(weight);
            heaviest = fmaxf(heaviest, weight);
        }
        if (threadIdx.x == 0) shared.candidates = 0;
        total = reduce(total, Sum());

        // The search is repeated for each bit, so tokens that cannot be kept are left out of it.
        float floor = 0.0f;
        if (pick.top_k == 0 && pick.top_p < 1.0f) {
            // Together, lighter ones weigh less than what top_p leaves out.
            floor = 0.99f * (1.0f - pick.top_p) * float(total) * 0x1p-40f / vocab;
        } else if (pick.top_k > 0 && pick.top_k <= int(blockDim.x)) {
            // Each thread has a token at least this heavy.
            floor = -block_reduce(-heaviest, Max(), -INFINITY, shared.floats);
        }
        for (int token = threadIdx.x; token < vocab; token += blockDim.x) {
            const float weight = weight_of(token);
            if (weight >= floor && mass_of(weight) > 0) {
                candidates[atomicAdd(&shared.candidates, 1)] =
                    uint64_t(__float_as_uint(weight)) << token_bits() | (token_mask() - token);
            }
        }
        __syncthreads();

        // As on the CPU, a cut draw walks from the likeliest token down, and any other in the order of ids.
        // A weight of at most 1 has 30 bits.
        const bool cut = pick.top_k > 0 || pick.top_p < 1.0f;
        const uint64_t mask = cut ? (uint64_t(1) << (30 + token_bits())) - 1 : token_mask();
        if (pick.top_k > 0) {
            const bool all = pick.top_k >= shared.candidates;
            total = measure(false, mask, all ? 0 : passing(true, mask, pick.top_k - 1));
        }
        if (pick.top_p < 1.0f) {
            const uint64_t nucleus = Max()(uint64_t(ceil(double(pick.top_p) * double(total))), uint64_t(1));
            total = measure(false, mask, passing(false, mask, nucleus - 1));
        }
        const uint64_t target = uint64_t(pick.uniform * double(total));
        return int(token_mask() - (passing(false, mask, target < total ? target : total - 1) & token_mask()));
    }

    // Copies the logits to `out`, with the penalty and the bias.
    DEVICE void adjust(const Pick& pick, const int* pool, const float* logits, float* out) const {
        for (int token = threadIdx.x; token < vocab; token += blockDim.x) out[token] = logits[token];
        __syncthreads();
        for (int i = threadIdx.x; i < pick.repeated_len; i += blockDim.x) {
            float& logit = out[pool[pick.repeated + i]];
            logit = logit > 0.0f ? logit / pick.repetition_penalty : logit * pick.repetition_penalty;
        }
        __syncthreads();
        const Entry* bias = reinterpret_cast<const Entry*>(pool + pick.bias);
        for (int i = threadIdx.x; i < pick.bias_len; i += blockDim.x) out[bias[i].token] += bias[i].value;
        __syncthreads();
    }
};

// Grid: rows. A row's output is its token, or NONE if a logit is not finite, and then its likeliest tokens.
DEVICE void pick_row(const float* logits, int vocab, const Pick* picks, const int* pool, float* adjusted,
                     uint64_t* candidates, Entry* out) {
    SHARED(PickShared, shared);
    const Pick pick = picks[blockIdx.x];
    if (pick.out == NONE) return;
    const size_t offset = size_t(blockIdx.x) * vocab;
    const Picker picker = {shared, vocab, candidates + offset};
    logits += offset;
    out += pick.out;

    // One pass is all that a greedy row needs. A logit that is not finite outranks every other.
    uint64_t top = 0;
#pragma unroll 4
    for (int token = threadIdx.x; token < vocab; token += blockDim.x) {
        const float logit = logits[token];
        top = Max()(top, fabsf(logit) < INFINITY ? rank_of(logit, token) : UINT64_MAX);
    }
    top = picker.reduce(top, Max());
    if (top == UINT64_MAX) {
        if (threadIdx.x == 0) out[0] = {NONE, 0.0f};
        return;
    }

    int chosen = pick.given;
    if (chosen == NONE) {
        const float* scores = logits;
        chosen = token_of(top);
        if (pick.repeated_len + pick.bias_len > 0) {
            picker.adjust(pick, pool, logits, adjusted + offset);
            scores = adjusted + offset;
            chosen = token_of(picker.best(scores, UINT64_MAX));
        }
        if (pick.inverse_temperature < INFINITY && fabsf(scores[chosen]) < INFINITY) {
            chosen = picker.sample(pick, scores, scores[chosen]);
        }
    }

    const float highest = logits[token_of(top)];
    float log_total = 0.0f;
    if (pick.logprobs != NONE) {
        float total = 0.0f;
        for (int token = threadIdx.x; token < vocab; token += blockDim.x)
            total += expf(logits[token] - highest);
        log_total = logf(block_reduce(total, Sum(), 0.0f, shared.floats));
    }
    if (threadIdx.x == 0) out[0] = {chosen, logits[chosen] - highest - log_total};
    for (int i = 1; i <= pick.logprobs; i++) {
        if (i > 1) top = picker.best(logits, top);
        if (threadIdx.x == 0) out[i] = {token_of(top), logits[token_of(top)] - highest - log_total};
    }
}
