// Pooling from maps whose rows are contiguous: a bin's rows are summed in vectors along x, and
// then, after a transpose, its columns in vectors of channels.
#pragma once

#include "common/roi_geometry.h"
#include "cpu/product/feature_map.h"
#include "cpu/simd/elements.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
struct Footprint {
  Index index;  // of the RoI in the call
  Roi roi;
  int height, width;  // in bins
  AxisWeights<T> rows, columns;
};

template <typename T>
FH_INLINE bool is_planar(const Tensor& map) {
  return map.stride[3] == 1 && map.size[3] >= kLanes<T>;
}

// The first cells of vectors that cover the footprint's columns and stay inside the map's rows.
template <typename T>
int cover_columns(const Footprint<T>& f, Index map_width, int* firsts) {
  const int last_first = int(greater<Index>(map_width - kLanes<T>, 0));
  int count = 0;
  for (int j = 0; j < f.columns.starts[f.width]; ++j) {
    const int cell = f.columns.cells[j];
    // Cells rise, or for an inverted box fall bin by bin, so recent vectors are the likely ones.
    bool covered = false;
    for (int k = count - 1; k >= 0 && !covered; --k) {
      covered = unsigned(cell - firsts[k]) < unsigned(kLanes<T>);
    }
    if (!covered) firsts[count++] = lesser(cell, last_first);
  }
  return count;
}

// Scratch between the two sums: [cell of a map's row, plane], for one plane or a vector of them.
template <typename T>
struct Line {
  T* values;
  int* firsts;  // from cover_columns

  // `planes` holds each plane's cells from firsts[vector] on.
  template <int Planes>
  FH_INLINE void put(int vector, Vec<T> (&planes)[Planes]) const {
    transpose(planes);
    T* target = values + Index(firsts[vector]) * Planes;
    FH_UNROLL for (int k = 0; k < Planes; ++k) store(target + k * kLanes<T>, planes[k]);
  }

  // Clearing as it is read keeps overlapping vectors from adding a cell twice.
  template <int Planes>
  FH_INLINE void take(int vector, Vec<T> (&planes)[Planes]) const {
    T* source = values + Index(firsts[vector]) * Planes;
    FH_UNROLL for (int k = 0; k < Planes; ++k) {
      planes[k] = load<Vec<T>>(source + k * kLanes<T>);
      store(source + k * kLanes<T>, Vec<T>{});
    }
    transpose(planes);
  }

  FH_INLINE void clear(int vectors, int planes) const {
    for (int v = 0; v < vectors; ++v) {
      std::fill_n(values + Index(firsts[v]) * planes, planes * kLanes<T>, T(0));
    }
  }

  template <typename Planes>
  FH_INLINE Planes sum_column(const Footprint<T>& f, int column, Planes sum) const {
    for (int j = f.columns.starts[column]; j < f.columns.starts[column + 1]; ++j) {
      sum.add(f.columns.weights[j], values + Index(f.columns.cells[j]) * Planes::kWidth);
    }
    return sum;
  }

  template <typename Planes>
  FH_INLINE void spread_column(const Footprint<T>& f, int column, Planes grad) const {
    for (int j = f.columns.starts[column]; j < f.columns.starts[column + 1]; ++j) {
      grad.add_to(values + Index(f.columns.cells[j]) * Planes::kWidth, f.columns.weights[j]);
    }
  }
};

// Here and in scatter_planar, `channels` fill whole vectors.
template <typename Element, typename T>
void pool_planar(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> pooled,
                 Line<T> line) {
  const int vectors = cover_columns(f, map.size[3], line.firsts);
  constexpr int kPlanes = kLanes<T>;
  for (Index c = 0; c < channels.size(); c += kPlanes) {
    const Element* origin = map.at<Element>(f.roi.image, channels.begin + c);
    for (int row = 0; row < f.height; ++row) {
      for (int v = 0; v < vectors; ++v) {
        Vec<T> sums[kPlanes] = {};
        for (int i = f.rows.starts[row]; i < f.rows.starts[row + 1]; ++i) {
          const Element* cells = origin + f.rows.cells[i] * map.stride[2] + line.firsts[v];
          FH_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
            sums[plane] += f.rows.weights[i] * load<Vec<T>>(cells + plane * map.stride[1]);
          }
        }
        line.put(v, sums);
      }
      for (int column = 0; column < f.width; ++column) {
        line.sum_column(f, column, Pack<T, Vec<T>, 1>{})
            .write(pooled.at(Index(row) * f.width + column) + c);
      }
    }
  }
}

template <typename T>
void scatter_planar(const Footprint<T> f, const Tensor map, Range channels, Matrix<T> grads,
                    Line<T> line) {
  const int vectors = cover_columns(f, map.size[3], line.firsts);
  constexpr int kPlanes = kLanes<T>;
  for (Index c = 0; c < channels.size(); c += kPlanes) {
    T* origin = map.at<T>(f.roi.image, channels.begin + c);
    line.clear(vectors, kPlanes);
    for (int row = 0; row < f.height; ++row) {
      for (int column = 0; column < f.width; ++column) {
        Pack<T, Vec<T>, 1> grad;
        grad.read(grads.at(Index(row) * f.width + column) + c);
        line.spread_column(f, column, grad);
      }
      for (int v = 0; v < vectors; ++v) {
        Vec<T> sums[kPlanes];
        line.take(v, sums);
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
  }
}

}  // namespace fastheads::cpu::FH_ISA
