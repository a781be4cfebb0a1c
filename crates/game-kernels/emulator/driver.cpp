// The calls of libcuda and libcublas that the back end makes, against NVIDIA's own headers. Work runs
// as soon as it is launched, unless its stream is capturing.

#include <cublas_v2.h>
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "machine.h"

using namespace emulator;

struct CUctx_st {};
struct CUmod_st {};

struct CUgraph_st {
    std::vector<std::function<void()>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
    CUgraph capture = nullptr;
};

struct cublasContext {
    CUstream stream = nullptr;
    bool has_workspace = false;
};

namespace {

constexpr uint32_t FATBIN_MAGIC = 0xba55ed50;

std::mutex machine;
CUctx_st primary;
thread_local CUcontext current;
thread_local bool capturing;

// Lets a test describe another card.
long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

size_t total_bytes() { return size_t(setting("EMULATOR_MIB", 2048)) << 20; }

// Holds the machine for a call that needs a context.
struct Call : std::lock_guard<std::mutex> {
    explicit Call(bool may_be_captured = false) : lock_guard(machine) {
        require(current, "a call was made on a thread with no context");
        require(may_be_captured || !capturing, "a call that cannot be captured was made during a capture");
    }
};

void submit(CUstream stream, std::function<void()> work) {
    require(stream, "work was put on the default stream");
    if (stream->capture) return stream->capture->nodes.push_back(work);
    work();
}

void* checked(CUdeviceptr address, size_t bytes) {
    require(is_allocated(reinterpret_cast<void*>(address), bytes), "a range is not within one allocation");
    return reinterpret_cast<void*>(address);
}

template <class T, class V>
CUresult give(T* out, V value) {
    *out = value;
    return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(T* object) {
    delete object;
    return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return setting("EMULATOR_DEVICES", 1) > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return give(version, setting("EMULATOR_VERSION", CUDA_VERSION)); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "an emulated error"); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &primary); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
    strncpy(name, "Emulator", len);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, setting("EMULATOR_MAJOR", 8));
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, 0);
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return give(value, 1);
        // Few, so that a warp of the split kernel has several tasks.
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return give(value, setting("EMULATOR_MULTIPROCESSORS", 2));
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    Call call;
    *total = total_bytes();
    return give(free, total_bytes() - allocated_bytes());
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    Call call;
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > total_bytes() - allocated_bytes() || is_faulty("memory")) return CUDA_ERROR_OUT_OF_MEMORY;
    return give(address, CUdeviceptr(allocate(bytes)));
}

CUresult cuMemFree(CUdeviceptr address) {
    Call call;
    release(reinterpret_cast<void*>(address));
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    Call call;
    return give(address, malloc(bytes));
}

CUresult cuMemFreeHost(void* address) {
    Call call;
    free(address);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream) {
    Call call;
    memset(checked(to, bytes), value, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
    Call call;
    memcpy(checked(to, bytes), from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
    Call call;
    memcpy(to, checked(from, bytes), bytes);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, new CUstream_st); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuStreamSynchronize(CUstream) {
    Call call;
    return is_faulty("context") ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    Call call;
    if (uintptr_t(image) % 8 || *static_cast<const uint32_t*>(image) != FATBIN_MAGIC)
        return CUDA_ERROR_INVALID_IMAGE;
    return give(module, new CUmod_st);
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    Call call;
    return find_kernel(name) ? give(function, CUfunction(find_kernel(name))) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned dynamic_shared, CUstream stream,
                        void** arguments, void** extra) {
    Call call(true);
    const Kernel* kernel = reinterpret_cast<const Kernel*>(function);
    require(z * threads_y * threads_z == 1 && threads % 32 == 0 && !dynamic_shared && !extra,
            "this kind of launch is not emulated");
    if (x == 0 || x > INT32_MAX || y == 0 || y > 65535 || threads == 0 || threads > kernel->max_threads) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    submit(stream, [=, thread = kernel->bind(arguments)] { run(*kernel, thread, {x, y, 1}, threads); });
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    Call call;
    capturing = true;
    return give(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    Call call(true);
    capturing = false;
    *graph = stream->capture;
    return give(&stream->capture, nullptr);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* exec, CUgraph graph, unsigned long long) {
    Call call;
    *exec = new CUgraphExec_st{*graph};
    if (is_faulty("graph")) (*exec)->nodes.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
    Call call;
    for (const auto& node : exec->nodes) submit(stream, node);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec) { return destroy(exec); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    Call call;
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

// As in cuBLAS, this forgets the workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, false};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
    Call call;
    handle->has_workspace = checked(CUdeviceptr(workspace), bytes);
    return CUBLAS_STATUS_SUCCESS;
}

// Column-major C (m x n) = alpha * (A (m x k), or transpose(A (k x m))) * B (k x n) + beta * C.
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                            int n, int k, const void* alpha_at, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta_at, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute, cublasGemmAlgo_t) {
    Call call(true);
    const bool is_bf16 = a_type == CUDA_R_16BF;
    const bool transposed = op_a == CUBLAS_OP_T;
    require((transposed || op_a == CUBLAS_OP_N) && op_b == CUBLAS_OP_N && (is_bf16 || a_type == CUDA_R_16F) &&
                b_type == a_type && c_type == CUDA_R_32F && compute == CUBLAS_COMPUTE_32F &&
                handle->has_workspace,
            "this kind of product is not emulated");
    if (m < 1 || n < 1 || k < 1 || lda < (transposed ? k : m) || ldb < k || ldc < m)
        return CUBLAS_STATUS_INVALID_VALUE;
    const float alpha = *static_cast<const float*>(alpha_at) * (is_faulty("gemm") ? 1.1f : 1.0f);
    const float beta = *static_cast<const float*>(beta_at);
    const auto at = [=](size_t row, size_t i) { return transposed ? row * lda + i : i * lda + row; };
    submit(handle->stream, [=] {
        const auto* weights = static_cast<uint16_t*>(checked(CUdeviceptr(a), 2 * (at(m - 1, k - 1) + 1)));
        const auto* inputs = static_cast<uint16_t*>(checked(CUdeviceptr(b), 2 * (size_t(n - 1) * ldb + k)));
        auto* out = static_cast<float*>(checked(CUdeviceptr(c), 4 * (size_t(n - 1) * ldc + m)));
        std::vector<float> left(k), right(size_t(n) * k);
        for (size_t i = 0; i < right.size(); i++) right[i] = widen(inputs[i / k * ldb + i % k], is_bf16);
        for (size_t row = 0; row < size_t(m); row++) {
            for (int i = 0; i < k; i++) left[i] = widen(weights[at(row, i)], is_bf16);
            for (size_t column = 0; column < size_t(n); column++) {
                float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
                for (int i = 0; i < k; i++) sum += left[i] * right[column * k + i];
                float& element = out[column * ldc + row];
                element = alpha * sum + (beta == 0.0f ? 0.0f : beta * element);
            }
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}
