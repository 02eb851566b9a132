// Deformable convolution and TaConv: chooses the kernel for a call.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/deform/backward.h"
#include "cpu/deform/few.h"
#include "cpu/deform/forward.h"
#include "cpu/deform/projected.h"

namespace fastheads::cpu::FH_ISA {

inline auto floats_of(DeformCall& call) {
  return std::array{&call.input,      &call.weight,   &call.bias,    &call.offsets[0],
                    &call.offsets[1], &call.masks[0], &call.masks[1]};
}

// Sampling widens bfloat16 as it reads, and so fetches half as much. Products need float32.
inline bool is_read_in_place(const DeformCall& call, const Tensor* operand) {
  return operand == &call.input && call.input.dtype == DType::kBFloat16 &&
         is_channels_last(call.input) && !projecting_pays(call);
}

inline bool writes_any_dtype(const DeformCall&, const Tensor& output) {
  return output.size[1] >= 16 && is_channels_last(output);
}

inline Index least_product_side(const DeformCall& call) {
  const DeformShape shape(call);
  return std::min({shape.group_out_channels, shape.group_channels * shape.taps, shape.positions()});
}

template <typename T>
void forward_in(const DeformCall& call, const Tensors& outputs, Context& context) {
  context.set_product_size(least_product_side(call));
  if (has_few_positions(call)) return deform_few_positions<T>(call, outputs, context);
  projecting_pays(call) ? deform_project_first<T>(call, outputs, context)
                        : deform_sample_first<T>(call, outputs, context);
}

template <typename T>
void backward_in(const DeformCall& call, const Tensors& grad_outputs, const DeformCall& grads,
                 Context& context) {
  context.set_product_size(least_product_side(call));
  DeformBackward<T>(call, grad_outputs, grads, context).run();
}

}  // namespace fastheads::cpu::FH_ISA
