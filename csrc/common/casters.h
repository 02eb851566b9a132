// pybind11 conversions from torch tensors and the calls of fastheads/families. Tensors are read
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

inline py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline void read(py::handle source, Tensor& tensor) {
  if (source.is_none()) return;
  const TorchNames& names = torch_names();
  const py::object dtype = source.attr(names.dtype);
  std::size_t kind = 0;
  while (kind < names.dtypes.size() && !dtype.is(names.dtypes[kind])) ++kind;
  const py::tuple sizes = source.attr(names.shape), strides = call_method(source, names.stride);
  if (kind == names.dtypes.size() || sizes.size() > 4) {
    throw std::invalid_argument("fastheads: a kernel was given a tensor that it cannot read");
  }
  tensor.defined = true;
  tensor.dtype = DType(kind);
  tensor.rank = int(sizes.size());
  tensor.owner = source.ptr();
  tensor.data = PyLong_AsVoidPtr(call_method(source, names.data_ptr).ptr());
  for (int i = 0; i < tensor.rank; ++i) {
    tensor.size[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), i));
    tensor.stride[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), i));
  }
}

template <typename T>
void read(py::handle source, T& number) {
  number = source.cast<T>();
}

template <typename T, std::size_t N>
int read(py::handle source, T (&items)[N]) {
  std::size_t count = 0;
  for (py::handle item : source) {
    if (count == N) throw std::length_error("fastheads: a kernel was given too long a list");
    read(item, items[count++]);
  }
  return int(count);
}

// Reads a call's fields by name. Each name is interned at its first use, under the GIL.
template <typename Call>
class FieldReader {
 public:
  explicit FieldReader(py::handle source) : source_(source) {}

  template <typename T>
  auto operator()(const char* name, T& field) {
    if (!names_.at(index_)) names_[index_] = PyUnicode_InternFromString(name);
    return read(py::object(source_.attr(names_[index_++])), field);
  }

 private:
  static inline std::array<py::handle, 32> names_;
  py::handle source_;
  std::size_t index_ = 0;
};

}  // namespace fastheads

namespace pybind11::detail {

template <>
struct type_caster<fastheads::Tensor> {
  PYBIND11_TYPE_CASTER(fastheads::Tensor, const_name("Tensor"));

  bool load(handle source, bool) {
    fastheads::read(source, value);
    return true;
  }
};

template <typename Call>
struct type_caster<Call, std::void_t<decltype(Call::kFamily)>> {
  PYBIND11_TYPE_CASTER(Call, const_name("Call"));

  bool load(handle source, bool) {
    fastheads::FieldReader<Call> reader(source);
    value = Call{};
    value.read(reader);
    return true;
  }
};

}  // namespace pybind11::detail
