// The operands of each op family; fastheads/families describes them. A backward kernel gets a
// second struct of the same type, holding the gradients to fill and leaving the rest undefined.
//
// `read` names each field as Python does. Reading a list gives its length.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace fastheads {

constexpr int kMaxTasks = 2;
constexpr int kMaxLevels = 8;

struct DeformCall {
  static constexpr const char* kFamily = "deform";
  static constexpr bool kIsDifferentiable = true;

  Tensor input, weight, bias;
  int tasks;
  Tensor offsets[kMaxTasks], masks[kMaxTasks];
  int stride[2], padding[2], dilation[2];
  bool flat_at_minus_one;

  template <typename Reader>
  void read(Reader& field) {
    field("input", input), field("weight", weight), field("bias", bias);
    tasks = field("offsets", offsets), field("masks", masks);
    field("stride", stride), field("padding", padding), field("dilation", dilation);
    field("flat_at_minus_one", flat_at_minus_one);
  }
};

struct RoiCall {
  static constexpr const char* kFamily = "roi";
  static constexpr bool kIsDifferentiable = true;

  int level_count;
  Tensor features[kMaxLevels];
  double scales[kMaxLevels];
  Tensor rois, levels, gate;
  int output_size[2];
  int sampling_ratio;
  bool aligned;
  Tensor weight, bias;
  int stride, padding;

  template <typename Reader>
  void read(Reader& field) {
    level_count = field("features", features), field("scales", scales);
    field("rois", rois), field("levels", levels), field("gate", gate);
    field("output_size", output_size), field("sampling_ratio", sampling_ratio);
    field("aligned", aligned), field("weight", weight), field("bias", bias);
    field("stride", stride), field("padding", padding);
  }
};

struct GatedPointwiseCall {
  static constexpr const char* kFamily = "gated_pointwise";
  static constexpr bool kIsDifferentiable = true;

  Tensor x, w1, b1, eca, w2, b2, counts;
  int pool_dim;

  template <typename Reader>
  void read(Reader& field) {
    field("x", x), field("w1", w1), field("b1", b1), field("eca", eca), field("w2", w2);
    field("b2", b2), field("counts", counts), field("pool_dim", pool_dim);
  }
};

struct NmsCall {
  static constexpr const char* kFamily = "suppression";
  static constexpr bool kIsDifferentiable = false;

  Tensor boxes, scores, labels;
  double iou_threshold;

  template <typename Reader>
  void read(Reader& field) {
    field("boxes", boxes), field("scores", scores), field("labels", labels);
    field("iou_threshold", iou_threshold);
  }

  // Rounded down, so that an IoU in T is over this exactly if it is over the threshold.
  template <typename T>
  T threshold_as() const {
    const T nearest = T(iou_threshold);
    return nearest > iou_threshold ? std::nextafter(nearest, T(-HUGE_VAL)) : nearest;
  }
};

// Makes a List of every family's call.
template <template <typename...> class List>
using AllCalls = List<DeformCall, RoiCall, GatedPointwiseCall, NmsCall>;

}  // namespace fastheads
