// Choosing a kernel's instantiation, and launching it.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/access.cuh"
#include "cuda/kernels.h"

namespace fastheads::cuda {

constexpr int kBlockThreads = 256;
constexpr int kSharedBytes = 48 << 10;  // what any GPU gives a block without being asked

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fastheads: CUDA error: ") + cudaGetErrorString(status));
}

struct Grid {
  Index blocks;
  int threads = kBlockThreads;
  Index shared_bytes = 0;
};

template <typename Arguments>
void launch(void (*kernel)(Arguments), Grid grid, Stream stream, const Arguments& arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > 0x7fffffff) throw std::length_error("fastheads: too much work for one launch");
  check(cudaSetDevice(stream.device));
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(unsigned(grid.threads));
  config.dynamicSmemBytes = std::size_t(grid.shared_bytes);
  config.stream = reinterpret_cast<cudaStream_t>(stream.handle);
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

// Calls body(zero of the dtype, channels in a vector). Vectors are 16 bytes if they may be, and
// `channels` divides into them.
template <typename Body>
void with_vectors(DType dtype, Index channels, bool allowed, Body&& body) {
  with_dtype(dtype, [&](auto zero) {
    constexpr int kWidth = kVectorWidth<decltype(zero)>;
    if (allowed && channels % kWidth == 0) return body(zero, std::integral_constant<int, kWidth>());
    body(zero, std::integral_constant<int, 1>());
  });
}

// The least power of two that covers `count`, but at most `most`.
inline int power_of_two(Index count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

// How a block's threads cover a map: a rectangle of cells, and for each cell `lanes` threads with a
// vector of channels each. All three are powers of two.
struct Tiling {
  int height, width, lanes;

  FH_INLINE int cells() const { return height * width; }
  Index tiles(Index map_height, Index map_width) const {
    return ceil_div(map_height, height) * ceil_div(map_width, width);
  }
  void halve() { (height >= width ? height : width) /= 2; }
};

FH_DEVICE unsigned parts_of(unsigned size, unsigned part) { return (size + part - 1) / part; }

}  // namespace fastheads::cuda
