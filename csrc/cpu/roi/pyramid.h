// The RoIs of one call over its pyramid: their checks, their order, their footprints, the gate, and
// the gradients of the maps.
#pragma once

#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cpu/roi/pooling.h"

namespace fastheads::cpu::FH_ISA {

inline bool is_outside(RoiStatus status) {
  return status == RoiStatus::kBadImage || status == RoiStatus::kBadLevel;
}

inline void refuse_if_outside(const RoiCall& call, RoiStatus status, Index index) {
  if (!is_outside(status)) return;
  const std::string place = "[" + std::to_string(index) + "]";
  throw std::runtime_error(status == RoiStatus::kBadImage
                               ? "rois" + place + " has an image index outside the batch of " +
                                     std::to_string(call.features[0].size[0])
                               : "levels" + place + " is outside the pyramid of " +
                                     std::to_string(call.level_count) + " levels");
}

template <typename T>
class Pyramid {
 public:
  const RoiCall& call;
  const Index count, channels, bins;

  // `reads_maps` is false for a backward pass that only writes to them.
  Pyramid(const RoiCall& call, Context& context, bool reads_maps)
      : call(call),
        count(call.rois.size[0]),
        channels(call.features[0].size[1]),
        bins(Index(call.output_size[0]) * call.output_size[1]) {
    sort_rois(context);
    Index sides[2] = {0, 0};
    for (int level = 0; level < call.level_count; ++level) {
      const Tensor& map = call.features[level];
      maps_[level] =
          reads_maps && is_worth_transposing(map, level) ? to_channels_last<T>(map, context) : map;
      for (int axis : {0, 1}) sides[axis] = greater(sides[axis], map.size[2 + axis]);
    }
    for (int axis : {0, 1}) {
      const Index capacity = axis_capacity(sides[axis], call.output_size[axis]);
      starts_[axis] = context.take_per_thread<int>(call.output_size[axis] + 1);
      cells_[axis] = context.take_per_thread<int>(capacity);
      weights_[axis] = context.take_per_thread<T>(capacity);
    }
    line_values_ = context.take_per_thread<T>(greater<Index>(sides[1], kLanes<T>) * kLanes<T>);
    line_firsts_ = context.take_per_thread<int>(sides[1]);
  }

  // Whether a channels-last copy of a level's map, or of its gradient, costs less than it saves.
  bool is_worth_transposing(const Tensor& map, int level) const {
    const bool is_strided = !is_planar<T>(map) && map.stride[1] != 1;
    const bool is_half = map.dtype == DType::kFloat16 || map.dtype == DType::kBFloat16;
    return is_strided && !is_half && channels >= kLanes<T> &&
           pixel_count(map) < 4 * rois_on_[level] * bins;
  }

  // RoIs are visited by rank: map by map, and down each map, so that neighbours share the cache.
  Index index(Index rank) const { return ranks_[rank].index; }
  Index map_of(Index rank) const { return ranks_[rank].map; }

  // The footprint lives in the thread's scratch, until its next call.
  Footprint<T> trace(Index rank, int thread) const {
    const Roi roi = read_roi(call, index(rank));
    AxisWeights<T> axes[2];
    for (int axis : {0, 1}) {
      axes[axis] = {starts_[axis][thread], cells_[axis][thread], weights_[axis][thread]};
      weigh_axis(roi.axes[axis], call.output_size[axis], int(maps_[roi.level].size[2 + axis]),
                 axes[axis]);
    }
    return {index(rank), roi, call.output_size[0], call.output_size[1], axes[0], axes[1]};
  }

  // Without the gate. A RoI that is not finite pools zeros.
  void pool(const Footprint<T>& f, Range range, Matrix<T> pooled, int thread) const {
    pool_roi(f, maps_[f.roi.level], range, pooled, line(thread));
  }

  // The gate's rows are contiguous.
  void apply_gate(const Footprint<T>& f, Range range, Matrix<T> values) const {
    if (!call.gate || f.roi.status != RoiStatus::kValid) return;
    for_halving_packs<T, 1>(0, range.size(), [&](auto pack, Index c) FH_INLINE_LAMBDA {
      using V = typename decltype(pack)::Part;
      const V gate = load<V>(call.gate.at<T>(f.roi.image) + range.begin + c);
      for (Index bin = 0; bin < bins; ++bin) {
        store(values.at(bin) + c, gate * load<V>(values.at(bin) + c));
      }
    });
  }

  // What a forward pass pools.
  void pool_gated(const Footprint<T>& f, Range range, Matrix<T> pooled, int thread) const {
    pool(f, range, pooled, thread);
    apply_gate(f, range, pooled);
  }

  Line<T> line(int thread) const { return {line_values_[thread], line_firsts_[thread]}; }

 private:
  struct Rank {
    Index map, place, index;
  };

