// Pooling channels that are too few to fill a vector, such as mask targets. The lanes hold cells of
// a row while rows are summed, and then rows of bins while columns are.
#pragma once

#include "cpu/roi/planar.h"

namespace fastheads::cpu::FH_ISA {

// A map narrower than a vector repeats its last cell.
template <typename T, typename Element>
FH_INLINE Vec<T> load_cells(const Tensor& map, const Element* first) {
  if (is_planar<T>(map)) return load<Vec<T>>(first);
  Vec<T> cells{};
  FH_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    cells[i] = load<T>(first + lesser<Index>(i, map.size[3] - 1) * map.stride[3]);
  }
  return cells;
}

template <typename T>
FH_INLINE void add_to_cells(const Tensor& map, T* first, Vec<T> values) {
  if (is_planar<T>(map)) return store(first, load<Vec<T>>(first) + values);
  FH_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < map.size[3]) first[i * map.stride[3]] += values[i];
  }
}

template <typename Element, typename T>
void pool_narrow(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> pooled,
                 Line<T> line) {
  const int vectors = cover_columns(f, map.size[3], line.firsts);
  const Index bin_row = f.width * pooled.row_stride;
  for (Index c = 0; c < channels.size(); ++c) {
    const Element* origin = map.at<Element>(f.roi.image, channels.begin + c);
    for (int top = 0; top < f.height; top += kLanes<T>) {
      const int rows = lesser(kLanes<T>, f.height - top);
      for (int v = 0; v < vectors; ++v) {
        const Element* cells = origin + line.firsts[v] * map.stride[3];
        Vec<T> sums[kLanes<T>] = {};
        for (int row = 0; row < rows; ++row) {
          Vec<T> sum{};
          for (int i = f.rows.starts[top + row]; i < f.rows.starts[top + row + 1]; ++i) {
            sum += f.rows.weights[i] * load_cells<T>(map, cells + f.rows.cells[i] * map.stride[2]);
          }
          sums[row] = sum;
        }
        line.put(v, sums);
      }
      for (int column = 0; column < f.width; ++column) {
        const Vec<T> sum = line.sum_column(f, column, Pack<T, Vec<T>, 1>{}).parts[0];
        T* bins = pooled.at(Index(top) * f.width + column) + c;
        FH_UNROLL for (int row = 0; row < kLanes<T>; ++row) {
          if (row < rows) bins[row * bin_row] = sum[row];
        }
      }
    }
  }
}

template <typename T>
void scatter_narrow(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> grads,
                    Line<T> line) {
  const int vectors = cover_columns(f, map.size[3], line.firsts);
  const Index bin_row = f.width * grads.row_stride;
  line.clear(vectors, kLanes<T>);
  for (Index c = 0; c < channels.size(); ++c) {
    T* origin = map.at<T>(f.roi.image, channels.begin + c);
    for (int top = 0; top < f.height; top += kLanes<T>) {
      const int rows = lesser(kLanes<T>, f.height - top);
      for (int column = 0; column < f.width; ++column) {
        const T* bins = grads.at(Index(top) * f.width + column) + c;
        Pack<T, Vec<T>, 1> grad{};
        FH_UNROLL for (int row = 0; row < kLanes<T>; ++row) {
          grad.parts[0][row] = bins[lesser(row, rows - 1) * bin_row];
        }
        line.spread_column(f, column, grad);
      }
      for (int v = 0; v < vectors; ++v) {
        T* cells = origin + line.firsts[v] * map.stride[3];
        Vec<T> sums[kLanes<T>];
        line.take(v, sums);
        for (int row = 0; row < rows; ++row) {
          for (int i = f.rows.starts[top + row]; i < f.rows.starts[top + row + 1]; ++i) {
            add_to_cells<T>(map, cells + f.rows.cells[i] * map.stride[2],
                            f.rows.weights[i] * sums[row]);
          }
        }
      }
    }
  }
}

}  // namespace fastheads::cpu::FH_ISA
