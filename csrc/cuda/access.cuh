// Loads, stores and atomic sums in every dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/kernels.h"

namespace fastheads::cuda {

// The type of coordinates and sums for features stored as T.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename A>
__device__ __forceinline__ A not_a_number() {
  return A(__int_as_float(0x7fc00000));
}

// N channels, moved in one access of up to 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N) Channels {
  T values[N];
};

template <typename T, int N>
__device__ __forceinline__ void load_channels(const T* source, Wide<T> (&values)[N]) {
  // Through a built-in type: a struct of halves would be read one member at a time.
  using Bits = std::conditional_t<sizeof(T) * N == 16, uint4,
                                  std::conditional_t<sizeof(T) * N == 8 && N == 4, uint2, T>>;
  const Bits bits = *reinterpret_cast<const Bits*>(source);
  Channels<T, N> stored;
  memcpy(static_cast<void*>(&stored), &bits, sizeof(stored));
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = Wide<T>(stored.values[i]);
}

template <typename T, int N>
__device__ __forceinline__ void store_channels(T* target, const Wide<T> (&values)[N]) {
  Channels<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.values[i] = T(values[i]);
  if constexpr (sizeof(stored) == 16) {
    uint4 bits;
    memcpy(&bits, &stored, sizeof(bits));
    *reinterpret_cast<uint4*>(target) = bits;
  } else {
    *reinterpret_cast<Channels<T, N>*>(target) = stored;
  }
}

// Calls body with a value of the C++ type of a floating dtype.
#pragma nv_exec_check_disable
template <typename Body>
FH_INLINE void with_dtype(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(__half());
    case DType::kBFloat16:
      return body(__nv_bfloat16());
    case DType::kFloat64:
      return body(double());
    default:
      return body(float());
  }
}

// Offsets, masks and gates keep their own dtypes, so they are read through a uniform branch.
template <typename A>
__device__ __forceinline__ A read_any(const Tensor& tensor, Index i, Index j, Index k = 0,
                                      Index l = 0) {
  A value;
  with_dtype(tensor.dtype, [&](auto zero) {
    using T = decltype(zero);
    value = A(Wide<T>(*tensor.at<T>(i, j, k, l)));
  });
  return value;
}

template <typename A>
__device__ __forceinline__ void write_any(A value, const Tensor& tensor, Index i, Index j,
                                          Index k = 0, Index l = 0) {
  with_dtype(tensor.dtype, [&](auto zero) {
    using T = decltype(zero);
    *tensor.at<T>(i, j, k, l) = T(Wide<T>(value));
  });
}

#if __CUDA_ARCH__ >= 900
[[maybe_unused]] constexpr bool kHasVectorAtomics = true;
#else
[[maybe_unused]] constexpr bool kHasVectorAtomics = false;
#endif

// sums[offset + i] += weight * values[i]
template <typename A, int N>
__device__ __forceinline__ void add_to_sums(const Sums& sums, Index offset, A weight,
                                            const A (&values)[N]) {
  if (sums.scale) {
    auto* target = static_cast<unsigned long long*>(sums.values.data) + offset;
    const A half_scale = *sums.scale.at<A>() / 2;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // Every term is even, which leaves the lowest bit to record one that is not finite.
      const A scaled = weight * values[i] * half_scale;
      if (std::fabs(scaled) < A(0x1p61)) {
        atomicAdd(target + i, static_cast<unsigned long long>(2 * std::llrint(scaled)));
      } else {
        atomicOr(target + i, 1ull);
      }
    }
    return;
  }
  A* target = static_cast<A*>(sums.values.data) + offset;
  if constexpr (kHasVectorAtomics && std::is_same_v<A, float> && N == 4) {
    using Four = std::conditional_t<N == 4, float4, void>;  // dependent, so older GPUs skip it
    atomicAdd(reinterpret_cast<Four*>(target),
              Four{weight * values[0], weight * values[1], weight * values[2], weight * values[3]});
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(target + i, weight * values[i]);
  }
}

}  // namespace fastheads::cuda
