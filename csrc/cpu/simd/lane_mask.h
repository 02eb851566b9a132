// Sums that take place only in the lanes where a comparison holds.
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "cpu/simd/vectors.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
using LaneCounts = decltype(Vec<T>{} > Vec<T>{});

// The lanes where value > edge. Without mask registers, they are a factor of 1 among factors of 0.
template <typename T>
class LaneMask {
 public:
  FH_INLINE LaneMask(Vec<T> value, T edge)
      : bits_(value > edge), factor_(bits_ ? Vec<T>{} + 1 : Vec<T>{}) {}

  FH_INLINE void add(Vec<T>& sum, Vec<T> term) const { sum += factor_ * term; }
  // The same, on the units that multiply. `one` is a 1 that the compiler cannot see.
  FH_INLINE void add(Vec<T>& sum, Vec<T> term, Vec<T> /*one*/) const { add(sum, term); }
  FH_INLINE void add_product(Vec<T>& sum, Vec<T> a, Vec<T> b) const { add(sum, a * b); }
  FH_INLINE void count(LaneCounts<T>& counts) const { counts -= bits_; }

 private:
  LaneCounts<T> bits_;
  Vec<T> factor_;
};

#ifdef __AVX512F__
// GCC makes a blend, not a masked operation, of the same thing in vector types.
template <>
class LaneMask<float> {
 public:
  using V = Vec<float>;

  FH_INLINE LaneMask(V value, float edge)
      : bits_(_mm512_cmp_ps_mask(value, _mm512_set1_ps(edge), _CMP_GT_OQ)) {}

  FH_INLINE void add(V& sum, V term) const { sum = _mm512_mask_add_ps(sum, bits_, sum, term); }
  FH_INLINE void add(V& sum, V term, V one) const { add_product(sum, term, one); }
  FH_INLINE void add_product(V& sum, V a, V b) const {
    sum = _mm512_mask3_fmadd_ps(a, b, sum, bits_);
  }
  FH_INLINE void count(LaneCounts<float>& counts) const {
    const __m512i before = __m512i(counts);
    counts = LaneCounts<float>(_mm512_mask_add_epi32(before, bits_, before, _mm512_set1_epi32(1)));
  }

 private:
  __mmask16 bits_;
};
#endif

}  // namespace fastheads::cpu::FH_ISA
