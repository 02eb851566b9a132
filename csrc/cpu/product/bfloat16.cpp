// One instruction multiplies pairs of bfloat16 values that are neighbours along the sum. So a block
// of b is rounded into such pairs once, and then 12 rows of a at a time, which meet all its panels.
#include "cpu/product/bfloat16.h"

#include <immintrin.h>

#include <utility>

namespace fastheads::cpu::avx512_bf16 {
namespace {

constexpr int kRows = 12, kPanel = 32;  // 24 of the 32 registers hold sums
constexpr int kMostPairs = 160, kMostPanels = 8;

using PairedRows = std::uint32_t[kRows][kMostPairs];
using PairedLine = __m512i[2];  // two rows of a panel

FH_INLINE __m512i rounded(__m512 low, __m512 high) {
  return __m512i(_mm512_cvtne2ps_pbh(high, low));
}

void pair_panel(const float* b, Index stride, Index depth, PairedLine* panel) {
  const __m512i interleave =
      _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                       21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  for (Index k = 0; k < depth; k += 2, b += 2 * stride) {
    for (int half = 0; half < 2; ++half) {
      const __m512 odd =
          k + 1 < depth ? _mm512_loadu_ps(b + stride + 16 * half) : _mm512_setzero_ps();
      panel[k / 2][half] =
          _mm512_permutexvar_epi16(interleave, rounded(_mm512_loadu_ps(b + 16 * half), odd));
    }
  }
}

void pair_rows(const float* a, Index stride, int rows, int depth, PairedRows& paired) {
  const int whole = depth / 32 * 32;
  const std::uint32_t rest = (1u << (depth - whole)) - 1;
  for (int row = 0; row < rows; ++row, a += stride) {
    for (int k = 0; k < whole; k += 32) {
      _mm512_store_si512(paired[row] + k / 2,
                         rounded(_mm512_loadu_ps(a + k), _mm512_loadu_ps(a + k + 16)));
    }
    if (!rest) continue;
    _mm512_store_si512(paired[row] + whole / 2,
                       rounded(_mm512_maskz_loadu_ps(__mmask16(rest), a + whole),
                               _mm512_maskz_loadu_ps(__mmask16(rest >> 16), a + whole + 16)));
  }
}

// While it multiplies, it prefetches `ahead_rows` rows of the next block of a.
template <int Rows>
void multiply_block(int pairs, const PairedRows& a, const PairedLine* b, float* c, Index c_stride,
                    bool add, const float* ahead, Index ahead_stride, int ahead_rows) {
  __m512 sums[Rows][2];
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    sums[row][0] = sums[row][1] = _mm512_setzero_ps();
    __builtin_prefetch(c + row * c_stride, 1), __builtin_prefetch(c + row * c_stride + 16, 1);
  }
  for (int k = 0; k < pairs; ++k) {
    if (k % 8 < ahead_rows) __builtin_prefetch(ahead + k % 8 * ahead_stride + k / 8 * 16, 0, 2);
    const __m512bh left = __m512bh(b[k][0]), right = __m512bh(b[k][1]);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const __m512bh pair = __m512bh(_mm512_set1_epi32(int(a[row][k])));
      sums[row][0] = _mm512_dpbf16_ps(sums[row][0], pair, left);
      sums[row][1] = _mm512_dpbf16_ps(sums[row][1], pair, right);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) {
    float* target = c + i / 2 * c_stride + i % 2 * 16;
    _mm512_storeu_ps(target,
                     add ? _mm512_loadu_ps(target) + sums[i / 2][i % 2] : sums[i / 2][i % 2]);
  }
}

template <int... Rows>
auto block_for(int rows, std::integer_sequence<int, Rows...>) {
  static constexpr decltype(&multiply_block<1>) kBlocks[] = {multiply_block<Rows + 1>...};
  return kBlocks[rows - 1];
}

}  // namespace

void pair_in_place(float* panel, Index depth) {
  pair_panel(panel, kPanel, depth, reinterpret_cast<PairedLine*>(panel));
}

void multiply_in_bfloat16(const BFloat16Product& p) {
  alignas(64) PairedRows a;
  PairedLine scratch[kMostPanels][kMostPairs];
  const PairedLine* b[kMostPanels];
  const Index step = round_up(ceil_div(p.depth, ceil_div(p.depth, 2 * kMostPairs)), 32);
  for (Index k = 0; k < p.depth; k += step) {
    const int depth = int(lesser(step, p.depth - k));
    for (Index first = 0; first * kPanel < p.columns; first += kMostPanels) {
      const int panels = int(lesser<Index>(kMostPanels, ceil_div(p.columns, kPanel) - first));
      for (int panel = 0; panel < panels; ++panel) {
        const float* source = p.b + (first + panel) * p.b_panel_stride + k * p.b_stride;
        if (!p.is_b_paired) pair_panel(source, p.b_stride, depth, scratch[panel]);
        b[panel] = p.is_b_paired ? reinterpret_cast<const PairedLine*>(source) : scratch[panel];
      }
      for (Index row = 0; row < p.rows; row += kRows) {
        const int rows = int(lesser<Index>(kRows, p.rows - row));
        const auto block = block_for(rows, std::make_integer_sequence<int, kRows>());
        pair_rows(p.a + row * p.a_stride + k, p.a_stride, rows, depth, a);
        for (int panel = 0; panel < panels; ++panel) {
          const Index ahead = lesser(row + kRows + 6 * panel, p.rows);
          block((depth + 1) / 2, a, b[panel],
                p.c + (first + panel) * p.c_panel_stride + row * p.c_stride, p.c_stride,
                p.add || k > 0, p.a + lesser(ahead, p.rows - 1) * p.a_stride + k, p.a_stride,
                panel < 2 ? int(lesser<Index>(6, p.rows - ahead)) : 0);
        }
      }
    }
  }
}

}  // namespace fastheads::cpu::avx512_bf16
