// pooled[r, c, i, j] = gate[image, c] * sum over y, x of row weight[r, i, y] * column weight[r, j,
// x]
//                      * map[image, c, y, x]
//
// A RoI's "footprint" holds those weights, summed over each bin's samples, so that a cell under a
// bin is read once. Forward, the threads share out the RoIs. Backward, a thread owns some channels
// of one map, and adds its RoIs in order.
#pragma once

#include <vector>

#include "cpu/roi/pyramid.h"
#include "cpu/simd/conversions.h"

namespace fastheads::cpu::FH_ISA {

inline double pooling_operations(const RoiCall& call) {
  constexpr double kPerValue = 16, kPerRoi = 4096;
  const double bins = double(call.output_size[0]) * call.output_size[1];
  return call.rois.size[0] * (bins * call.features[0].size[1] * kPerValue + kPerRoi);
}

// As many channels as keep one RoI's pooled values in L2.
template <typename T>
Index pooled_channels(const Pyramid<T>& pyramid) {
  return lesser(pyramid.channels, round_up(ceil_div(16384, pyramid.bins), 8 * kLanes<T>));
}

// Writes runs of a contiguous output. If it is narrower than T, a run goes through L1 on its way.
template <typename T>
class OutputRuns {
 public:
  OutputRuns(const Tensor& output, Index longest, Context& context)
      : output_(output),
        is_half_(output.dtype == DType::kFloat16 || output.dtype == DType::kBFloat16),
        scratch_(context.take_per_thread<T>(is_half_ ? longest : 0)) {}

  // `fill` gets the place for `count` values, which go to the output from its element `first` on.
  template <typename Fill>
  FH_INLINE void write(Index first, Index count, int thread, Fill&& fill) const {
    fill(is_half_ ? scratch_[thread] : output_.at<T>() + first);
    if (is_half_) Conversions<T>::narrow(scratch_[thread], count, output_, first);
  }

 private:
  const Tensor& output_;
  const bool is_half_;
  const PerThread<T> scratch_;
};

// The output is contiguous.
template <typename T>
void roi_align_forward(const RoiCall& call, const Tensor& output, Context& context) {
  context.limit_threads(pooling_operations(call));
  const Pyramid<T> pyramid(call, context, true);
  const Index block = pooled_channels(pyramid);
  const auto scratch = context.take_per_thread<T>(pyramid.bins * block);
  const OutputRuns<T> runs(output, pyramid.bins * block, context);
  const Index piece = context.even_piece(pyramid.count, 1, 32);
  context.parallel_ranges(pyramid.count, piece, [&](Index begin, Index end, int thread) {
    const Matrix<T> pooled{scratch[thread], block};
    for (Index rank = begin; rank < end; ++rank) {
      const Footprint<T> f = pyramid.trace(rank, thread);
      for_groups({0, pyramid.channels}, block, [&](Index, Range channels) {
        const Index first = (f.index * pyramid.channels + channels.begin) * pyramid.bins;
        const Index count = channels.size() * pyramid.bins;
        runs.write(first, count, thread, [&](T* target) FH_INLINE_LAMBDA {
          if (f.roi.status != RoiStatus::kValid) return fill_nan(target, count);
          pyramid.pool_gated(f, channels, pooled, thread);
          copy_matrix(pyramid.bins, channels.size(), pooled, Matrix<T>{target, 1, pyramid.bins});
        });
      });
    }
  });
}

template <typename T>
void roi_align_backward(const RoiCall& call, const Tensor& grad_output, const RoiCall& grads,
                        Context& context) {
  context.limit_threads(pooling_operations(call) + element_count(call.features[0]));
  const Pyramid<T> pyramid(call, context, bool(grads.gate));
  const PyramidGradients<T> gradients(pyramid, grads, context);

  // An item owns some channels of one map of one image.
  std::vector<Range> maps;
  for (Index rank = 0; rank < pyramid.count; ++rank) {
    if (rank == 0 || pyramid.map_of(rank) != pyramid.map_of(rank - 1)) maps.push_back({rank, rank});
    ++maps.back().end;
  }
  const Index block = context.even_piece(pyramid.channels, 2 * kLanes<T>, pooled_channels(pyramid));
  const Index blocks = ceil_div(pyramid.channels, block), stride = lesser(block, pyramid.channels);
  const auto grad_scratch = context.take_per_thread<T>(pyramid.bins * stride);
  const auto pooled_scratch = context.take_per_thread<T>(grads.gate ? pyramid.bins * stride : 0);

  context.parallel_for(Index(maps.size()) * blocks, [&](Index item, int thread) {
    const Index first = item % blocks * block;
    const Range channels{first, lesser(first + block, pyramid.channels)},
        ranks = maps[item / blocks];
    const Tensor source = narrow_channels<T>(grad_output, first, channels.size());
    const Matrix<T> grad{grad_scratch[thread], stride}, pooled{pooled_scratch[thread], stride};
    for (Index rank = ranks.begin; rank < ranks.end; ++rank) {
      const Footprint<T> f = pyramid.trace(rank, thread);
      read_pixels(source, f.index * pyramid.bins, (f.index + 1) * pyramid.bins, grad);
      if (grads.gate) {
        pyramid.pool(f, channels, pooled, thread);
        gradients.record_gate_grad(f, channels, pooled, grad);
      }
      pyramid.apply_gate(f, channels, grad);
      gradients.scatter(f, channels, grad, thread);
    }
  });
  gradients.finish();
}

}  // namespace fastheads::cpu::FH_ISA
