// Where a deformable convolution samples, for host and device.
#pragma once

#include <cmath>

#include "common/calls.h"

namespace fastheads {

// A point between four cells. Corners are numbered row-major from the top left.
template <typename T>
struct Sample {
  int top, left;
  T down, right;  // distances from the top-left corner, in [0, 1]
  T mask;
  bool is_nan;  // a NaN offset: the sample is off the map, and forward kernels emit NaN for it

  FH_INLINE int row(int corner) const { return top + (corner >> 1); }
  FH_INLINE int column(int corner) const { return left + (corner & 1); }

  FH_INLINE bool on_map(int corner, int height, int width) const {
    return (unsigned(row(corner)) < unsigned(height)) &
           (unsigned(column(corner)) < unsigned(width));
  }

  FH_INLINE T bilinear(int corner) const {
    return (corner >> 1 ? down : 1 - down) * (corner & 1 ? right : 1 - right);
  }

  FH_INLINE T weight(int corner) const { return mask * bilinear(corner); }
};

// Splitting the offset before adding the tap's position keeps all of its bits on a large map.
template <typename T>
FH_INLINE Sample<T> locate_sample(int tap_row, int tap_column, T dy, T dx, T mask) {
  constexpr T kFar = T(1 << 30);  // beyond every map, and safe to add to a position as an int
  const bool near = (std::fabs(dy) < kFar) & (std::fabs(dx) < kFar);
  const T y = near ? dy : -kFar, x = near ? dx : -kFar;
  const T whole_y = std::floor(y), whole_x = std::floor(x);
  return {tap_row + int(whole_y),       tap_column + int(whole_x), y - whole_y, x - whole_x, mask,
          bool((dy != dy) | (dx != dx))};
}

template <typename T>
struct SampleGradient {
  T dy, dx, mask;
};

// `dots` holds each corner's features dotted with the sample's gradient, and zero off the map.
template <typename T>
FH_INLINE SampleGradient<T> sample_gradient(const Sample<T>& s, const T (&dots)[4]) {
  const T upper = dots[1] - dots[0], lower = dots[3] - dots[2];
  const T top = dots[0] + s.right * upper, bottom = dots[2] + s.right * lower;
  return {s.mask * (bottom - top), s.mask * (upper + s.down * (lower - upper)),
          top + s.down * (bottom - top)};
}

// mmcv gives no offset gradient to a sample that lies at exactly -1 on that axis, which is where
// zero offsets put a border. `whole` and `fraction` are a Sample's top and down, or left and right.
template <typename T>
FH_INLINE bool is_at_minus_one(int whole, T fraction) {
  return T(whole) + fraction == -1;
}

// The sizes of one call. A "position" numbers the output pixels of the whole batch.
struct DeformShape {
  Index batch, channels, out_channels, group_channels, group_out_channels, offset_group_channels;
  int height, width, out_height, out_width, kernel_width, taps, groups, offset_groups;
  int stride[2], padding[2], dilation[2];

  DeformShape() = default;
  explicit DeformShape(const DeformCall& call)
      : batch(call.input.size[0]),
        channels(call.input.size[1]),
        out_channels(call.weight.size[0]),
        group_channels(call.weight.size[1]),
        height(int(call.input.size[2])),
        width(int(call.input.size[3])),
        out_height(int(call.offsets[0].size[2])),
        out_width(int(call.offsets[0].size[3])),
        kernel_width(int(call.weight.size[3])),
        taps(int(call.weight.size[2] * call.weight.size[3])),
        groups(int(channels / group_channels)),
        offset_groups(int(call.offsets[0].size[1] / (2 * taps))),
        stride{call.stride[0], call.stride[1]},
        padding{call.padding[0], call.padding[1]},
        dilation{call.dilation[0], call.dilation[1]} {
    group_out_channels = out_channels / groups;
    offset_group_channels = channels / offset_groups;
  }

  FH_INLINE Index cells() const { return Index(height) * width; }
  FH_INLINE Index out_cells() const { return Index(out_height) * out_width; }
  FH_INLINE Index positions() const { return batch * out_cells(); }

  FH_INLINE int tap_row(int out_row, int tap) const {
    return out_row * stride[0] - padding[0] + tap / kernel_width * dilation[0];
  }
  FH_INLINE int tap_column(int out_column, int tap) const {
    return out_column * stride[1] - padding[1] + tap % kernel_width * dilation[1];
  }
};

}  // namespace fastheads
