// What the deformable kernels share: locating runs of samples, and blending their corners.
#pragma once

#include <limits>

#include "common/deform_geometry.h"
#include "cpu/feature_map.h"
#include "cpu/kernels.h"
#include "cpu/product.h"

namespace fastheads::cpu::FH_ISA {

// Up to kMost consecutive positions of one task.
template <typename T>
class PositionRun {
 public:
  static constexpr Index kMost = 96;

  PositionRun(const DeformCall& call, const DeformShape& shape, int task, Index begin, Index end)
      : shape_(shape),
        offset_(call.offsets[task]),
        mask_(call.masks[task]),
        count_(int(end - begin)) {
    Index image = begin / shape.out_cells();
    const Index cell = begin % shape.out_cells();
    int row = int(cell / shape.out_width), column = int(cell % shape.out_width);
    for (int first = 0; first < count_; first = row_ends_[row_count_++], column = 0) {
      const int last = row_ends_[row_count_] = lesser(count_, first + shape.out_width - column);
      for (int i = first; i < last; ++i) {
        images_[i] = image, rows_[i] = row, columns_[i] = column + i - first;
      }
      if (++row == shape.out_height) row = 0, ++image;
    }
    if (!mask_) std::fill_n(mask_values_, count_, T(1));
  }

  int count() const { return count_; }
  Index image(int i) const { return images_[i]; }
  T* element(const Tensor& map, int i, Index channel) const {
    return map.at<T>(images_[i], channel, rows_[i], columns_[i]);
  }

  // Locates one tap's samples for the whole run, in vectors.
  void locate(Index offset_group, int tap) {
    const Index channel = offset_group * shape_.taps + tap;
    read_channel(offset_, 2 * channel, down_);
    read_channel(offset_, 2 * channel + 1, right_);
    if (mask_) read_channel(mask_, channel, mask_values_);
    const int count = count_;
    const int top = shape_.tap_row(0, tap), left = shape_.tap_column(0, tap);
    const int row_step = shape_.stride[0], column_step = shape_.stride[1];
    for (int i = 0; i < count; ++i) {
      const Sample<T> s = locate_sample(top + rows_[i] * row_step, left + columns_[i] * column_step,
                                        down_[i], right_[i], mask_values_[i]);
      top_[i] = s.top, left_[i] = s.left, down_[i] = s.down, right_[i] = s.right;
      nan_or_zero_[i] = s.is_nan ? std::numeric_limits<T>::quiet_NaN() : T(0);
      FH_UNROLL for (int corner = 0; corner < 4; ++corner) weights_[corner][i] = s.weight(corner);
    }
  }

  FH_INLINE Sample<T> sample(int i) const {
    return {top_[i], left_[i], down_[i], right_[i], mask_values_[i], false};
  }
  FH_INLINE T weight(int i, int corner) const { return weights_[corner][i]; }
  // For forward kernels: adding it to a weight makes the sample NaN if its offset was.
  FH_INLINE T nan_or_zero(int i) const { return nan_or_zero_[i]; }

 private:
  FH_INLINE void read_channel(const Tensor& map, Index channel, T* values) const {
    const Index stride = map.stride[3];
    for (int row = 0, first = 0; row < row_count_; first = row_ends_[row++]) {
      const T* source = element(map, first, channel);
      const int length = row_ends_[row] - first;
      if (stride == 1) {
        copy_row(length, source, values + first);
      } else {
        for (int i = 0; i < length; ++i) values[first + i] = source[i * stride];
      }
    }
  }

  const DeformShape& shape_;
  const Tensor &offset_, &mask_;
  const int count_;
  Index images_[kMost];
  int row_count_ = 0, row_ends_[kMost];
  int rows_[kMost], columns_[kMost], top_[kMost], left_[kMost];
  T down_[kMost], right_[kMost], mask_values_[kMost], nan_or_zero_[kMost], weights_[4][kMost];
};

// Dense channels-last maps. Corners off the map resolve to `outside`, a row of one cell's size.
template <typename T>
struct CornerSource {
  T* data;
  Index first_image, cell_stride;
  int height, width;
  T* outside;

  FH_INLINE void find(Index image, const Sample<T>& s, T* (&corners)[4]) const {
    const Index cell = ((image - first_image) * height + s.top) * width + s.left;
    const bool inside = s.on_map(0, height, width) && s.on_map(3, height, width);
    FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
      const Index neighbour = cell + (corner >> 1) * Index(width) + (corner & 1);
      corners[corner] = __builtin_expect(inside, 1) || s.on_map(corner, height, width)
                            ? data + neighbour * cell_stride
                            : outside;
    }
  }
};

template <typename T>
CornerSource<T> corner_source(T* data, Index cell_stride, const DeformShape& shape,
                              Context& context) {
  T* zeros = context.take<T>(cell_stride);
  std::fill_n(zeros, cell_stride, T(0));
  return {data, 0, cell_stride, shape.height, shape.width, zeros};
}

// What blend_samples does with a sample: store it, add it, or store it with NaN offsets as zeros.
enum class Blend { kStore, kAdd, kGradient };

// Blends `channels` of each located sample of `run` into a row of its own.
template <Blend Mode, typename T>
void blend_samples(const PositionRun<T>& run, const CornerSource<T> source, Range channels,
                   Matrix<T> rows) {
  for (int i = 0; i < run.count(); ++i) {
    T* corners[4];
    source.find(run.image(i), run.sample(i), corners);
    T weights[4] = {run.weight(i, 0), run.weight(i, 1), run.weight(i, 2), run.weight(i, 3)};
    if constexpr (Mode != Blend::kGradient) weights[0] += run.nan_or_zero(i);
    T* row = rows.at(i);
    for_packs<T, 4>(0, channels.size(), [&](auto sum, Index c) FH_INLINE_LAMBDA {
      if constexpr (Mode == Blend::kAdd) sum.read(row + c);
      FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
        sum.add(weights[corner], corners[corner] + channels.begin + c);
      }
      sum.write(row + c);
    });
  }
}

// How many input channels to sample at a time, for about `depth` rows of columns.
template <typename T>
Index slice_channels(const DeformShape& shape, Index depth) {
  return lesser(shape.channels, round_up(ceil_div(depth, shape.taps), kPanel<T>));
}

inline double multiply_adds(const DeformCall& call, const DeformShape& shape) {
  constexpr Index kPerSample = 64;  // locating a sample costs about as much as this many
  return double(call.tasks) * shape.positions() * shape.taps *
         (shape.channels * (shape.group_out_channels + 8) + kPerSample * shape.offset_groups);
}

}  // namespace fastheads::cpu::FH_ISA
