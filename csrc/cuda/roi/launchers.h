// The RoI kernels. `pooled` and its gradient are [RoI, C, bin row, bin column], with a row for each
// of `call.rois`.
#pragma once

#include "cuda/transpose.h"

namespace fastheads::cuda {

// With fewer channels than this, threads go across cells or bins, and any layout suits them.
constexpr int kFewChannels = 8;

// Whether `pool` is fastest if the maps are copied into pixels first.
bool pools_from_pixels(const RoiCall& call);

// Applies the call's gate. `pooled` is contiguous or pixels. Its rows for invalid RoIs, and any
// rows past the last RoI, are NaN, or zeros if they are `for_gradient`.
void pool(const RoiCall& call, const Tensor& pooled, bool for_gradient, Stream stream);

// What `unpool` needs of the RoIs, in scratch memory.
struct RoiLists {
  Tensor extents, patches, image_ends, crowded;

  static Index bytes_per_roi(const RoiCall& call);
  void reserve(Workspace& workspace, const RoiCall& call, Index rois, const RoiCall& grads);
};

// Fills `lists`, and runs `transposes` to pixels in the same launch.
void list_rois(const RoiCall& call, const RoiLists& lists, const Transposes& transposes,
               Stream stream);

// Writes the maps that `grads` defines, or adds to them. Unless the channels are few, those and
// `pooled_grads` are pixels.
void unpool(const RoiCall& call, const RoiLists& lists, const Tensor& pooled_grads,
            const RoiCall& grads, bool accumulate, Stream stream);

// Each RoI's share of the gate's gradient, from ungated pixels `pooled`, which it gates if asked.
// `shares` is [RoI, C], and `images` gets each RoI's image, or -1.
void share_gate_grad(const RoiCall& call, const Tensor& pooled, const Tensor& pooled_grads,
                     bool apply_gate, const Tensor& shares, const Tensor& images, Stream stream);
void sum_gate_grad(const Tensor& shares, const Tensor& images, const Tensor& grad_gate,
                   Stream stream);

}  // namespace fastheads::cuda
