// Strided matrices and copies between their layouts.
#pragma once

#include <algorithm>

#include "cpu/simd/vectors.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
struct Matrix {
  T* data;
  Index row_stride, column_stride = 1;

  FH_INLINE T* at(Index row, Index column = 0) const {
    return data + row * row_stride + column * column_stride;
  }
  FH_INLINE Matrix from(Index row, Index column = 0) const {
    return {at(row, column), row_stride, column_stride};
  }
  FH_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Inline, since rows are often too short to repay a call to memcpy.
template <typename T>
FH_INLINE void copy_row(Index count, const T* source, T* target) {
  for_halving_packs<T, 2>(0, count, [&](auto pack, Index i) FH_INLINE_LAMBDA {
    pack.read(source + i);
    pack.write(target + i);
  });
}

// For rows and columns of at least 16 bytes, contiguous in source's rows and in target's columns.
template <typename T, int Bytes = kVectorBytes>
void copy_transposing(Index rows, Index columns, Matrix<T> source, Matrix<T> target) {
  using V = typename VectorOf<T, Bytes>::type;
  constexpr int kSide = Bytes / sizeof(T);
  if constexpr (Bytes > shuffles::kLaneBytes) {
    if (lesser(rows, columns) < kSide)
      return copy_transposing<T, Bytes / 2>(rows, columns, source, target);
  }
  const auto copy_square = [&](Index i, Index j) FH_INLINE_LAMBDA {
    // The last square overlaps the one before it rather than running past the edge.
    const Index row = lesser(i, rows - kSide), column = lesser(j, columns - kSide);
    const T* from = source.data + row * source.row_stride + column;
    T* to = target.data + column * target.column_stride + row;
    V square[kSide];
    FH_UNROLL for (int k = 0; k < kSide; ++k) square[k] = load<V>(from + k * source.row_stride);
    transpose(square);
    FH_UNROLL for (int k = 0; k < kSide; ++k) store(to + k * target.column_stride, square[k]);
  };
  // The side with the longer stride is the one further from the cache, so it is walked in order.
  if (source.row_stride > target.column_stride) {
    for (Index i = 0; i < rows; i += kSide) {
      for (Index j = 0; j < columns; j += kSide) copy_square(i, j);
    }
  } else {
    for (Index j = 0; j < columns; j += kSide) {
      for (Index i = 0; i < rows; i += kSide) copy_square(i, j);
    }
  }
}

template <typename T>
void copy_matrix(Index rows, Index columns, Matrix<T> source, Matrix<T> target) {
  if (columns == 1) source.column_stride = target.column_stride = 0;  // it says nothing of layout
  if (source.row_stride == 1 && rows > 1 && (source.column_stride != 1 || rows > columns)) {
    std::swap(rows, columns);
    source = source.transposed();
    target = target.transposed();
  }
  if (source.column_stride == 1 && target.column_stride == 1) {
    for (Index row = 0; row < rows; ++row) copy_row(columns, source.at(row), target.at(row));
  } else if (source.column_stride == 1 && target.row_stride == 1 &&
             lesser(rows, columns) * Index(sizeof(T)) >= shuffles::kLaneBytes) {
    copy_transposing(rows, columns, source, target);
  } else if (columns < kLanes<T> && columns < rows) {
    for (Index column = 0; column < columns; ++column) {
      for (Index row = 0; row < rows; ++row) *target.at(row, column) = *source.at(row, column);
    }
  } else {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) {
        *target.at(row, column) = *source.at(row, column);
      }
    }
  }
}

template <typename T>
void fill_matrix(Index rows, Index columns, T value, Matrix<T> target) {
  for (Index row = 0; columns > 0 && row < rows; ++row) std::fill_n(target.at(row), columns, value);
}

}  // namespace fastheads::cpu::FH_ISA
