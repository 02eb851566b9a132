// Compiled once for each instruction set, with FH_ISA naming its namespace.
#include "cpu/kernels.h"

#include "cpu/deform_backward.h"
#include "cpu/deform_forward.h"
#include "cpu/deform_projected.h"
#include "cpu/gated_pointwise.h"
#include "cpu/roi_align.h"
#include "cpu/roi_sr.h"

namespace fastheads::cpu::FH_ISA {
namespace {

template <typename Body>
void with_dtype(const Tensor& tensor, Body&& body) {
  tensor.dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

void deform_forward(const DeformCall& call, const Tensors& outputs, Context& context) {
  with_dtype(call.input, [&](auto zero) {
    using T = decltype(zero);
    projecting_pays(call) ? deform_project_first<T>(call, outputs, context)
                          : deform_sample_first<T>(call, outputs, context);
  });
}

void deform_backward(const DeformCall& call, const Tensors& grad_outputs, const DeformCall& grads,
                     Context& context) {
  with_dtype(call.input, [&](auto zero) {
    DeformBackward<decltype(zero)>(call, grad_outputs, grads, context).run();
  });
}

void roi_forward(const RoiCall& call, const Tensors& outputs, Context& context) {
  with_dtype(call.features[0], [&](auto zero) {
    using T = decltype(zero);
    call.weight ? roi_sr_forward<T>(call, outputs[0], context)
                : roi_align_forward<T>(call, outputs[0], context);
  });
}

void roi_backward(const RoiCall& call, const Tensors& grad_outputs, const RoiCall& grads,
                  Context& context) {
  with_dtype(call.features[0], [&](auto zero) {
    using T = decltype(zero);
    call.weight ? RoiSrBackward<T>(call, grad_outputs[0], grads, context).run()
                : roi_align_backward<T>(call, grad_outputs[0], grads, context);
  });
}

void gated_pointwise_forward(const GatedPointwiseCall& call, const Tensors& outputs,
                             Context& context) {
  with_dtype(call.x,
             [&](auto zero) { GatedPointwise<decltype(zero)>(call, context).forward(outputs[0]); });
}

void gated_pointwise_backward(const GatedPointwiseCall& call, const Tensors& grad_outputs,
                              const GatedPointwiseCall& grads, Context& context) {
  with_dtype(call.x, [&](auto zero) {
    GatedPointwise<decltype(zero)>(call, context).backward(grad_outputs[0], grads);
  });
}

}  // namespace

const Kernels kKernels = {{deform_forward, deform_backward},
                          {roi_forward, roi_backward},
                          {gated_pointwise_forward, gated_pointwise_backward}};

}  // namespace fastheads::cpu::FH_ISA
