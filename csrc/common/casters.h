// pybind11 conversions from torch tensors and the tuples of fastheads/calls.py. Tensors are read
// through their Python methods, so no torch header or ABI is involved.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>

#include "common/calls.h"

namespace fastheads {

namespace py = pybind11;

// Interned once, since every tensor of every call is read through them.
struct TorchNames {
  py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  py::handle dtype = PyUnicode_InternFromString("dtype");
  py::handle shape = PyUnicode_InternFromString("shape");
  py::handle stride = PyUnicode_InternFromString("stride");
  std::array<py::handle, 6> dtypes;  // in the order of DType

  TorchNames() {
    const auto torch = py::module_::import("torch");
    int i = 0;
    for (const char* name : {"float16", "bfloat16", "float32", "float64", "int32", "int64"}) {
      dtypes[i++] = py::object(torch.attr(name)).release();
    }
  }
};

// Each module calls this when it is imported, so that no two threads race to build it.
inline const TorchNames& torch_names() {
  static const TorchNames names;
  return names;
}

inline void read(py::handle source, Tensor& tensor) {
  if (source.is_none()) return;
  const TorchNames& names = torch_names();
  const py::object dtype = source.attr(names.dtype);
  std::size_t kind = 0;
  while (kind < names.dtypes.size() && !dtype.is(names.dtypes[kind])) ++kind;
  const py::tuple sizes = source.attr(names.shape), strides = source.attr(names.stride)();
  if (kind == names.dtypes.size() || sizes.size() > 4) {
    throw std::invalid_argument("fastheads: a kernel was given a tensor that it cannot read");
  }
  tensor.defined = true;
  tensor.dtype = DType(kind);
  tensor.data = PyLong_AsVoidPtr(source.attr(names.data_ptr)().ptr());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    tensor.size[i] = sizes[i].cast<Index>();
    tensor.stride[i] = strides[i].cast<Index>();
  }
}

template <typename T>
void read(py::handle source, T& number) {
  number = source.cast<T>();
}

template <typename T, std::size_t N>
void read(py::handle source, T (&items)[N]) {
  std::size_t count = 0;
  for (py::handle item : source) {
    if (count == N) throw std::length_error("fastheads: a kernel was given too long a list");
    read(item, items[count++]);
  }
}

// The fields must be listed in the tuple's order.
template <typename... Fields>
void read_fields(const py::tuple& source, Fields&... fields) {
  std::size_t i = 0;
  (read(py::object(source[i++]), fields), ...);
}

inline void read(py::handle source, DeformCall& call) {
  read_fields(py::reinterpret_borrow<py::tuple>(source), call.input, call.offsets, call.masks,
              call.weight, call.bias, call.stride, call.padding, call.dilation);
  call.tasks = int(py::len(source.attr("offsets")));
}

inline void read(py::handle source, RoiCall& call) {
  read_fields(py::reinterpret_borrow<py::tuple>(source), call.features, call.rois, call.scales,
              call.output_size, call.sampling_ratio, call.aligned, call.levels, call.gate,
              call.weight, call.bias, call.stride, call.padding);
  call.level_count = int(py::len(source.attr("features")));
}

inline void read(py::handle source, GatedPointwiseCall& call) {
  read_fields(py::reinterpret_borrow<py::tuple>(source), call.x, call.w1, call.b1, call.eca,
              call.w2, call.b2, call.pool_dim, call.counts);
}

template <typename T>
struct Caster {
  PYBIND11_TYPE_CASTER(T, py::detail::const_name("object"));

  bool load(py::handle source, bool) {
    value = T{};
    read(source, value);
    return true;
  }
};

}  // namespace fastheads

namespace pybind11::detail {
template <>
struct type_caster<fastheads::Tensor> : fastheads::Caster<fastheads::Tensor> {};
template <>
struct type_caster<fastheads::DeformCall> : fastheads::Caster<fastheads::DeformCall> {};
template <>
struct type_caster<fastheads::RoiCall> : fastheads::Caster<fastheads::RoiCall> {};
template <>
struct type_caster<fastheads::GatedPointwiseCall>
    : fastheads::Caster<fastheads::GatedPointwiseCall> {};
}  // namespace pybind11::detail
