// RoIAlign over a pyramid, with the optional gate.
#pragma once

#include <vector>

#include "cpu/roi/pyramid.h"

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

// The output is contiguous.
template <typename T>
void roi_align_forward(const RoiCall& call, const Tensor& output, Context& context) {
  context.limit_threads(pooling_operations(call));
  const Pyramid<T> pyramid(call, context, true);
  const Index block = pooled_channels(pyramid);
  const auto scratch = context.take_per_thread<T>(pyramid.bins * block);
  const Index piece = context.even_piece(pyramid.count, 1, 32);
  context.parallel_ranges(pyramid.count, piece, [&](Index begin, Index end, int thread) {
    const Matrix<T> pooled{scratch[thread], block};
    for (Index rank = begin; rank < end; ++rank) {
      const Footprint<T> f = pyramid.trace(rank, thread);
      if (f.roi.status != RoiStatus::kValid) {
        fill_nan(output.at<T>(f.index), pyramid.channels * pyramid.bins);
        continue;
      }
      for_groups({0, pyramid.channels}, block, [&](Index, Range channels) {
        pyramid.pool_gated(f, channels, pooled, thread);
        copy_matrix(pyramid.bins, channels.size(), pooled,
                    Matrix<T>{output.at<T>(f.index, channels.begin), 1, pyramid.bins});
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
