// The entry points of one instruction set's build. Results are dense, integers are int64, and no
// tensor is empty.
#pragma once

#include <vector>

#include "common/calls.h"
#include "cpu/context.h"

namespace fastheads::cpu {

using Tensors = std::vector<Tensor>;

template <typename Call>
struct Family {
  void (*forward)(Call call, Tensors outputs, Context& context);
  void (*backward)(Call call, Tensors grad_outputs, Call grads, Context& context);  // or null
};

template <typename... Calls>
struct Families : Family<Calls>... {};

using Kernels = AllCalls<Families>;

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
