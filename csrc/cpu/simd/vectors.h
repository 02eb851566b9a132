// Vectors as wide as the instruction set being compiled, on GCC's and Clang's vector extensions.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/tensor.h"

#define FH_UNROLL _Pragma("GCC unroll 16")
#define FH_INLINE_LAMBDA __attribute__((always_inline))

namespace fastheads::cpu::FH_ISA {

constexpr int kVectorBytes = FH_VECTOR_BYTES;

template <typename T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
  typedef T unaligned __attribute__((vector_size(Bytes), aligned(sizeof(T))));
};

template <typename T>
using Vec = typename VectorOf<T, kVectorBytes>::type;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// V is T or a vector of T.
template <typename V, typename T>
FH_INLINE V load(const T* source) {
  if constexpr (std::is_same_v<V, T>) {
    return *source;
  } else {
    return *reinterpret_cast<const typename VectorOf<T, sizeof(V)>::unaligned*>(source);
  }
}

template <typename V, typename T>
FH_INLINE void store(T* target, V value) {
  if constexpr (std::is_same_v<V, T>) {
    *target = value;
  } else {
    *reinterpret_cast<typename VectorOf<T, sizeof(V)>::unaligned*>(target) = value;
  }
}

template <typename T, typename V>
FH_INLINE T sum_lanes(V value) {
  if constexpr (std::is_same_v<V, T>) {
    return value;
  } else if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return value[0] + value[1];
  } else {
    typename VectorOf<T, sizeof(V) / 2>::type halves[2];
    std::memcpy(halves, &value, sizeof(V));
    return sum_lanes<T>(halves[0] + halves[1]);
  }
}

// N registers that act as one value, so that a loop body is written once for every width.
template <typename T, typename V, int N>
struct Pack {
  using Part = V;
  static constexpr int kPartWidth = sizeof(V) / sizeof(T), kWidth = N * kPartWidth;
  V parts[N];

  // *this += weight * source[0 .. kWidth), from whatever `load` takes.
  template <typename Pointer>
  FH_INLINE void add(T weight, Pointer source) {
    FH_UNROLL for (int i = 0; i < N; ++i) parts[i] += weight * load<V>(source + i * kPartWidth);
  }

  FH_INLINE void read(const T* source) {
    FH_UNROLL for (int i = 0; i < N; ++i) parts[i] = load<V>(source + i * kPartWidth);
  }

  FH_INLINE void write(T* target) const {
    FH_UNROLL for (int i = 0; i < N; ++i) store(target + i * kPartWidth, parts[i]);
  }

  // target[0 .. kWidth) += weight * *this
  template <typename Pointer>
  FH_INLINE void add_to(Pointer target, T weight) const {
    FH_UNROLL for (int i = 0; i < N; ++i) {
      const Pointer part = target + i * kPartWidth;
      store(part, load<V>(part) + weight * parts[i]);
    }
  }
};

// Covers [begin, end) with body(zeroed pack, index): packs of N vectors, then of one, then scalars.
template <typename T, int N = 1, typename Body>
FH_INLINE void for_packs(Index begin, Index end, Body&& body) {
  if constexpr (N > 1) {
    for (; begin + N * kLanes<T> <= end; begin += N * kLanes<T>) body(Pack<T, Vec<T>, N>{}, begin);
  }
  for (; begin + kLanes<T> <= end; begin += kLanes<T>) body(Pack<T, Vec<T>, 1>{}, begin);
  for (; begin < end; ++begin) body(Pack<T, T, 1>{}, begin);
}

// As for_packs, but what is left after the whole vectors goes in vectors of half the width and so
// on.
template <typename T, int N, int Bytes = kVectorBytes, typename Body>
FH_INLINE void for_halving_packs(Index begin, Index end, Body&& body) {
  using V = std::conditional_t<Bytes == sizeof(T), T, typename VectorOf<T, Bytes>::type>;
  constexpr Index kWidth = Bytes / sizeof(T);
  if constexpr (Bytes == kVectorBytes) {
    for (; N > 1 && begin + N * kWidth <= end; begin += N * kWidth) body(Pack<T, V, N>{}, begin);
    for (; begin + kWidth <= end; begin += kWidth) body(Pack<T, V, 1>{}, begin);
    if (begin == end) return;
  } else if (begin + kWidth <= end) {
    body(Pack<T, V, 1>{}, begin);
    begin += kWidth;
  }
  if constexpr (kWidth > 1) for_halving_packs<T, N, Bytes / 2>(begin, end, body);
}

namespace shuffles {

constexpr int kLaneBytes = 16;  // x86 shuffles are cheapest within 16-byte lanes

// Within each lane, alternates the elements of the low (or high) halves of two vectors.
template <int Size, int Lane, bool High>
struct Interleave {
  static constexpr int source(int i) {
    return i % 2 * Size + i / Lane * Lane + i % Lane / 2 + (High ? Lane / 2 : 0);
  }
};

// Takes the even (or odd) blocks of two vectors in turn.
template <int Size, int Block, bool High>
struct SwapBlocks {
  static constexpr int source(int i) {
    return (i & Block ? Size + i - Block : i) + (High ? Block : 0);
  }
};

template <typename Pattern, typename V, int... I>
FH_INLINE V apply(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(I)...});
#endif
}

template <int Block, typename V, int Size>
FH_INLINE void swap_blocks(V (&rows)[Size]) {
  if constexpr (Block < Size) {
    constexpr std::make_integer_sequence<int, Size> indices;
    FH_UNROLL for (int i = 0; i < Size; ++i) {
      if (i & Block) continue;
      const V a = rows[i], b = rows[i + Block];
      rows[i] = apply<SwapBlocks<Size, Block, false>>(a, b, indices);
      rows[i + Block] = apply<SwapBlocks<Size, Block, true>>(a, b, indices);
    }
    swap_blocks<2 * Block>(rows);
  }
}

}  // namespace shuffles

// Transposes a square of registers in place. A single register is left as it is.
template <typename V, int Size>
FH_INLINE void transpose(V (&rows)[Size]) {
  if constexpr (Size > 1) {
    using namespace shuffles;
    constexpr int kLane = Size * kLaneBytes / sizeof(V);
    constexpr std::make_integer_sequence<int, Size> indices;
    FH_UNROLL for (int round = 1; round < kLane; round *= 2) {
      V mixed[Size];
      FH_UNROLL for (int i = 0; i < Size; i += 2) {
        const int first = i / kLane * kLane + i % kLane / 2;
        const V a = rows[first], b = rows[first + kLane / 2];
        mixed[i] = apply<Interleave<Size, kLane, false>>(a, b, indices);
        mixed[i + 1] = apply<Interleave<Size, kLane, true>>(a, b, indices);
      }
      FH_UNROLL for (int i = 0; i < Size; ++i) rows[i] = mixed[i];
    }
    swap_blocks<kLane>(rows);
  }
}

}  // namespace fastheads::cpu::FH_ISA
