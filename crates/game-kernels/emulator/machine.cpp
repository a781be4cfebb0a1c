// Each thread is a fiber. A warp runs as far ahead of the others as barriers let it, and every other
// block runs its warps and lanes backwards, so a missing barrier usually gives a wrong result.

#include "machine.h"

#include <cuda_fp16.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

namespace emulator {

uint3 threadIdx, blockIdx, blockDim, gridDim;
float f16_values[1 << 16];

namespace {

constexpr size_t GUARD = 1 << 16, STACK = 1 << 16, MAX_STATIC_SHARED = 48 << 10;
constexpr int NAN_BYTE = 0xff;

enum class State { Ready, AtWarp, AtBlock, Done };

struct Copy {
    void* to;
    const void* from;
    int group;
};

struct Fiber {
    jmp_buf resume;
    bool started;
    State state;
    std::vector<Copy> copies;
    int groups;
};

struct Meeting {
    int arrived;
    void (*apply)(void**);
    void* operands[32];
};

Fiber fibers[1024];
Meeting meetings[32];
jmp_buf scheduler;
const Kernel* running;
const Thread* body;
std::map<const char*, size_t> allocations;
alignas(16) char shared[MAX_STATIC_SHARED];
size_t shared_bytes;

const bool f16_is_filled = [] {
    for (unsigned bits = 0; bits < 1 << 16; bits++)
        f16_values[bits] = __half2float(__half_raw{uint16_t(bits)});
    return true;
}();

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Ends where an inaccessible range begins, and has another before its first page.
char* map_guarded(size_t bytes) {
    const size_t inner = round_up(bytes, GUARD);
    void* base = mmap(nullptr, inner + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(base != MAP_FAILED, "the host is out of memory");
    char* start = static_cast<char*>(base) + GUARD;
    require(mprotect(start, inner, PROT_READ | PROT_WRITE) == 0, "the host is out of memory");
    return start + inner - round_up(bytes, 16);
}

// Not swapcontext, which makes a system call each time.
[[gnu::noinline]] void wait_in(State state) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state;
    if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        (*body)();
        require(fibers[threadIdx.x].copies.empty(), "a thread ended with a cp.async in flight");
        wait_in(State::Done);
    }
}

[[gnu::noinline]] void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.resume, 1);
    fiber.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {map_guarded(STACK), 0, STACK};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

void run_warp(unsigned warp, bool backwards) {
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned lane = 0; lane < 32; lane++) {
            threadIdx.x = 32 * warp + (backwards ? 31 - lane : lane);
            if (fibers[threadIdx.x].state != State::Ready) continue;
            resume(fibers[threadIdx.x]);
            moved = true;
        }
    }
    require(meetings[warp].arrived == 0, "only part of a warp reached a warp-wide instruction");
}

void run_block(bool backwards) {
    const unsigned threads = blockDim.x, warps = threads / 32;
    shared_bytes = 0;
    for (unsigned waiting = threads; waiting > 0;) {
        for (unsigned i = 0; i < threads; i++) fibers[i].state = State::Ready;
        for (unsigned warp = 0; warp < warps; warp++)
            run_warp(backwards ? warps - 1 - warp : warp, backwards);
        waiting = 0;
        for (unsigned i = 0; i < threads; i++) waiting += fibers[i].state == State::AtBlock;
        require(waiting == 0 || waiting == threads, "only part of a block reached __syncthreads");
    }
}

}  // namespace

void fail(const char* problem) {
    fprintf(stderr, "emulator: %s\n", problem);
    if (running) {
        fprintf(stderr, "in %s, block (%u, %u), thread %u\n", running->name.c_str(), blockIdx.x, blockIdx.y,
                threadIdx.x);
    }
    abort();
}

bool is_faulty(const std::string& part) {
    const char* fault = getenv("EMULATOR_FAULT");
    if (!fault || fault[0] != '/') return fault && part == fault;
    return access((fault + ("/" + part)).c_str(), F_OK) == 0;
}

void* allocate(size_t bytes) {
    char* address = map_guarded(bytes);
    allocations[address] = bytes;
    return memset(address, NAN_BYTE, bytes);
}

void release(void* address) {
    const auto found = allocations.find(static_cast<char*>(address));
    require(found != allocations.end(), "memory was freed that is not allocated");
    // The addresses stay reserved, so that any later use faults.
    const size_t inner = round_up(found->second, GUARD);
    char* start = static_cast<char*>(address) + round_up(found->second, 16) - inner;
    mmap(start, inner, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    allocations.erase(found);
}

size_t allocated_bytes() {
    size_t sum = 0;
    for (const auto& [address, bytes] : allocations) sum += bytes;
    return sum;
}

bool is_allocated(const void* address, size_t bytes) {
    auto after = allocations.upper_bound(static_cast<const char*>(address));
    if (after-- == allocations.begin()) return false;
    return static_cast<const char*>(address) + bytes <= after->first + after->second;
}

void* shared_memory(size_t bytes) {
    require(bytes <= MAX_STATIC_SHARED, "a kernel has over 48 KiB of static shared memory");
    if (shared_bytes == 0) memset(shared, NAN_BYTE, shared_bytes = bytes);
    require(shared_bytes == bytes, "a kernel has two SHARED variables");
    return shared;
}

void require_shared_row(const void* address) {
    const uintptr_t offset = uintptr_t(address) - uintptr_t(shared);
    require(offset % 16 == 0 && offset < shared_bytes,
            "an address in shared memory is misaligned or outside it");
}

void sync_block() { wait_in(State::AtBlock); }

void sync_warp(void* operands, void (*apply)(void**)) {
    const unsigned warp = threadIdx.x / 32;
    Meeting& meeting = meetings[warp];
    require(meeting.arrived == 0 || meeting.apply == apply,
            "the lanes of a warp are at different instructions");
    meeting.apply = apply;
    meeting.operands[threadIdx.x % 32] = operands;
    if (++meeting.arrived < 32) return wait_in(State::AtWarp);
    apply(meeting.operands);
    meeting.arrived = 0;
    for (unsigned lane = 0; lane < 32; lane++) fibers[32 * warp + lane].state = State::Ready;
}

void cp_async(void* to, const void* from) {
    require_shared_row(to);
    require(uintptr_t(from) % 16 == 0 && is_allocated(from, 16),
            "cp.async's source is misaligned or unallocated");
    Fiber& fiber = fibers[threadIdx.x];
    fiber.copies.push_back({memset(to, NAN_BYTE, 16), from, fiber.groups});
}

void cp_async_commit() { fibers[threadIdx.x].groups++; }

void cp_async_wait(int pending) {
    Fiber& fiber = fibers[threadIdx.x];
    auto copy = fiber.copies.begin();
    for (; copy != fiber.copies.end() && copy->group < fiber.groups - pending; copy++) {
        memcpy(copy->to, copy->from, 16);
    }
    fiber.copies.erase(fiber.copies.begin(), copy);
}

void add_kernel(Kernel kernel) { kernels()[kernel.name] = kernel; }

const Kernel* find_kernel(const std::string& name) {
    const auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

void run(const Kernel& kernel, const Thread& thread, uint3 grid, unsigned threads) {
    static bool backwards;
    running = &kernel;
    body = &thread;
    gridDim = grid;
    blockDim = {threads, 1, 1};
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
            const bool skipped = blockIdx.x + blockIdx.y == 0 && is_faulty(kernel.name);
            if (!skipped) run_block(backwards = !backwards);
        }
    }
    running = nullptr;
}

}  // namespace emulator
