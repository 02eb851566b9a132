// The entry points of AFE and CCR.
#pragma once

#include <array>

#include "cpu/gated_pointwise/backward.h"
#include "cpu/gated_pointwise/forward.h"
#include "cpu/kernels.h"

namespace fastheads::cpu::FH_ISA {

inline auto floats_of(GatedPointwiseCall& call) {
  return std::array{&call.x, &call.w1, &call.b1, &call.eca, &call.w2, &call.b2};
}

template <typename T>
void forward_in(const GatedPointwiseCall& call, const Tensors& outputs, Context& context) {
  GatedPointwiseForward<T>(call, context).run(outputs[0]);
}

template <typename T>
void backward_in(const GatedPointwiseCall& call, const Tensors& grad_outputs,
                 const GatedPointwiseCall& grads, Context& context) {
  GatedPointwiseBackward<T>(call, context).run(grad_outputs[0], grads);
}

}  // namespace fastheads::cpu::FH_ISA
