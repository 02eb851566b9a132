// Enough of CUDA to run the kernels on the host, over their real launch grids. Each thread of a
// block is a fiber; blocks run one after another. This checks indexing and arithmetic, not races.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim;

namespace emulator {
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);
double exchange(double value, int lane_mask);
}  // namespace emulator

void __syncthreads();

template <typename T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  return T(emulator::exchange(value, lane_mask));
}

template <typename T>
void atomicAdd(T* target, T value) {
  *target += value;
}
inline void atomicAdd(float4* target, float4 value) {
  target->x += value.x, target->y += value.y, target->z += value.z, target->w += value.w;
}
inline void atomicOr(unsigned long long* target, unsigned long long bits) { *target |= bits; }

inline float __int_as_float(int bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

// The device index stands in for the architecture, so that tests can pick one.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  *value = device;
  return cudaSuccess;
}

template <typename Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters");
  const dim3 block = config->blockDim;
  if (config->gridDim.x == 0 || block.x * block.y * block.z > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::run_grid(config->gridDim, block, [&] { kernel(arguments); });
  return cudaSuccess;
}