  void sort_rois(Context& context) {
    constexpr double kRowsTogether = 16;
    constexpr Index kCachedValues = 1 << 16;  // on a smaller map, the order makes no difference
    const Index maps = call.features[0].size[0] * call.level_count;
    Rank* const given = context.take<Rank>(count);
    Index* const ends = context.take<Index>(maps + 1);
    std::fill_n(ends, maps + 1, 0);
    for (Index i = 0; i < count; ++i) {
      const Roi roi = read_roi(call, i);
      refuse_if_outside(call, roi.status, i);
      const auto centre = [&](int axis) {
        const RoiAxis& a = roi.axes[axis];
        return lesser(0x1p31, greater(0.0, a.start + a.bin * call.output_size[axis] / 2));
      };
      const Index map = roi.image * call.level_count + roi.level;
      given[i] = {map, (Index(centre(0) / kRowsTogether) << 32) + Index(centre(1)), i};
      ++ends[map + 1], ++rois_on_[roi.level];
    }
    std::partial_sum(ends, ends + maps, ends);
    ranks_ = context.take<Rank>(count);
    for (Index i = 0; i < count; ++i) ranks_[ends[given[i].map]++] = given[i];
    for (Index map = 0; map < maps; ++map) {
      const Tensor& level = call.features[map % call.level_count];
      if (channels < 16 || channels * level.size[2] * level.size[3] < kCachedValues) continue;
      std::sort(ranks_ + (map ? ends[map - 1] : 0), ranks_ + ends[map], [](Rank a, Rank b) {
        return std::tie(a.place, a.index) < std::tie(b.place, b.index);
      });
    }
  }

  Rank* ranks_;
  Index rois_on_[kMaxLevels] = {};
  Tensor maps_[kMaxLevels];
  PerThread<int> starts_[2], cells_[2], line_firsts_;
  PerThread<T> weights_[2], line_values_;
};

template <typename T>
void fill_nan(T* data, Index count) {
  std::fill_n(data, count, std::numeric_limits<T>::quiet_NaN());
}

// The gradients of the maps and of the gate. Those of the maps are dense.
template <typename T>
class PyramidGradients {
 public:
  PyramidGradients(const Pyramid<T>& pyramid, const RoiCall& grads, Context& context)
      : pyramid_(pyramid), grads_(grads), context_(context) {
    for (int level = 0; level < pyramid.call.level_count; ++level) {
      const Tensor& grad = grads.features[level];
      if (!grad) continue;
      maps_[level] =
          pyramid.is_worth_transposing(grad, level) ? channels_last_like<T>(grad, context) : grad;
      fill_zero<T>(maps_[level], context);
      wants_maps_ = true;
    }
    if (grads.gate) gate_rows_ = context.take<T>(pyramid.count * pyramid.channels);
  }

  bool wants_maps() const { return wants_maps_; }

  // `pooled` is before the gate, and `grads` after it.
  void record_gate_grad(const Footprint<T>& f, Range range, Matrix<T> pooled,
                        Matrix<T> grads) const {
    T* row = gate_rows_ + f.index * pyramid_.channels + range.begin;
    for_halving_packs<T, 1>(0, range.size(), [&](auto sum, Index c) FH_INLINE_LAMBDA {
      using V = typename decltype(sum)::Part;
      for (Index bin = 0; bin < pyramid_.bins; ++bin) {
        sum.parts[0] += load<V>(pooled.at(bin) + c) * load<V>(grads.at(bin) + c);
      }
      sum.write(row + c);
    });
  }

  // Only one thread at a time may hold a given map and channel.
  void scatter(const Footprint<T>& f, Range range, Matrix<T> grads, int thread) const {
    const Tensor& map = maps_[f.roi.level];
    if (map) scatter_roi(f, map, range, grads, pyramid_.line(thread));
  }

  void finish() const {
    for (int level = 0; level < pyramid_.call.level_count; ++level) {
      if (maps_[level]) from_channels_last<T>(maps_[level], grads_.features[level], context_);
    }
    if (!grads_.gate) return;
    std::fill_n(grads_.gate.at<T>(), grads_.gate.size[0] * pyramid_.channels, T(0));
    for (Index i = 0; i < pyramid_.count; ++i) {
      const Roi roi = read_roi(pyramid_.call, i);
      if (roi.status != RoiStatus::kValid) continue;
      T* total = grads_.gate.at<T>(roi.image);
      for (Index c = 0; c < pyramid_.channels; ++c)
        total[c] += gate_rows_[i * pyramid_.channels + c];
    }
  }

 private:
  const Pyramid<T>& pyramid_;
  const RoiCall& grads_;
  Context& context_;
  Tensor maps_[kMaxLevels];
  bool wants_maps_ = false;
  T* gate_rows_ = nullptr;
};

}  // namespace fastheads::cpu::FH_ISA
