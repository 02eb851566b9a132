// Loading and storing vectors in tensors that are not runs of the compute type: half precision, or
// strided.
#pragma once

#include "cpu/simd/vectors.h"

namespace fastheads::cpu::FH_ISA {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

template <typename To, typename From>
FH_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// One 32-bit lane for each float of V.
template <typename V>
FH_INLINE auto load_bits(const std::uint16_t* source) {
  if constexpr (std::is_same_v<V, float>) {
    return std::uint32_t(*source);
  } else {
    using Narrow = typename VectorOf<std::uint16_t, sizeof(V) / 2>::type;
    using Wide = typename VectorOf<std::uint32_t, sizeof(V)>::type;
    return __builtin_convertvector(load<Narrow>(source), Wide);
  }
}

template <typename V>
FH_INLINE V load(const BFloat16* source) {
  return bit_cast<V>(load_bits<V>(&source->bits) << 16);
}

template <typename V>
FH_INLINE V load(const Float16* source) {
  const auto half = load_bits<V>(&source->bits), magnitude = (half & 0x7fff) << 13;
  // Multiplying moves the exponent's bias from 15 to 127, and normalises subnormals.
  const auto finite = bit_cast<decltype(+half)>(bit_cast<V>(magnitude) * 0x1p112f);
  const auto bits = (half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite;
  return bit_cast<V>(bits | (half & 0x8000) << 16);
}

template <typename Bits>
FH_INLINE void store_bits(std::uint16_t* target, Bits bits) {
  if constexpr (std::is_arithmetic_v<Bits>) {
    *target = std::uint16_t(bits);
  } else {
    using Narrow = typename VectorOf<std::uint16_t, sizeof(Bits) / 2>::type;
    store(target, __builtin_convertvector(bits, Narrow));
  }
}

// Both round to the nearest, and ties to even.
template <typename V>
FH_INLINE void store(BFloat16* target, V value) {
  const auto bits = bit_cast<decltype(load_bits<V>(nullptr))>(value);
  const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(&target->bits, value == value ? rounded : bits >> 16 | 0x40);
}

template <typename V>
FH_INLINE void store(Float16* target, V value) {
  using Bits = decltype(load_bits<V>(nullptr));
  const Bits bits = bit_cast<Bits>(value), magnitude = bits & 0x7fffffff;
  const V size = bit_cast<V>(magnitude);
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last bit of a float32 from 0.5 to 1 is worth that of a float16 subnormal.
  const Bits subnormal = bit_cast<Bits>(size + 0.5f) - 0x3f000000;
  const Bits beyond = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : beyond;
  store_bits(&target->bits, half | (bits >> 16 & 0x8000));
}

// Like a pointer, to elements that lie `stride` apart.
template <typename Element>
struct Strided {
  Element* data;
  Index stride;

  FH_INLINE Strided operator+(Index count) const { return {data + count * stride, stride}; }
};

template <typename V, typename Element>
FH_INLINE V load(Strided<Element> source) {
  if constexpr (std::is_arithmetic_v<V>) {
    return load<V>(source.data);
  } else {
    V value{};
    using T = std::decay_t<decltype(value[0])>;
    FH_UNROLL for (int i = 0; i < kLanes<T>; ++i) value[i] = load<T>((source + i).data);
    return value;
  }
}

template <typename V, typename T>
FH_INLINE void store(Strided<T> target, V value) {
  if constexpr (std::is_same_v<V, T>) {
    *target.data = value;
  } else {
    FH_UNROLL for (int i = 0; i < kLanes<T>; ++i) target.data[i * target.stride] = value[i];
  }
}

// Calls body(an element of `tensor`), for a kernel that computes in T.
template <typename T, typename Body>
FH_INLINE void with_element(const Tensor& tensor, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (tensor.dtype == DType::kBFloat16) return body(BFloat16{});
    if (tensor.dtype == DType::kFloat16) return body(Float16{});
  }
  body(T{});
}

}  // namespace fastheads::cpu::FH_ISA
