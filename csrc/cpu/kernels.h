// The entry points of one instruction set's build. Every floating operand has one dtype, float32 or
// float64, except the RoIs, which may have either. No tensor is empty except the RoIs.
#pragma once

#include <vector>

#include "common/calls.h"
#include "cpu/context.h"

namespace fastheads::cpu {

using Tensors = std::vector<Tensor>;

template <typename Call>
struct Family {
  void (*forward)(const Call& call, const Tensors& outputs, Context& context);
  void (*backward)(const Call& call, const Tensors& grad_outputs, const Call& grads,
                   Context& context);
};

struct Kernels {
  Family<DeformCall> deform;
  Family<RoiCall> roi;
  Family<GatedPointwiseCall> gated_pointwise;
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace fastheads::cpu
