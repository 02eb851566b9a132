// Choosing a kernel's instantiation, and launching it.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "cuda/access.cuh"

namespace fastheads::cuda {

constexpr int kBlockThreads = 256;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fastheads: CUDA error: ") + cudaGetErrorString(status));
}

template <typename Arguments>
void launch(void (*kernel)(Arguments), Index blocks, dim3 block, Stream stream,
            const Arguments& arguments) {
  if (blocks > 0x7fffffff) throw std::runtime_error("fastheads: too much work for one CUDA launch");
  check(cudaSetDevice(stream.device));
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = block;
  config.stream = reinterpret_cast<cudaStream_t>(stream.handle);
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

// Whether `width` channels at a time can be moved: every count divides, and every address aligns.
template <typename T>
bool vectorizable(int width, std::initializer_list<Index> counts,
                  std::initializer_list<const void*> addresses) {
  for (const Index count : counts) {
    if (count % width != 0) return false;
  }
  for (const void* address : addresses) {
    if (reinterpret_cast<std::uintptr_t>(address) % (width * sizeof(T)) != 0) return false;
  }
  return true;
}

template <typename T>
constexpr int kVectorWidth = 16 / sizeof(T);

template <int Width, typename Body>
void with_width(bool wide, Body&& body) {
  wide ? body(std::integral_constant<int, Width>()) : body(std::integral_constant<int, 1>());
}

// sm_90 adds four floats in one atomic. Otherwise, neighbouring lanes take neighbouring channels.
template <typename T>
constexpr int kAtomicWidth = std::is_same_v<T, double> ? 1 : 4;

inline bool has_wide_atomics(const Sums& sums, Stream stream) {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, stream.device));
  return major >= 9 && sums.values.dtype == DType::kFloat32;
}

}  // namespace fastheads::cuda
