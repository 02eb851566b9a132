// What the deformable kernels share: sample = mask * the sum over four corners of their bilinear
// weight times their cell. A "position" numbers the output pixels of the whole batch. Samples are
// located in vectors, for one tap of a run of consecutive positions.
#pragma once

#include <limits>

#include "common/deform_geometry.h"
#include "cpu/kernels.h"
#include "cpu/product/feature_map.h"
#include "cpu/product/product.h"
#include "cpu/simd/conversions.h"

namespace fastheads::cpu::FH_ISA {

// Dense channels-last maps. Corners off the map resolve to `outside`, a row of one cell's size.
template <typename T>
struct CornerSource {
  void* data;
  T* outside;
  bool is_bfloat16 = false;  // otherwise the maps hold T

  // Calls body(an element of the maps).
  template <typename Body>
  FH_INLINE void with_element(Body&& body) const {
    if constexpr (std::is_same_v<T, float>) {
      if (is_bfloat16) return body(BFloat16{});
    }
    body(T{});
  }
};

// Up to kMost consecutive positions of one task.
template <typename T>
class PositionRun {
 public:
  static constexpr Index kMost = 192;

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

  // Also finds their corners. That has no branches, since nothing predicts which are on the map.
  void locate(Index offset_group, int tap, CornerSource<T> source) {
    locate(offset_group, tap);
    const int count = count_, height = shape_.height, width = shape_.width;
    const Address cell = shape_.channels * (source.is_bfloat16 ? 2 : sizeof(T)), row = width * cell,
                  image = height * row;
    const Address data = Address(source.data), outside = Address(source.outside);
    for (int i = 0; i < count; ++i) {
      const Sample<T> s = sample(i);
      const Address first = data + images_[i] * image + s.top * row + s.left * cell;
      FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
        const Address address = first + (corner >> 1) * row + (corner & 1) * cell;
        const Address kept = -Address(s.on_map(corner, height, width));
        corners_[corner][i] = (address & kept) | (outside & ~kept);
      }
    }
  }

  template <typename Element = T>
  FH_INLINE Element* corner(int i, int corner) const {
    return reinterpret_cast<Element*>(corners_[corner][i]);
  }

  FH_INLINE Sample<T> sample(int i) const {
    return {top_[i], left_[i], down_[i], right_[i], mask_values_[i], false};
  }
  FH_INLINE T weight(int i, int corner) const { return weights_[corner][i]; }
  // For forward kernels: adding it to a weight makes the sample NaN if its offset was.
  FH_INLINE T nan_or_zero(int i) const { return nan_or_zero_[i]; }

  // Adds a value for each position to a channel of a map that has the outputs' size.
  void add_to_channel(const Tensor& map, Index channel, const T* values) const {
    for_rows(map, channel, [&](T* row, int first, int length) FH_INLINE_LAMBDA {
      for (int i = 0; i < length; ++i) row[i * map.stride[3]] += values[first + i];
    });
  }

 private:
  using Address = std::uintptr_t;  // unsigned, since that of a far sample wraps around

  template <typename Body>
  FH_INLINE void for_rows(const Tensor& map, Index channel, Body&& body) const {
    for (int row = 0, first = 0; row < row_count_; first = row_ends_[row++]) {
      body(map.at<T>(images_[first], channel, rows_[first], columns_[first]), first,
           row_ends_[row] - first);
    }
  }

  FH_INLINE void read_channel(const Tensor& map, Index channel, T* values) const {
    const Index stride = map.stride[3];
    for_rows(map, channel, [&](const T* row, int first, int length) FH_INLINE_LAMBDA {
      if (stride == 1) return copy_row(length, row, values + first);
      for (int i = 0; i < length; ++i) values[first + i] = row[i * stride];
    });
  }

