#include <string>
#include <utility>
#include <vector>

#include "common/casters.h"
#include "cpu/kernels.h"

namespace fastheads::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool has_bfloat16 = false;
};

// Best first.
std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512bf16"))
      sets.push_back({"avx512_bf16", &avx512::kKernels, true});
    sets.push_back({"avx512", &avx512::kKernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", &avx2::kKernels});
  }
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}

// Runs a kernel without the GIL. `allocate(bytes)` returns a tensor, kept until the kernel is done.
template <typename Body>
void run(int threads, bool has_bfloat16, const py::function& allocate, Body&& body) {
  py::list scratch;
  Context context(threads, has_bfloat16, [&](Index bytes) {
    py::gil_scoped_acquire gil;
    const py::object block = allocate(bytes);
    scratch.append(block);
    return PyLong_AsVoidPtr(block.attr(torch_names().data_ptr)().ptr());
  });
  py::gil_scoped_release no_gil;
  body(context);
}

template <typename Call>
void bind(py::module_& module, Family<Call> family, bool has_bfloat16) {
  const std::string name = Call::kFamily;
  module.def((name + "_forward").c_str(), [=](const Call& call, const Tensors& outputs, int threads,
                                              const py::function& allocate) {
    run(threads, has_bfloat16, allocate,
        [&](Context& context) { family.forward(call, outputs, context); });
  });
  if (!family.backward) return;
  module.def((name + "_backward").c_str(),
             [=](const Call& call, const Tensors& grad_outputs, const Call& grads, int threads,
                 const py::function& allocate) {
               run(threads, has_bfloat16, allocate,
                   [&](Context& context) { family.backward(call, grad_outputs, grads, context); });
             });
}

template <typename... Calls>
void bind_all(py::module_& module, const Families<Calls...>& families, bool has_bfloat16) {
  (bind<Calls>(module, families, has_bfloat16), ...);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  torch_names();
  py::dict instruction_sets;
  for (const auto& [name, kernels, has_bfloat16] : supported_instruction_sets()) {
    py::module_ submodule = module.def_submodule(name);
    bind_all(submodule, *kernels, has_bfloat16);
    instruction_sets[name] = submodule;
  }
  module.attr("instruction_sets") = instruction_sets;
  module.def("advise_huge_pages", [](std::uintptr_t address, Index bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}

}  // namespace fastheads::cpu
