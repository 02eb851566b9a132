#include "common/casters.h"
#include "cuda/kernels.h"

namespace fastheads {

// Found by the casters below through argument-dependent lookup.
namespace cuda {
void read(py::handle source, Stream& stream) {
  read_fields(py::reinterpret_borrow<py::tuple>(source), stream.device, stream.handle);
}

void read(py::handle source, Sums& sums) {
  read_fields(py::reinterpret_borrow<py::tuple>(source), sums.values, sums.scale);
}

void read(py::handle source, RoiPlan& plan) {
  read_fields(py::reinterpret_borrow<py::tuple>(source), plan.headers, plan.starts, plan.cells,
              plan.weights);
}
}  // namespace cuda

}  // namespace fastheads

namespace pybind11::detail {
template <>
struct type_caster<fastheads::cuda::Stream> : fastheads::Caster<fastheads::cuda::Stream> {};
template <>
struct type_caster<fastheads::cuda::Sums> : fastheads::Caster<fastheads::cuda::Sums> {};
template <>
struct type_caster<fastheads::cuda::RoiPlan> : fastheads::Caster<fastheads::cuda::RoiPlan> {};
}  // namespace pybind11::detail

PYBIND11_MODULE(FH_MODULE, module) {
  using namespace fastheads::cuda;
  fastheads::torch_names();
  module.attr("architectures") = FH_ARCHITECTURES;
  module.def("deform_sample", deform_sample);
  module.def("deform_coordinate_grads", deform_coordinate_grads);
  module.def("deform_scatter", deform_scatter);
  module.def("roi_plan", roi_plan);
  module.def("roi_pool", roi_pool);
  module.def("roi_backward", roi_backward);
  module.def("roi_sum_gate_rows", roi_sum_gate_rows);
}
