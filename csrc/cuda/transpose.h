// A batch of layout changes that run as one launch.
#pragma once

#include "cuda/views.h"

namespace fastheads::cuda {

// One copy between "planes", [N, C, H, W] maps at any strides, and the same values with their
// channels contiguous. The pixels have the features' dtype; the planes may be float32 instead.
struct Transpose {
  void *planes, *pixels;
  const void* addend;  // added on the way to the planes: float32 or float64, at their strides
  Index plane_strides[4], image_stride, cell_stride;
  int channels, lines, cells;  // a line is a row of cells, or all rows if those are evenly spaced
  unsigned end_block;
  bool has_wide_planes, has_whole_vectors;
};

class Transposes {
 public:
  static constexpr int kMost = kMaxLevels + 4;
  static constexpr int kCells = 64, kVectors = 8;  // what a block moves
  static constexpr int kZeroWords = 4096;          // what a block clears, in 16-byte words

  Transpose jobs[kMost];
  int count = 0;
  DType dtype;
  void* zeros = nullptr;
  Index zero_bytes = 0;

  explicit Transposes(DType features) : dtype(features) {}

  void add(const Tensor& planes, const Tensor& pixels, const Tensor& addend = {});

  // `pixels`, after copying `maps` there unless they are the same memory.
  Tensor pair(const Tensor& maps, const Tensor& pixels) {
    if (maps.data != pixels.data) add(maps, pixels);
    return pixels;
  }

  // A bias in the features' dtype. `copy` is defined if it needs one.
  Tensor add_vector(const Tensor& values, const Tensor& copy) {
    if (!copy) return values;
    add(strided(values, {1, values.size[0]}, {0, values.stride[0]}),
        as_pixels(copy, 1, values.size[0], 1, 1));
    return copy;
  }

  // Only with `to_pixels`. The memory is cleared in whole elements of two bytes.
  void clear(void* memory, Index bytes) { zeros = memory, zero_bytes = bytes; }

  Index blocks() const {
    return (count ? jobs[count - 1].end_block : 0) + ceil_div(zero_bytes, 16 * kZeroWords);
  }

  void to_pixels(Stream stream) const;
  void to_planes(Stream stream) const;
};

inline bool is_plain_vector(const Tensor& values, DType dtype) {
  return values.dtype == dtype && (values.stride[0] == 1 || values.size[0] == 1);
}

}  // namespace fastheads::cuda
