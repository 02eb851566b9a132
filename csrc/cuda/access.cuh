// Loads and stores in every dtype. A "vector" is N neighbouring channels: 16 bytes of them, or just
// one where the channels do not divide into such vectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "common/tensor.h"

#define FH_DEVICE __device__ __forceinline__

namespace fastheads::cuda {

// The type of coordinates and sums for features stored as T.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
constexpr int kVectorWidth = 16 / sizeof(T);

template <typename A>
FH_DEVICE A not_a_number() {
  return A(__int_as_float(0x7fc00000));
}

// A loaded vector stays packed until it is used, so that several can be in flight in few registers.
template <typename T, int N>
using Packed = std::conditional_t<
    (N > 1), uint4,
    std::conditional_t<sizeof(T) == 2, unsigned short,
                       std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>>>;

// Keeps a pointer whole in registers. The compiler would add its parts up again at every load.
template <typename T>
FH_DEVICE const T* pinned(const T* memory) {
#ifdef __CUDACC__
  asm("" : "+l"(memory));
#endif
  return memory;
}

// `memory`, moved on by `count` steps. In this form that takes one instruction.
template <typename T, typename Count>
FH_DEVICE const T* advanced(const T* memory, Count count, int step_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(memory) +
                                    Index(count) * step_bytes);
}

// Zeros, unless `wanted`. The kernel must not also write this memory.
template <int N, typename T>
FH_DEVICE Packed<T, N> load(const T* source, bool wanted = true) {
  return wanted ? __ldg(reinterpret_cast<const Packed<T, N>*>(source)) : Packed<T, N>{};
}

// The same, from memory that the kernel also writes.
template <int N, typename T>
FH_DEVICE Packed<T, N> load_mutable(const T* source, bool wanted = true) {
  return wanted ? *reinterpret_cast<const Packed<T, N>*>(source) : Packed<T, N>{};
}

template <typename T, int N>
FH_DEVICE void widen(Packed<T, N> bits, Wide<T> (&values)[N]) {
  T stored[N];
  memcpy(static_cast<void*>(stored), &bits, sizeof(bits));
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = Wide<T>(stored[i]);
}

template <typename T, int N>
FH_DEVICE void add(Wide<T> (&sums)[N], Wide<T> weight, Packed<T, N> bits) {
  Wide<T> values[N];
  widen<T>(bits, values);
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
}

template <typename T, int N>
FH_DEVICE void store(T* target, const Wide<T> (&values)[N]) {
  T stored[N];
#pragma unroll
  for (int i = 0; i < N; ++i) stored[i] = T(values[i]);
  Packed<T, N> bits;
  memcpy(&bits, stored, sizeof(bits));
  *reinterpret_cast<Packed<T, N>*>(target) = bits;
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

// Offsets, masks and gates keep their own dtypes, so they are read through a uniform branch. They
// are float64 only where A is.
template <typename A, typename Body>
FH_DEVICE void with_any(const Tensor& tensor, Index i, Index j, Index k, Index l, Body&& body) {
  with_dtype(tensor.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) <= sizeof(A)) body(tensor.at<T>(i, j, k, l));
  });
}

template <typename A>
FH_DEVICE A read_any(const Tensor& tensor, Index i, Index j, Index k = 0, Index l = 0) {
  A value = 0;
  with_any<A>(tensor, i, j, k, l, [&](auto* element) {
    value = A(Wide<std::remove_pointer_t<decltype(element)>>(*element));
  });
  return value;
}

template <typename A>
FH_DEVICE void write_any(A value, const Tensor& tensor, Index i, Index j, Index k = 0,
                         Index l = 0) {
  with_any<A>(tensor, i, j, k, l, [&](auto* element) {
    using T = std::remove_pointer_t<decltype(element)>;
    *element = T(Wide<T>(value));
  });
}

// The block's dynamic shared memory.
template <typename T>
FH_DEVICE T* shared_memory() {
#ifdef __CUDACC__
  extern __shared__ uint4 dynamic_shared[];
#endif
  return reinterpret_cast<T*>(dynamic_shared);
}

constexpr unsigned kWholeWarp = 0xffffffff;

// The sum of `value` over this thread and those before it in its warp.
FH_DEVICE int warp_prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (int(threadIdx.x % 32) >= distance) value += before;
  }
  return value;
}

FH_DEVICE int warp_sum(int value) { return __shfl_sync(kWholeWarp, warp_prefix_sum(value), 31); }

}  // namespace fastheads::cuda
