// Compiled once for each instruction set, with FH_ISA naming its namespace.
#include "cpu/kernels.h"

#include <array>

#include "cpu/conversions.h"
#include "cpu/deform_backward.h"
#include "cpu/deform_few.h"
#include "cpu/deform_forward.h"
#include "cpu/deform_projected.h"
#include "cpu/gated_pointwise_backward.h"
#include "cpu/gated_pointwise_forward.h"
#include "cpu/roi_align.h"
#include "cpu/roi_sr_backward.h"
#include "cpu/roi_sr_forward.h"

namespace fastheads::cpu::FH_ISA {
namespace {

// The floating tensors of a call. The first is the one whose dtype the outputs have.
auto floats_of(DeformCall& call) {
  return std::array{&call.input,      &call.weight,   &call.bias,    &call.offsets[0],
                    &call.offsets[1], &call.masks[0], &call.masks[1]};
}

auto floats_of(RoiCall& call) {
  std::array<Tensor*, kMaxLevels + 4> tensors{};
  auto next = tensors.begin();
  for (Tensor& map : call.features) *next++ = &map;
  for (Tensor* other : {&call.rois, &call.gate, &call.weight, &call.bias}) *next++ = other;
  return tensors;
}

auto floats_of(GatedPointwiseCall& call) {
  return std::array{&call.x, &call.w1, &call.b1, &call.eca, &call.w2, &call.b2};
}

template <typename Call>
bool is_read_in_place(const Call&, const Tensor*) {
  return false;
}

// Pooling widens what it reads, which costs less than a copy if the RoIs cover little of the map.
bool is_read_in_place(const RoiCall& call, const Tensor* operand) {
  const Index bins = call.rois.size[0] * call.output_size[0] * call.output_size[1];
  const auto is_it = [&](const Tensor& map) { return &map == operand; };
  return std::any_of(call.features, call.features + kMaxLevels, is_it) &&
         pixel_count(*operand) > bins;
}

// Calls body(zero of the compute type, conversions) once the operands of `call` have that type.
template <typename Call, typename Body>
void converting(Call& call, Context& context, Body&& body) {
  const auto run = [&](auto zero) {
    Conversions<decltype(zero)> conversions(context);
    for (Tensor* operand : floats_of(call)) {
      if (!is_read_in_place(call, operand)) conversions.widen(*operand);
    }
    body(zero, conversions);
    conversions.finish();
  };
  floats_of(call)[0]->dtype == DType::kFloat64 ? run(double{}) : run(float{});
}

template <typename T>
void forward_in(const DeformCall& call, const Tensors& outputs, Context& context) {
  if (has_few_positions(call)) return deform_few_positions<T>(call, outputs, context);
  projecting_pays(call) ? deform_project_first<T>(call, outputs, context)
                        : deform_sample_first<T>(call, outputs, context);
}

template <typename T>
void backward_in(const DeformCall& call, const Tensors& grad_outputs, const DeformCall& grads,
                 Context& context) {
  DeformBackward<T>(call, grad_outputs, grads, context).run();
}

template <typename T>
void forward_in(const RoiCall& call, const Tensors& outputs, Context& context) {
  call.weight ? RoiSrForward<T>(call, outputs[0], context).run()
              : roi_align_forward<T>(call, outputs[0], context);
}

template <typename T>
void backward_in(const RoiCall& call, const Tensors& grad_outputs, const RoiCall& grads,
                 Context& context) {
  call.weight ? RoiSrBackward<T>(call, grad_outputs[0], grads, context).run()
              : roi_align_backward<T>(call, grad_outputs[0], grads, context);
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

template <typename Call>
void forward(Call call, Tensors outputs, Context& context) {
  converting(call, context, [&](auto zero, auto& conversions) {
    for (Tensor& output : outputs) conversions.redirect(output);
    forward_in<decltype(zero)>(call, outputs, context);
  });
}

template <typename Call>
void backward(Call call, Tensors grad_outputs, Call grads, Context& context) {
  converting(call, context, [&](auto zero, auto& conversions) {
    for (Tensor& grad : grad_outputs) conversions.widen(grad);
    for (Tensor* grad : floats_of(grads)) conversions.redirect(*grad);
    backward_in<decltype(zero)>(call, grad_outputs, grads, context);
  });
}

template <typename Call>
constexpr Family<Call> family() {
  if constexpr (Call::kIsDifferentiable)
    return {forward<Call>, backward<Call>};
  else
    return {forward<Call>, nullptr};
}

template <typename... Calls>
struct Table {
  static constexpr Kernels kAll = {family<Calls>()...};
};

}  // namespace

const Kernels kKernels = AllCalls<Table>::kAll;

}  // namespace fastheads::cpu::FH_ISA
