#pragma once

#include <cmath>
#include <cstdint>

struct __half {
  std::uint16_t bits = 0;

  __half() = default;
  explicit __half(float value) {
    const float size = std::fabs(value);
    if (!(size < 65520.0f)) {
      bits = size != size ? 0x7fff : 0x7c00;
    } else {
      const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
      bits = std::uint16_t(((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent)));
    }
    if (std::signbit(value)) bits |= 0x8000;
  }
  explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? std::ldexp(float(fraction), -24)
                                       : std::ldexp(float(fraction + 1024), exponent - 25);
    return bits & 0x8000 ? -size : size;
  }
};
