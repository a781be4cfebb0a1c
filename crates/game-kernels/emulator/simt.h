// What a kernel sees of the GPU, on the host: the built-ins of CUDA C, and the twins of `cuda/ptx.cuh`.
#pragma once

#include <algorithm>
#include <cstring>

#include "machine.h"

#define DEVICE inline
#define SHARED(Type, name) Type& name = *static_cast<Type*>(emulator::shared_memory(sizeof(Type)))
#define KERNEL(name, threads, parameters)                                             \
    static void name parameters;                                                      \
    static const bool name##_is_listed = emulator::list_kernel(#name, threads, name); \
    static void name parameters

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
// glibc declares this name, and does not define it.
#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }

// One thread runs at a time.
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }

inline void __syncthreads() { emulator::sync_block(); }

// Waits for the whole warp to reach an instruction with `Operands`, and applies it to all lanes at once.
template <class Operands>
void warp_instruction(Operands& mine) {
    emulator::sync_warp(&mine, [](void** lanes) { Operands::apply(reinterpret_cast<Operands**>(lanes)); });
}

inline void __syncwarp() {
    emulator::sync_warp(nullptr, [](void**) {});
}

template <class V>
struct Shuffle {
    V value, result;
    int source;

    static void apply(Shuffle** lanes) {
        for (int lane = 0; lane < 32; lane++) lanes[lane]->result = lanes[lanes[lane]->source]->value;
    }
};

template <class V>
V __shfl_sync(uint32_t mask, V value, int source) {
    emulator::require(mask == 0xffffffff && source >= 0 && source < 32,
                      "a shuffle names no lane, or not all");
    Shuffle<V> operands = {value, value, source};
    warp_instruction(operands);
    return operands.result;
}

template <class V>
V __shfl_xor_sync(uint32_t mask, V value, int distance) {
    return __shfl_sync(mask, value, int(threadIdx.x % 32) ^ distance);
}

using emulator::cp_async, emulator::cp_async_commit;

template <int PENDING>
void cp_async_wait() {
    emulator::cp_async_wait(PENDING);
}

// Lane l gets the elements 2 * (l % 4) and the next, of row l / 4, of each matrix or of its transpose.
template <bool TRANSPOSE>
struct LoadMatrix {
    uint32_t* out;
    const uint16_t* row;

    static void apply(LoadMatrix** lanes) {
        for (int lane = 0; lane < 32; lane++) {
            for (int matrix = 0; matrix < 4; matrix++) {
                const auto at = [&](int row, int column) -> uint32_t {
                    if (TRANSPOSE) std::swap(row, column);
                    return lanes[8 * matrix + row]->row[column];
                };
                lanes[lane]->out[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
            }
        }
    }
};

template <bool TRANSPOSE>
void ldmatrix(uint32_t (&out)[4], const void* row) {
    emulator::require_shared_row(row);
    LoadMatrix<TRANSPOSE> operands = {out, static_cast<const uint16_t*>(row)};
    warp_instruction(operands);
}

// The layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type".
template <class T>
struct Multiply {
    float* c;
    const uint32_t* a;
    uint32_t b[2];

    static float element(const uint32_t* registers, int i) {
        return emulator::widen(uint16_t(registers[i / 2] >> 16 * (i % 2)), std::is_same_v<T, bf16>);
    }

    static void apply(Multiply** lanes) {
        float a[16][16], b[16][8];
        for (int lane = 0; lane < 32; lane++) {
            const int group = lane >> 2, pair = lane % 4 * 2;
            for (int i = 0; i < 8; i++) {
                const bool upper = i < 2 || (4 <= i && i < 6);
                a[group + (upper ? 0 : 8)][pair + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[lane]->a, i);
            }
            for (int i = 0; i < 4; i++)
                b[pair + (i & 1) + (i < 2 ? 0 : 8)][group] = element(lanes[lane]->b, i);
        }
        float product[16][8] = {};
        for (int row = 0; row < 16; row++) {
            for (int k = 0; k < 16; k++) {
                for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
            }
        }
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 4; i++) {
                lanes[lane]->c[i] += product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
            }
        }
    }
};

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    Multiply<T> operands = {c, a, {b0, b1}};
    warp_instruction(operands);
}
