// RoIAlign where a RoI has only a few samples in a few channels: each output is the mean of its
// bin's bilinear samples, taken one by one. Ordering the RoIs and summing their weights for each
// cell, as the other kernels do, would cost more than that. The threads share out the RoIs;
// backward, whose sums need one order, has one thread.
#pragma once

#include <atomic>

#include "cpu/roi/align.h"

namespace fastheads::cpu::FH_ISA {

constexpr int kMostPoints = 64;  // samples in a RoI

inline bool suits_points(const RoiCall& call) {
  if (call.weight || call.gate) return false;
  const Tensor& map = call.features[0];
  const double bins = double(call.output_size[0]) * call.output_size[1];
  // The other kernels win once they have a few vectors of work for each RoI.
  const bool fills_vectors = map.stride[1] == 1 && map.size[1] >= 8;
  const double most =
      lesser<double>(kMostPoints, (fills_vectors ? 32.0 : 256.0) / map.size[1]) / bins;
  if (call.sampling_ratio > 0) return double(call.sampling_ratio) * call.sampling_ratio <= most;
  for (Index i = 0; most >= 1 && i < call.rois.size[0]; ++i) {
    const Roi roi = read_roi(call, i);
    if (greater(roi.axes[0].grid, 1.0) * greater(roi.axes[1].grid, 1.0) > most) return false;
  }
  return most >= 1;
}

// Calls body(bin, its corners' offsets in their plane, their weights) for each sample that counts.
// A corner with no weight is its neighbour again, so that nothing beyond the sample is touched.
template <typename T, typename Body>
FH_INLINE void for_points(const RoiCall& call, const Roi& roi, const Tensor& map, Body&& body) {
  struct Point {
    Index low, high;
    T low_weight, high_weight;
    int bin;
  };
  Point points[2][kMostPoints];
  int counts[2] = {0, 0};
  FH_UNROLL for (int axis = 0; axis < 2; ++axis) {
    const RoiAxis& along = roi.axes[axis];
    const int size = int(map.size[2 + axis]), grid = int(along.grid);
    const Index stride = map.stride[2 + axis];
    const double step = along.bin / along.grid;
    const T share = 1 / T(grid);
    for (int bin = 0, i = 0; bin < call.output_size[axis]; ++bin) {
      for (; i < (bin + 1) * grid; ++i) {
        const double position = along.start + (i + 0.5) * step;
        if (!counts_on_axis(position, size)) continue;
        const auto [low, fraction] = clamp_to_axis(position, size);
        points[axis][counts[axis]++] = {low * stride, (low + int(fraction > 0)) * stride,
                                        share * T(1 - fraction), share * T(fraction), bin};
      }
    }
  }
  for (const Point* y = points[0]; y < points[0] + counts[0]; ++y) {
    for (const Point* x = points[1]; x < points[1] + counts[1]; ++x) {
      const Index cells[4] = {y->low + x->low, y->low + x->high, y->high + x->low,
                              y->high + x->high};
      const T weights[4] = {y->low_weight * x->low_weight, y->low_weight * x->high_weight,
                            y->high_weight * x->low_weight, y->high_weight * x->high_weight};
      body(y->bin * call.output_size[1] + x->bin, cells, weights);
    }
  }
}

template <typename T>
void pool_points(const RoiCall& call, const Tensor& output, Context& context) {
  constexpr Index kPiece = 256;
  const Index count = output.size[0], channels = output.size[1],
              bins = output.size[2] * output.size[3];
  context.limit_threads(50.0 * count * (2 + channels * bins));
  const OutputRuns<T> runs(output, kPiece * channels * bins, context);
  std::atomic<bool> has_stray = false;
  context.parallel_ranges(count, kPiece, [&](Index begin, Index end, int thread) {
    const Index values = (end - begin) * channels * bins;
    runs.write(begin * channels * bins, values, thread, [&](T* pooled) {
      std::fill_n(pooled, values, T(0));
      for (Index i = begin; i < end; ++i, pooled += channels * bins) {
        const Roi roi = read_roi(call, i);
        if (is_outside(roi.status)) has_stray = true;
        if (roi.status != RoiStatus::kValid) {
          fill_nan(pooled, channels * bins);
          continue;
        }
        const Tensor& map = call.features[roi.level];
        with_element<T>(map, [&](auto element) FH_INLINE_LAMBDA {
          const auto* image = map.at<decltype(element)>(roi.image);
          for_points<T>(call, roi, map,
                        [&](Index bin, const auto& cells, const auto& weights) FH_INLINE_LAMBDA {
                          for (Index c = 0; c < channels; ++c) {
                            const auto term = [&](int k) FH_INLINE_LAMBDA {
                              return weights[k] * load<T>(image + c * map.stride[1] + cells[k]);
                            };
                            pooled[c * bins + bin] += (term(0) + term(1)) + (term(2) + term(3));
                          }
                        });
        });
      }
    });
  });
  for (Index i = 0; has_stray && i < count; ++i)
    refuse_if_outside(call, read_roi(call, i).status, i);
}

template <typename T>
void scatter_points(const RoiCall& call, const Tensor& grad_output, const RoiCall& grads,
                    Context& context) {
  for (const Tensor& map : grads.features) {
    if (map) fill_zero<T>(map, context);
  }
  const Index channels = grad_output.size[1], bins = grad_output.size[2] * grad_output.size[3];
  Index places[kMostPoints];
  for (Index bin = 0; bin < bins; ++bin) {
    places[bin] = bin / grad_output.size[3] * grad_output.stride[2] +
                  bin % grad_output.size[3] * grad_output.stride[3];
  }
  for (Index i = 0; i < grad_output.size[0]; ++i) {
    const Roi roi = read_roi(call, i);
    const Tensor& map = grads.features[roi.level];
    if (roi.status != RoiStatus::kValid || !map) continue;
    T* image = map.at<T>(roi.image);
    const T* incoming = grad_output.at<T>(i);
    for_points<T>(call, roi, map,
                  [&](Index bin, const auto& cells, const auto& weights) FH_INLINE_LAMBDA {
                    for (Index c = 0; c < channels; ++c) {
                      const T grad = incoming[places[bin] + c * grad_output.stride[1]];
                      FH_UNROLL for (int k = 0; k < 4; ++k) image[c * map.stride[1] + cells[k]] +=
                          weights[k] * grad;
                    }
                  });
  }
}

}  // namespace fastheads::cpu::FH_ISA
