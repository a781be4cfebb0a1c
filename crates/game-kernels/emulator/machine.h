// An emulated GPU, for tests: its memory, and a grid of threads that take turns on one host thread.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <tuple>

namespace emulator {

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

// Prints what was broken, and aborts.
[[noreturn]] void fail(const char* problem);

inline void require(bool holds, const char* problem) {
    if (!holds) fail(problem);
}

// Global memory. It starts as NaNs, and is followed by a page that faults.
void* allocate(size_t bytes);
void release(void* address);
size_t allocated_bytes();
bool is_allocated(const void* address, size_t bytes);

// The running block's shared memory, which also starts as NaNs.
void* shared_memory(size_t bytes);
void require_shared_row(const void* address);

void sync_block();
// The last lane to arrive calls `apply` with every lane's `operands`.
void sync_warp(void* operands, void (*apply)(void**));

// The destination holds NaNs until its group is waited for.
void cp_async(void* to, const void* from);
void cp_async_commit();
void cp_async_wait(int pending);

extern float f16_values[1 << 16];

inline float widen(uint16_t bits, bool is_bf16) {
    return is_bf16 ? __builtin_bit_cast(float, uint32_t(bits) << 16) : f16_values[bits];
}

using Thread = std::function<void()>;

struct Kernel {
    std::string name;
    unsigned max_threads;
    // Copies the arguments, as a launch does.
    std::function<Thread(void**)> bind;
};

void add_kernel(Kernel kernel);
const Kernel* find_kernel(const std::string& name);
void run(const Kernel& kernel, const Thread& thread, uint3 grid, unsigned threads);

template <class Parameter>
Parameter next_argument(void**& arguments) {
    require(*arguments, "a launch has too few arguments");
    const Parameter value = *static_cast<Parameter*>(*arguments++);
    if constexpr (std::is_pointer_v<Parameter>) {
        require(!value || is_allocated(value, 0), "a pointer argument is not to the device's memory");
    } else {
        // The host keeps every argument in a 64-bit word.
        require(*static_cast<uint64_t*>(arguments[-1]) >> 32 == 0, "a scalar argument does not fit");
    }
    return value;
}

template <class... Parameters>
bool list_kernel(const char* name, unsigned threads, void (*function)(Parameters...)) {
    add_kernel({name, threads, [function](void** arguments) -> Thread {
                    const std::tuple<Parameters...> values{next_argument<Parameters>(arguments)...};
                    require(!*arguments, "a launch has too many arguments");
                    return [function, values] { std::apply(function, values); };
                }});
    return true;
}

// Whether this part is to go wrong on purpose: EMULATOR_FAULT is its name, or a folder with a file of that
// name.
bool is_faulty(const std::string& part);

}  // namespace emulator
