// The matrix product inside the fused kernels. It multiplies tiles where the sampling code left
// them, in cache and already in panels, and sums in an order that no thread count changes.
#pragma once

#include "cpu/context.h"
#include "cpu/product/bfloat16.h"
#include "cpu/product/matrix.h"

namespace fastheads::cpu::FH_ISA {

// 6 rows of 2 vectors: 12 accumulators, 2 loads and a broadcast fill AVX2's 16 registers.
constexpr int kProductRows = 6;
template <typename T>
constexpr Index kPanel = 2 * kLanes<T>;

// A matrix cut into panels of kPanel columns. The last panel is padded to the full width.
template <typename T>
struct Panels {
  T* data;
  Index row_stride, panel_stride;
  bool is_paired = false;  // see `for_many_products`

  // Each panel stored whole, one after another: the fastest layout for the right operand.
  static Panels packed(T* data, Index rows) { return {data, kPanel<T>, rows * kPanel<T>}; }
  static Panels row_major(T* data, Index row_stride) { return {data, row_stride, kPanel<T>}; }

  // `column` is a multiple of kPanel.
  FH_INLINE Panels from(Index row, Index column = 0) const {
    return {data + row * row_stride + column / kPanel<T> * panel_stride, row_stride, panel_stride,
            is_paired};
  }
  FH_INLINE Matrix<T> panel(Index column) const { return {from(0, column).data, row_stride}; }
};

template <typename T>
void copy_to_panels(Index rows, Index columns, Matrix<T> source, Panels<T> target) {
  for (Index column = 0; column < columns; column += kPanel<T>) {
    const Index width = lesser(kPanel<T>, columns - column);
    copy_matrix(rows, width, source.from(0, column), target.panel(column));
    fill_matrix(rows, kPanel<T> - width, T(0), target.panel(column).from(0, width));
  }
}

template <typename T>
constexpr bool kMayRound = std::is_same_v<T, float> && kVectorBytes == 64;

// Readies packed panels to be the right operand of many products, each of which starts at a
// multiple of `row_unit` rows. For bfloat16 products, that rounds them once.
template <typename T>
Panels<T> for_many_products(const Context& context, Panels<T> packed, Index rows, Index columns,
                            Index row_unit) {
  if constexpr (kMayRound<T>) {
    if (context.multiplies_in_bfloat16() && row_unit % 2 == 0) {
      context.parallel_ranges(columns, kPanel<T>, [&](Index column, Index, int) {
        avx512_bf16::pair_in_place(packed.from(0, column).data, rows);
      });
      return {packed.data, packed.row_stride / 2, packed.panel_stride, true};
    }
  }
  return packed;
}

template <typename T, int Rows>
__attribute__((noinline)) void multiply_block(Index depth, const T* a, Index a_stride, const T* b,
                                              Index b_stride, T* c, Index c_stride, bool add) {
  using Row = Pack<T, Vec<T>, 2>;
  Row sums[Rows] = {};
  FH_UNROLL for (int row = 0; row < Rows; ++row) __builtin_prefetch(c + row * c_stride, 1);
  _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k, b += b_stride) {
    FH_UNROLL for (int row = 0; row < Rows; ++row) sums[row].add(a[row * a_stride + k], b);
  }
  FH_UNROLL for (int row = 0; row < Rows; ++row) {
    add ? sums[row].add_to(c + row * c_stride, 1) : sums[row].write(c + row * c_stride);
  }
}

// c = a b, or c += a b. The rows of `a` are contiguous.
template <typename T>
void multiply(const Context& context, Index rows, Index columns, Index depth, Matrix<T> a,
              Panels<T> b, Panels<T> c, bool add) {
  if constexpr (kMayRound<T>) {
    if (context.multiplies_in_bfloat16()) {
      return avx512_bf16::multiply_in_bfloat16({rows, columns, depth, a.data, a.row_stride, b.data,
                                                b.row_stride, b.panel_stride, c.data, c.row_stride,
                                                c.panel_stride, add, b.is_paired});
    }
  }
  static constexpr decltype(&multiply_block<T, 1>) kBlocks[kProductRows] = {
      multiply_block<T, 1>, multiply_block<T, 2>, multiply_block<T, 3>,
      multiply_block<T, 4>, multiply_block<T, 5>, multiply_block<T, 6>};
  constexpr Index kMostDepth = 320;  // a panel this deep stays in L1
  const Index step = depth <= kMostDepth ? depth : ceil_div(depth, ceil_div(depth, kMostDepth));
  for (Index k = 0; k < depth; k += step) {
    const auto block = [&](Index row, Index column) FH_INLINE_LAMBDA {
      kBlocks[lesser<Index>(kProductRows, rows - row) - 1](
          lesser(step, depth - k), a.at(row) + k, a.row_stride, b.from(k, column).data,
          b.row_stride, c.from(row, column).data, c.row_stride, add || k > 0);
    };
    // The larger operand streams past once while the smaller one stays in L2.
    if (rows > columns) {
      for (Index row = 0; row < rows; row += kProductRows) {
        for (Index column = 0; column < columns; column += kPanel<T>) block(row, column);
      }
    } else {
      for (Index column = 0; column < columns; column += kPanel<T>) {
        for (Index row = 0; row < rows; row += kProductRows) block(row, column);
      }
    }
  }
}

constexpr int kDotRows = 3;

// c[i][j] += the dot product of a's row i and b's row j. Those rows are contiguous, and b has few.
template <typename T>
void add_dot_products(Index rows, Index columns, Index depth, Matrix<T> a, Matrix<T> b,
                      Matrix<T> c) {
  constexpr int kColumns = 4;
  const Index step = round_up(32768 / columns, kLanes<T>);  // that much of b stays in L2
  for (Index first = 0; first < depth; first += step) {
    for (Index row = 0; row < rows; row += kDotRows) {
      for (Index column = 0; column < columns; column += kColumns) {
        // Past an edge, the last row is repeated and its products are dropped.
        const T *left[kDotRows], *right[kColumns];
        FH_UNROLL for (int i = 0; i < kDotRows; ++i) left[i] = a.at(lesser(row + i, rows - 1));
        FH_UNROLL for (int j = 0; j < kColumns; ++j) right[j] =
            b.at(lesser(column + j, columns - 1));
        Vec<T> sums[kDotRows * kColumns] = {};
        const Index last = lesser(first + step, depth), whole = last - last % kLanes<T>;
        for (Index k = first; k < whole; k += kLanes<T>) {
          FH_UNROLL for (int n = 0; n < kDotRows * kColumns; ++n) {
            sums[n] += load<Vec<T>>(left[n % kDotRows] + k) * load<Vec<T>>(right[n / kDotRows] + k);
          }
        }
        FH_UNROLL for (int n = 0; n < kDotRows * kColumns; ++n) {
          const int i = n % kDotRows, j = n / kDotRows;
          if (row + i >= rows || column + j >= columns) continue;
          T total = sum_lanes<T>(sums[n]);
          for (Index k = whole; k < last; ++k) total += left[i][k] * right[j][k];
          *c.at(row + i, column + j) += total;
        }
      }
    }
  }
}

}  // namespace fastheads::cpu::FH_ISA