  const DeformShape& shape_;
  const Tensor &offset_, &mask_;
  const int count_;
  Index images_[kMost];
  int row_count_ = 0, row_ends_[kMost];
  int rows_[kMost], columns_[kMost], top_[kMost], left_[kMost];
  T down_[kMost], right_[kMost], mask_values_[kMost], nan_or_zero_[kMost], weights_[4][kMost];
  Address corners_[4][kMost];
};

template <typename T>
CornerSource<T> corner_source(const Tensor& maps, const DeformShape& shape, Context& context) {
  T* zeros = context.take<T>(shape.channels);
  std::fill_n(zeros, shape.channels, T(0));
  return {maps.data, zeros, maps.dtype == DType::kBFloat16};
}

// Blends `channels` of each located sample of `run` into a row of its own. For a gradient, a NaN
// offset gives zeros.
template <bool ForGradient, typename Element, typename T>
void blend_samples(const PositionRun<T>& run, Range channels, Matrix<T> rows) {
  const int count = run.count();
  if (channels.size() < 3) {  // a loop over them inside would cost more than the blend
    for (Index c = channels.begin; c < channels.end; ++c) {
      T* value = rows.at(0) + (c - channels.begin);
      for (int i = 0; i < count; ++i, value += rows.row_stride) {
        T sum = ForGradient ? 0 : run.nan_or_zero(i);
        FH_UNROLL for (int k = 0; k < 4; ++k) sum +=
            run.weight(i, k) * load<T>(run.template corner<Element>(i, k) + c);
        *value = sum;
      }
    }
    return;
  }
  for (int i = 0; i < count; ++i) {
    const Element* corners[4];
    FH_UNROLL for (int k = 0; k < 4; ++k) corners[k] = run.template corner<Element>(i, k);
    T weights[4] = {run.weight(i, 0), run.weight(i, 1), run.weight(i, 2), run.weight(i, 3)};
    if constexpr (!ForGradient) weights[0] += run.nan_or_zero(i);
    T* row = rows.at(i);
    for_halving_packs<T, 4>(0, channels.size(), [&](auto sum, Index c) FH_INLINE_LAMBDA {
      FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
        sum.add(weights[corner], corners[corner] + channels.begin + c);
      }
      sum.write(row + c);
    });
  }
}

// Fills rows[position][channel - slice.begin] with one tap's samples.
template <typename T>
void sample_tap(PositionRun<T>& run, const DeformShape& shape, CornerSource<T> source, Range slice,
                int tap, Matrix<T> rows) {
  for_groups(slice, shape.offset_group_channels, [&](Index group, Range channels) {
    run.locate(group, tap, source);
    source.with_element([&](auto element) {
      blend_samples<false, decltype(element)>(run, channels,
                                              rows.from(0, channels.begin - slice.begin));
    });
  });
}

// Writes [position, channel] sums to an output, which holds T or else is channels-last and half.
template <typename T>
void write_output(const Tensor& output, Range positions, Range channels, Matrix<T> sums) {
  if (output.dtype != DType::kFloat16 && output.dtype != DType::kBFloat16) {
    return write_pixels(narrow_channels<T>(output, channels.begin, channels.size()),
                        positions.begin, positions.end, sums);
  }
  constexpr Index kRows = 16, kColumns = 256;
  alignas(64) T block[kRows * kColumns];
  for (Index row = 0; row < positions.size(); row += kRows) {
    for (Index column = 0; column < channels.size(); column += kColumns) {
      const Index rows = lesser(kRows, positions.size() - row),
                  columns = lesser(kColumns, channels.size() - column);
      copy_matrix(rows, columns, sums.from(row, column), Matrix<T>{block, kColumns});
      for (Index i = 0; i < rows; ++i) {
        const Index first = (positions.begin + row + i) * output.size[1] + channels.begin + column;
        Conversions<T>::narrow(block + i * kColumns, columns, output, first);
      }
    }
  }
}

// The positions in a tile. bfloat16 products round the weight anew for each, so they get more.
inline Index tile_positions(const Context& context) {
  return context.multiplies_in_bfloat16() ? 192 : 96;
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
