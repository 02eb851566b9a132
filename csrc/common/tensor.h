// The view of a torch tensor that kernels see: a pointer, sizes and strides.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FH_INLINE __host__ __device__ __forceinline__
#else
#define FH_INLINE inline __attribute__((always_inline))
#endif

namespace fastheads {

using Index = std::int64_t;

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

struct Tensor {
  void* data = nullptr;
  bool defined = false;  // false for None; an empty tensor may have no data either
  DType dtype = DType::kFloat32;
  int rank = 0;
  void* owner = nullptr;  // the torch tensor whose memory this is
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {0, 0, 0, 0};

  FH_INLINE explicit operator bool() const { return defined; }

  template <typename T>
  FH_INLINE T* at(Index i = 0, Index j = 0, Index k = 0, Index l = 0) const {
    return static_cast<T*>(data) + (i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
  }
};

FH_INLINE Index element_count(const Tensor& tensor) {
  return tensor.size[0] * tensor.size[1] * tensor.size[2] * tensor.size[3];
}

template <typename T>
FH_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
FH_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

FH_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FH_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace fastheads
