// Pooling one RoI from one map, and the transpose of that, for every layout. Pooled values
// are [bin, channel] matrices whose first column is the first channel of the range.
#pragma once

#include "cpu/roi/narrow.h"

namespace fastheads::cpu::FH_ISA {

// Calls body(a pointer to the channels from `origin` on, weight) for each cell under a bin.
template <bool Adjacent, typename T, typename Element, typename Body>
FH_INLINE void for_bin_cells(const Footprint<T>& f, int bin_row, int bin_column, const Tensor& map,
                             Element* origin, Body&& body) {
  const int first = f.columns.starts[bin_column], last = f.columns.starts[bin_column + 1];
  for (int i = f.rows.starts[bin_row]; i < f.rows.starts[bin_row + 1]; ++i) {
    Element* row = origin + f.rows.cells[i] * map.stride[2];
    const T row_weight = f.rows.weights[i];
    for (int j = first; j < last; ++j) {
      Element* cell = row + f.columns.cells[j] * map.stride[3];
      if constexpr (Adjacent) {
        body(cell, row_weight * f.columns.weights[j]);
      } else {
        body(Strided<Element>{cell, map.stride[1]}, row_weight * f.columns.weights[j]);
      }
    }
  }
}

// Calls body(row, column, zeroed pack, channel), in the order that the map lies in memory.
// `Adjacent` says that its channels have a stride of one.
template <bool Adjacent, typename T, typename Body>
FH_INLINE void for_bins_and_packs(const Footprint<T>& f, Index channels, Body&& body) {
  const auto for_bins = [&](auto&& visit) FH_INLINE_LAMBDA {
    for (int row = 0; row < f.height; ++row) {
      for (int column = 0; column < f.width; ++column) visit(row, column);
    }
  };
  if constexpr (Adjacent) {
    for_bins([&](int row, int column) FH_INLINE_LAMBDA {
      for_halving_packs<T, 8>(
          0, channels, [&](auto zero, Index c) FH_INLINE_LAMBDA { body(row, column, zero, c); });
    });
  } else {
    for_packs<T>(0, channels, [&](auto zero, Index c) FH_INLINE_LAMBDA {
      for_bins([&](int row, int column) FH_INLINE_LAMBDA { body(row, column, zero, c); });
    });
  }
}

// A few samples in each of a few planes would otherwise wait for their cache misses one by one.
template <typename T, typename Element>
FH_INLINE void prefetch_rows(const Footprint<T>& f, const Tensor& map, const Element* origin,
                             Index channels) {
  if (f.columns.starts[f.width] == 0) return;
  origin += f.columns.cells[0] * map.stride[3];
  for (Index c = 0; c < channels; ++c, origin += map.stride[1]) {
    for (int i = 0; i < f.rows.starts[f.height]; ++i)
      __builtin_prefetch(origin + f.rows.cells[i] * map.stride[2]);
  }
}

template <bool Adjacent, typename Element, typename T>
void pool_across_channels(const Footprint<T> f, const Tensor map, Range channels,
                          Matrix<T> pooled) {
  Element* origin = map.at<Element>(f.roi.image, channels.begin);
  if (!Adjacent && channels.size() < kLanes<T>) prefetch_rows(f, map, origin, channels.size());
  const auto pool_bin = [&](int row, int column, auto sum, Index c) FH_INLINE_LAMBDA {
    for_bin_cells<Adjacent>(f, row, column, map, origin + c * (Adjacent ? 1 : map.stride[1]),
                            [&](auto cell, T weight) FH_INLINE_LAMBDA { sum.add(weight, cell); });
    sum.write(pooled.at(Index(row) * f.width + column) + c);
  };
  for_bins_and_packs<Adjacent>(f, channels.size(), pool_bin);
}

template <bool Adjacent, typename T>
void scatter_across_channels(const Footprint<T> f, const Tensor map, Range channels,
                             Matrix<T> grads) {
  T* origin = map.at<T>(f.roi.image, channels.begin);
  const auto scatter_bin = [&](int row, int column, auto grad, Index c) FH_INLINE_LAMBDA {
    grad.read(grads.at(Index(row) * f.width + column) + c);
    for_bin_cells<Adjacent>(f, row, column, map, origin + c * (Adjacent ? 1 : map.stride[1]),
                            [&](auto cell, T weight)
                                FH_INLINE_LAMBDA { grad.add_to(cell, weight); });
  };
  for_bins_and_packs<Adjacent>(f, channels.size(), scatter_bin);
}

// Whether `channels`, fewer than a vector, take fewer steps in the narrow kernels. Those work on
// whole vectors of a row, which is wasted on a RoI that has few samples far apart.
template <typename T>
bool suits_narrow(const Footprint<T>& f, const Tensor& map, Index channels) {
  const Index rows = f.rows.starts[f.height], columns = f.columns.starts[f.width];
  if (rows == 0 || columns == 0) return false;
  const Index span = std::abs(f.columns.cells[columns - 1] - f.columns.cells[0]);
  const Index vectors = lesser(columns, span / kLanes<T> + 1),
              load = is_planar<T>(map) ? 1 : kLanes<T>;
  const Index narrow =
      vectors * rows * load + round_up(f.height, kLanes<T>) * (4 * vectors + f.width);
  const Index across = rows * columns + 4 * Index(f.height) * f.width;
  return channels * narrow <
         2 * across * (map.stride[1] == 1 ? __builtin_popcountll(channels) : channels);
}

enum class Lanes { kNarrow, kPlanar, kAcross };

// Calls body(what the lanes hold, part) for the whole vectors of `channels`, and for the rest.
template <typename T, typename Body>
FH_INLINE void for_channel_parts(const Footprint<T>& f, const Tensor& map, Range channels,
                                 Body&& body) {
  const Lanes wide = is_planar<T>(map) ? Lanes::kPlanar : Lanes::kAcross;
  const Index rest = channels.size() % kLanes<T>, split = channels.end - rest;
  if (rest == 0 || (wide == Lanes::kAcross && map.size[1] >= kLanes<T>))
    return body(wide, channels);
  if (split > channels.begin) body(wide, Range{channels.begin, split});
  body(suits_narrow(f, map, rest) ? Lanes::kNarrow : Lanes::kAcross, Range{split, channels.end});
}

template <typename T>
void pool_roi(const Footprint<T>& f, const Tensor& map, Range channels, Matrix<T> pooled,
              Line<T> line) {
  with_element<T>(map, [&](auto element) {
    using Element = decltype(element);
    for_channel_parts(f, map, channels, [&](Lanes lanes, Range part) {
      const Matrix<T> target = pooled.from(0, part.begin - channels.begin);
      if (lanes == Lanes::kNarrow) return pool_narrow<Element>(f, map, part, target, line);
      if (lanes == Lanes::kPlanar) return pool_planar<Element>(f, map, part, target, line);
      map.stride[1] == 1 ? pool_across_channels<true, Element>(f, map, part, target)
                         : pool_across_channels<false, Element>(f, map, part, target);
    });
  });
}

template <typename T>
void scatter_roi(const Footprint<T>& f, const Tensor& map, Range channels, Matrix<T> grads,
                 Line<T> line) {
  for_channel_parts(f, map, channels, [&](Lanes lanes, Range part) {
    const Matrix<T> source = grads.from(0, part.begin - channels.begin);
    if (lanes == Lanes::kNarrow) return scatter_narrow(f, map, part, source, line);
    if (lanes == Lanes::kPlanar) return scatter_planar(f, map, part, source, line);
    map.stride[1] == 1 ? scatter_across_channels<true>(f, map, part, source)
                       : scatter_across_channels<false>(f, map, part, source);
  });
}

}  // namespace fastheads::cpu::FH_ISA
