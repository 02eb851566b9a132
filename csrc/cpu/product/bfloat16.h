// The matrix product with its factors rounded to bfloat16 and its sums in float32, for processors
// with AVX512-BF16. Those do twice as many of these multiplications as of float32 ones.
#pragma once

#include "common/tensor.h"

namespace fastheads::cpu::avx512_bf16 {

// The operands of product.h's `multiply`, with panels of 32 columns.
struct BFloat16Product {
  Index rows, columns, depth;
  const float* a;
  Index a_stride;
  const float* b;
  Index b_stride, b_panel_stride;
  float* c;
  Index c_stride, c_panel_stride;
  bool add, is_b_paired;
};

void multiply_in_bfloat16(const BFloat16Product& product);

// Rounds a packed panel of b ahead of its products, into the first half of its own memory.
void pair_in_place(float* panel, Index depth);

}  // namespace fastheads::cpu::avx512_bf16
