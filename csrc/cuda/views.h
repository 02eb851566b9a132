// Views of tensors, and the one allocation that holds a pass's scratch tensors.
#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "cuda/kernels.h"

namespace fastheads::cuda {

inline Index item_bytes(DType dtype) {
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

// The dtype of sums of `dtype`.
inline DType wide(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

inline Tensor strided(Tensor tensor, std::initializer_list<Index> sizes,
                      std::initializer_list<Index> strides) {
  tensor.rank = int(sizes.size());
  for (int i = 0; i < 4; ++i) {
    tensor.size[i] = i < tensor.rank ? sizes.begin()[i] : 1;
    tensor.stride[i] = i < tensor.rank ? strides.begin()[i] : 0;
  }
  return tensor;
}

inline Tensor narrowed(Tensor tensor, int dim, Index start, Index length) {
  if (!tensor) return tensor;
  const Index bytes = start * tensor.stride[dim] * item_bytes(tensor.dtype);
  tensor.data = static_cast<char*>(tensor.data) + bytes;
  tensor.size[dim] = length;
  return tensor;
}

// The last two dimensions, swapped.
inline Tensor transposed(Tensor tensor) {
  std::swap(tensor.size[tensor.rank - 2], tensor.size[tensor.rank - 1]);
  std::swap(tensor.stride[tensor.rank - 2], tensor.stride[tensor.rank - 1]);
  return tensor;
}

// The kernels work on "pixels": [N, C, H, W] maps that are dense, channels-last and aligned.
inline Tensor as_pixels(const Tensor& memory, Index n, Index c, Index h, Index w) {
  return strided(memory, {n, c, h, w}, {h * w * c, 1, w * c, c});
}

inline Tensor as_pixels(const Tensor& memory, const Tensor& like) {
  return as_pixels(memory, like.size[0], like.size[1], like.size[2], like.size[3]);
}

inline bool is_pixels(const Tensor& maps) {
  const Tensor dense = as_pixels(maps, maps);
  for (int i = 0; i < 4; ++i) {
    if (maps.size[i] > 1 && maps.stride[i] != dense.stride[i]) return false;
  }
  return reinterpret_cast<std::uintptr_t>(maps.data) % 16 == 0;
}

// The maps as pixels: in `copy` if there is one, and otherwise where they are.
inline Tensor staged(const Tensor& maps, const Tensor& copy) {
  return as_pixels(copy ? copy : maps, maps);
}

// How many of `count` items to take at a time, for as few and as even pieces as `most` allows.
inline Index even_share(Index count, Index most) {
  return ceil_div(count, ceil_div(count, greater(most, Index(1))));
}

class Workspace {
 public:
  // `tensor` gets its memory in `allocate`.
  void reserve(Tensor& tensor, DType dtype, Index elements) {
    tensor.defined = true;
    tensor.dtype = dtype;
    tensor = strided(tensor, {elements}, {1});
    places_.emplace_back(&tensor, bytes_);
    bytes_ += round_up(elements * item_bytes(dtype), kAlignment);
  }

  // What is left of the limit, but never so little that the pieces would be tiny.
  Index room(const Torch& torch, Index other_bytes = 0) const {
    const Index padding = 16 * kAlignment;
    return greater(torch.scratch_bytes - bytes_ - other_bytes - padding, torch.scratch_bytes / 4);
  }

  void allocate(Torch& torch, DType of_outputs) {
    if (places_.empty()) return;
    const Tensor block = torch.allocate(bytes_ / item_bytes(of_outputs));
    for (const auto& [tensor, offset] : places_) {
      tensor->owner = block.owner;
      tensor->data = static_cast<char*>(block.data) + offset;
    }
  }

 private:
  static constexpr Index kAlignment = 256;  // what cuBLAS and cuDNN like best
  std::vector<std::pair<Tensor*, Index>> places_;
  Index bytes_ = 0;
};

// A parameter's gradient that is summed over pieces of the work, in at least float32.
class GradientSum {
 public:
  GradientSum(const Tensor& grad, Workspace& workspace) : grad_(grad) {
    if (grad && grad.dtype != wide(grad.dtype)) {
      workspace.reserve(partial_, wide(grad.dtype), element_count(grad));
    }
  }

  // Where to put the sum that includes the next term, and where the sum without it is.
  std::pair<Tensor, Tensor> next(bool is_last) {
    Tensor target = grad_;
    if (partial_ && !is_last) target.data = partial_.data, target.dtype = partial_.dtype;
    return {target, std::exchange(so_far_, target)};
  }

 private:
  Tensor grad_, partial_, so_far_;
};

}  // namespace fastheads::cuda
