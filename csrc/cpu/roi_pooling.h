// Pooling one RoI from one map, and the transpose of that, for both memory formats. Pooled values
// are [bin, channel] matrices whose first column is the first channel of the range.
#pragma once

#include "common/roi_geometry.h"
#include "cpu/feature_map.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
struct Footprint {
  Index index;  // of the RoI in the call
  Roi roi;
  int height, width;  // in bins
  AxisWeights<T> rows, columns;
};

// Whether a map is read in vectors along its rows. Any other must be channels-last.
template <typename T>
bool is_planar(const Tensor& map) {
  return map.stride[3] == 1 && map.size[3] >= kLanes<T>;
}

template <typename T, typename Body>
FH_INLINE void for_bin_cells(const Footprint<T>& f, int bin_row, int bin_column, const Tensor& map,
                             T* origin, Body&& body) {
  const int first = f.columns.starts[bin_column], last = f.columns.starts[bin_column + 1];
  for (int i = f.rows.starts[bin_row]; i < f.rows.starts[bin_row + 1]; ++i) {
    T* row = origin + f.rows.cells[i] * map.stride[2];
    const T row_weight = f.rows.weights[i];
    for (int j = first; j < last; ++j) {
      body(row + f.columns.cells[j] * map.stride[3], row_weight * f.columns.weights[j]);
    }
  }
}

template <typename T>
void pool_channels_last(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> pooled) {
  T* origin = map.at<T>(f.roi.image, channels.begin);
  for (int row = 0; row < f.height; ++row) {
    for (int column = 0; column < f.width; ++column) {
      T* bin = pooled.at(Index(row) * f.width + column);
      for_packs<T, 8>(0, channels.size(), [&](auto sum, Index c) FH_INLINE_LAMBDA {
        for_bin_cells(f, row, column, map, origin + c,
                      [&](T* cell, T weight) FH_INLINE_LAMBDA { sum.add(weight, cell); });
        sum.write(bin + c);
      });
    }
  }
}

template <typename T>
void scatter_channels_last(const Footprint<T> f, const Tensor map, Range channels,
                           Matrix<T> grads) {
  T* origin = map.at<T>(f.roi.image, channels.begin);
  for (int row = 0; row < f.height; ++row) {
    for (int column = 0; column < f.width; ++column) {
      const T* bin = grads.at(Index(row) * f.width + column);
      for_packs<T, 8>(0, channels.size(), [&](auto grad, Index c) FH_INLINE_LAMBDA {
        grad.read(bin + c);
        for_bin_cells(f, row, column, map, origin + c,
                      [&](T* cell, T weight) FH_INLINE_LAMBDA { grad.add_to(cell, weight); });
      });
    }
  }
}

// The first cells of vectors that cover the footprint's columns and stay inside the map's rows.
template <typename T>
int cover_columns(const Footprint<T>& f, Index map_width, int* firsts) {
  int count = 0;
  for (int j = 0; j < f.columns.starts[f.width]; ++j) {
    const int cell = f.columns.cells[j];
    bool covered = false;
    // Cells rise, or for an inverted box fall bin by bin, so only recent vectors can hold this one.
    for (int k = count - 1; k >= 0 && !covered; --k) {
      covered = unsigned(cell - firsts[k]) < unsigned(kLanes<T>);
    }
    if (!covered) firsts[count++] = int(lesser<Index>(cell, map_width - kLanes<T>));
  }
  return count;
}

// Scratch for the planar kernels: one row of a map for a vector of channels, and its cover.
template <typename T>
struct Line {
  T* values;
  int* firsts;
};

// Sums a bin's rows in vectors along x, then transposes, and sums its columns across channels.
template <typename T>
void pool_planar(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> pooled,
                 Line<T> line) {
  const int vectors = cover_columns(f, map.size[3], line.firsts);
  for_packs<T>(0, channels.size(), [&](auto zero, Index c) {
    constexpr int kPlanes = decltype(zero)::kWidth;
    const T* origin = map.at<T>(f.roi.image, channels.begin + c);
    for (int row = 0; row < f.height; ++row) {
      for (int v = 0; v < vectors; ++v) {
        Vec<T> sums[kPlanes] = {};
        for (int i = f.rows.starts[row]; i < f.rows.starts[row + 1]; ++i) {
          const T* cells = origin + f.rows.cells[i] * map.stride[2] + line.firsts[v];
          FH_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
            sums[plane] += f.rows.weights[i] * load<Vec<T>>(cells + plane * map.stride[1]);
          }
        }
        transpose(sums);
        T* values = line.values + Index(line.firsts[v]) * kPlanes;
        FH_UNROLL for (int k = 0; k < kPlanes; ++k) store(values + k * kLanes<T>, sums[k]);
      }
      for (int column = 0; column < f.width; ++column) {
        auto sum = zero;
        for (int j = f.columns.starts[column]; j < f.columns.starts[column + 1]; ++j) {
          sum.add(f.columns.weights[j], line.values + Index(f.columns.cells[j]) * kPlanes);
        }
        sum.write(pooled.at(Index(row) * f.width + column) + c);
      }
    }
  });
}

template <typename T>
void scatter_planar(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> grads,
                    Line<T> line) {
  const int vectors = cover_columns(f, map.size[3], line.firsts);
  for_packs<T>(0, channels.size(), [&](auto grad, Index c) {
    constexpr int kPlanes = decltype(grad)::kWidth;
    T* origin = map.at<T>(f.roi.image, channels.begin + c);
    for (int v = 0; v < vectors; ++v) {
      std::fill_n(line.values + Index(line.firsts[v]) * kPlanes, kPlanes * kLanes<T>, T(0));
    }
    for (int row = 0; row < f.height; ++row) {
      for (int column = 0; column < f.width; ++column) {
        grad.read(grads.at(Index(row) * f.width + column) + c);
        for (int j = f.columns.starts[column]; j < f.columns.starts[column + 1]; ++j) {
          grad.add_to(line.values + Index(f.columns.cells[j]) * kPlanes, f.columns.weights[j]);
        }
      }
      for (int v = 0; v < vectors; ++v) {
        // Clearing as it is read keeps overlapping vectors from adding a cell twice.
        Vec<T> sums[kPlanes];
        T* values = line.values + Index(line.firsts[v]) * kPlanes;
        FH_UNROLL for (int k = 0; k < kPlanes; ++k) {
          sums[k] = load<Vec<T>>(values + k * kLanes<T>);
          store(values + k * kLanes<T>, Vec<T>{});
        }
        transpose(sums);
        for (int i = f.rows.starts[row]; i < f.rows.starts[row + 1]; ++i) {
          T* cells = origin + f.rows.cells[i] * map.stride[2] + line.firsts[v];
          const T weight = f.rows.weights[i];
          FH_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
            T* target = cells + plane * map.stride[1];
            store(target, load<Vec<T>>(target) + weight * sums[plane]);
          }
        }
      }
    }
  });
}

}  // namespace fastheads::cpu::FH_ISA
