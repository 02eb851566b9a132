// The operands of each op family; fastheads/calls.py describes them. A backward kernel gets a
// second struct of the same type, holding the gradients to fill and leaving the rest undefined.
#pragma once

#include "common/tensor.h"

namespace fastheads {

constexpr int kMaxTasks = 2;
constexpr int kMaxLevels = 8;

struct DeformCall {
  Tensor input, weight, bias;
  int tasks;
  Tensor offsets[kMaxTasks], masks[kMaxTasks];
  int stride[2], padding[2], dilation[2];
};

struct RoiCall {
  int level_count;
  Tensor features[kMaxLevels];
  double scales[kMaxLevels];
  Tensor rois, levels, gate;
  int output_size[2];
  int sampling_ratio;
  bool aligned;
  Tensor weight, bias;
  int stride, padding;
};

struct GatedPointwiseCall {
  Tensor x, w1, b1, eca, w2, b2, counts;
  int pool_dim;
};

}  // namespace fastheads
