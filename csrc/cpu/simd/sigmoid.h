// The sigmoid of a vector.
#pragma once

#include <cmath>

#include "cpu/simd/elements.h"

namespace fastheads::cpu::FH_ISA {

// exp(x) = 2^n exp(r), with |r| <= ln(2) / 2. It saturates rather than overflowing; NaN stays NaN.
FH_INLINE Vec<float> exponential(Vec<float> x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec<float> most = Vec<float>{} + 60;
  x = x < -most ? -most : x > most ? most : x;
  const Vec<float> shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec<float> r = x - n * 0x1.63p-1f + n * 2.12194440e-4f;  // ln(2) in two parts
  Vec<float> series{};
  FH_UNROLL for (float factorial : {5040.f, 720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) {
    series = series * r + 1 / factorial;
  }
  return series * bit_cast<Vec<float>>((bit_cast<Vec<std::uint32_t>>(shifted) + 127) << 23);
}

FH_INLINE Vec<double> exponential(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

template <typename V>
FH_INLINE V sigmoid(V logit) {
  return 1 / (1 + exponential(-logit));
}

}  // namespace fastheads::cpu::FH_ISA
