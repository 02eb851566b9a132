// The CUDA kernels' launchers. Each enqueues on the given stream and returns without waiting.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace fastheads::cuda {

struct Stream {
  int device;
  std::uintptr_t handle;
};

// Where a scatter adds. Without a scale, `values` is float32 or float64. With one it is int64, in
// units of 1 / scale, which makes the sum independent of its order; see backends/sums.py.
struct Sums {
  Tensor values, scale;
};

// Deformable sampling works between two tensors, each with its channels contiguous:
//   cells [N * H * W, tap, channel] and rows [position, group, tap, channel of the group].
// The rows start at position `first`. A tap stride of 0 in `cells` makes every tap read the same
// map, and one in `rows` sums over the taps.

// With `nan_as_zero`, a NaN offset gives a zero sample, as the gradients need.
void deform_sample(const DeformCall& call, int task, Index first, const Tensor& cells,
                   const Tensor& rows, bool nan_as_zero, Stream stream);
void deform_coordinate_grads(const DeformCall& call, int task, Index first, const Tensor& cells,
                             const Tensor& row_grads, const Tensor& grad_offset,
                             const Tensor& grad_mask, Stream stream);
void deform_scatter(const DeformCall& call, int task, Index first, const Sums& cell_grads,
                    const Tensor& row_grads, Stream stream);

// The columns of RoiPlan::headers. Sources and targets are element offsets of the RoI's image and
// level from the first level's features and from the first target.
enum RoiHeader { kValid, kImage, kWidth, kSource, kTarget, kScatters, kHeaderSize };

// Every RoI's AxisWeights, a row each: those of its rows, and then those of its columns. The starts
// of both count from the beginning of the RoI's row of `cells` and `weights`.
struct RoiPlan {
  Tensor headers, starts, cells, weights;
};

// The features, and the targets that are defined, are dense, channels-last and 16-byte aligned.
void roi_plan(const RoiCall& call, const RoiCall& targets, const RoiPlan& plan, Stream stream);

// `pooled` and `pooled_grads` are [RoI, channel, bin], from RoI `first` on.
void roi_pool(const RoiCall& call, const RoiPlan& plan, Index first, const Tensor& pooled,
              Stream stream);

// Fills those that are defined of: `sums`, which is the first target; `gate_rows`, each RoI's part
// of the gate's gradient; and a channels-last `pooled`, with zeros for an invalid RoI.
void roi_backward(const RoiCall& call, const RoiPlan& plan, Index first, const Tensor& pooled_grads,
                  const Sums& sums, const Tensor& gate_rows, const Tensor& pooled, Stream stream);
void roi_sum_gate_rows(const RoiPlan& plan, const Tensor& gate_rows, const Tensor& grad_gate,
                       Stream stream);

}  // namespace fastheads::cuda
