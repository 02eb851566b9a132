#include "common/casters.h"
#include "cuda/kernels.h"
#include "cuda/views.h"

namespace fastheads::cuda {
namespace {

// Serves a pass through the functions of fastheads/backends/cuda/products.py.
class PythonTorch final : public Torch {
 public:
  PythonTorch(const Tensor& like, py::handle products) : like_(like), products_(products) {}

  Tensor allocate(Index elements) override {
    static const py::handle name = PyUnicode_InternFromString("new_empty");
    workspace_ = owner_of(like_).attr(name)(elements);
    Tensor block = like_;
    block.owner = workspace_.ptr();
    block.data = workspace_data_ = address_of(workspace_);
    return block;
  }

  void multiply(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& out) override {
    products_.attr("multiply")(view(a), view(b), view(bias), view(out));
  }

  Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, int stride,
                  int padding) override {
    return keep(products_.attr("convolve")(view(input), view(weight), view(bias), stride, padding));
  }

  Tensor convolution_grad(Of which, const Tensor& grad_output, const Tensor& input,
                          const Tensor& weight, int stride, int padding) override {
    return keep(products_.attr("convolution_grad")(which == Of::kWeight, view(grad_output),
                                                   view(input), view(weight), stride, padding));
  }

  void sum_bias_grad(const Tensor& grad_output, const Tensor& grad, bool accumulate) override {
    products_.attr("sum_bias_grad")(view(grad_output), owner_of(grad), accumulate);
  }

  Tensor argsort_descending(const Tensor& rows) override {
    return keep(
        owner_of(rows).attr("argsort")(py::arg("descending") = true, py::arg("stable") = true));
  }

  void release() override { results_.clear(); }

 private:
  static py::handle owner_of(const Tensor& tensor) { return static_cast<PyObject*>(tensor.owner); }

  static char* address_of(py::handle tensor) {
    return static_cast<char*>(PyLong_AsVoidPtr(call_method(tensor, torch_names().data_ptr).ptr()));
  }

  py::object view(const Tensor& tensor) const {
    static const py::handle as_strided = PyUnicode_InternFromString("as_strided");
    static const py::handle storage_offset = PyUnicode_InternFromString("storage_offset");
    if (!tensor) return py::none();
    const py::handle owner = owner_of(tensor);
    py::tuple sizes(tensor.rank), strides(tensor.rank);
    for (int i = 0; i < tensor.rank; ++i) sizes[i] = tensor.size[i], strides[i] = tensor.stride[i];
    const bool is_scratch = owner.is(workspace_);
    const Index bytes = tensor.at<char>() - (is_scratch ? workspace_data_ : address_of(owner));
    const Index offset = is_scratch ? 0 : call_method(owner, storage_offset).cast<Index>();
    return owner.attr(as_strided)(sizes, strides, offset + bytes / item_bytes(tensor.dtype));
  }

  Tensor keep(py::object result) { return results_.emplace_back(std::move(result)).cast<Tensor>(); }

  Tensor like_;
  py::handle products_;
  py::object workspace_;
  char* workspace_data_ = nullptr;
  std::vector<py::object> results_;
};

template <typename Call>
void bind(py::module_& module) {
  const std::string name = Call::kFamily;
  const auto serve = [](const Tensor& like, py::handle products, int device, std::uintptr_t stream,
                        Index scratch_bytes) {
    PythonTorch torch(like, products);
    torch.stream = {device, stream};
    torch.scratch_bytes = scratch_bytes;
    return torch;
  };
  module.def((name + "_forward").c_str(),
             [=](const Call& call, const Tensors& outputs, py::handle products, int device,
                 std::uintptr_t stream, Index scratch_bytes) {
               PythonTorch torch = serve(outputs[0], products, device, stream, scratch_bytes);
               forward(call, outputs, torch);
             });
  if constexpr (Call::kIsDifferentiable) {
    module.def((name + "_backward").c_str(), [=](const Call& call, const Tensors& grad_outputs,
                                                 const Call& grads, py::handle products, int device,
                                                 std::uintptr_t stream, Index scratch_bytes) {
      PythonTorch torch = serve(grad_outputs[0], products, device, stream, scratch_bytes);
      backward(call, grad_outputs, grads, torch);
    });
  }
}

}  // namespace

PYBIND11_MODULE(FH_MODULE, module) {
  torch_names();
  module.attr("architectures") = FH_ARCHITECTURES;
  module.def("why_not", why_not);
  bind<DeformCall>(module);
  bind<RoiCall>(module);
  bind<NmsCall>(module);
}

}  // namespace fastheads::cuda
