// Enough of CUDA to run the kernels on the host, over their real launch grids. Each thread of a
// block is a fiber; blocks run one after another. This checks indexing and arithmetic, and that
// neither depends on the order of blocks or threads. It does not check what memory ordering allows.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define CUDART_VERSION 13000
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
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern uint4* dynamic_shared;

namespace emulator {
struct Controls {
  unsigned seed;  // unless 0, blocks and threads run in a random order
  unsigned launches;
  unsigned skips_kernels;
};

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
// The value that each lane of the warp offered.
const std::uint64_t* exchange(std::uint64_t value);
}  // namespace emulator

// Tests reach this through ctypes.
extern "C" __attribute__((visibility("default"))) emulator::Controls controls;

void __syncthreads();

template <typename T>
T __shfl_sync(unsigned, T value, unsigned lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, emulator::exchange(bits) + lane % 32, sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const std::uint64_t* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline void __syncwarp() { emulator::exchange(0); }

// There are none for floating types, whose sums would depend on their order.
inline int atomicAdd(int* target, int value) { return (*target += value) - value; }
inline void atomicOr(unsigned* target, unsigned bits) { *target |= bits; }
inline int atomicSub(int* target, int value) { return atomicAdd(target, -value); }

template <typename T>
T __ldg(const T* source) {
  return *source;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline float __int_as_float(int bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInsufficientDriver,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorNoKernelImageForDevice,
  cudaErrorJitCompilerNotFound,
  cudaErrorInvalidDeviceFunction,
};
struct cudaFuncAttributes {};

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <typename Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters");
  const unsigned threads = config->blockDim.x;
  if (config->gridDim.x == 0 || threads == 0 || threads % 32 != 0 || threads > 1024 ||
      config->dynamicSmemBytes > (48 << 10)) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::run_grid(*config, [&] { kernel(arguments); });
  return cudaSuccess;
}
