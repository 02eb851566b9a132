// RoIAlign, the gate and SR: chooses the kernel for a call.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels.h"
#include "cpu/roi/align.h"
#include "cpu/roi/points.h"
#include "cpu/roi/sr_backward.h"
#include "cpu/roi/sr_forward.h"

namespace fastheads::cpu::FH_ISA {

inline auto floats_of(RoiCall& call) {
  std::array<Tensor*, kMaxLevels + 4> tensors{};
  auto next = tensors.begin();
  for (Tensor& map : call.features) *next++ = &map;
  for (Tensor* other : {&call.rois, &call.gate, &call.weight, &call.bias}) *next++ = other;
  return tensors;
}

// Pooling widens what it reads, which costs less than a copy if the RoIs cover little of the map,
// or if it is channels-last bfloat16.
inline bool is_read_in_place(const RoiCall& call, const Tensor* operand) {
  const Index bins = call.rois.size[0] * call.output_size[0] * call.output_size[1];
  const auto is_it = [&](const Tensor& map) { return &map == operand; };
  return std::any_of(call.features, call.features + kMaxLevels, is_it) &&
         (pixel_count(*operand) > bins ||
          (operand->dtype == DType::kBFloat16 && operand->stride[1] == 1));
}

inline bool writes_any_dtype(const RoiCall&, const Tensor&) { return true; }

template <typename T>
void forward_in(const RoiCall& call, const Tensors& outputs, Context& context) {
  if (suits_points(call)) return pool_points<T>(call, outputs[0], context);
  call.weight ? RoiSrForward<T>(call, outputs[0], context).run()
              : roi_align_forward<T>(call, outputs[0], context);
}

template <typename T>
void backward_in(const RoiCall& call, const Tensors& grad_outputs, const RoiCall& grads,
                 Context& context) {
  if (suits_points(call)) return scatter_points<T>(call, grad_outputs[0], grads, context);
  call.weight ? RoiSrBackward<T>(call, grad_outputs[0], grads, context).run()
              : roi_align_backward<T>(call, grad_outputs[0], grads, context);
}

}  // namespace fastheads::cpu::FH_ISA
