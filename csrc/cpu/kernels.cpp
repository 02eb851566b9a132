// Compiled once for each instruction set, with FH_ISA naming its namespace.
//
// Each family's passes.h gives `floats_of(call)`, its floating tensors, of which the first decides
// the compute type T; `forward_in<T>`; and if it has gradients, `backward_in<T>`.
#include "cpu/kernels.h"

#include "cpu/deform/passes.h"
#include "cpu/gated_pointwise/passes.h"
#include "cpu/roi/passes.h"
#include "cpu/simd/conversions.h"
#include "cpu/suppression/passes.h"

namespace fastheads::cpu::FH_ISA {
namespace {

using FH_ISA::is_read_in_place, FH_ISA::writes_any_dtype;

template <typename Call>
bool writes_any_dtype(const Call&, const Tensor&) {
  return false;
}

template <typename Call>
bool is_read_in_place(const Call&, const Tensor*) {
  return false;
}

// Calls body(zero of the compute type, conversions) once the operands of `call` have that type.
template <typename Call, typename Body>
void converting(Call& call, Context& context, Body&& body) {
  context.set_dtype(floats_of(call)[0]->dtype);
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

template <typename Call>
void forward(Call call, Tensors outputs, Context& context) {
  converting(call, context, [&](auto zero, auto& conversions) {
    for (Tensor& output : outputs) conversions.redirect(output, writes_any_dtype(call, output));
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
