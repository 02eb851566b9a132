// Which cells RoIAlign reads and with what weights, for host and device.
#pragma once

#include <cmath>

#include "common/calls.h"

namespace fastheads {

enum class RoiStatus { kValid, kNotFinite, kBadImage, kBadLevel };

struct RoiAxis {
  double start, bin;  // in cells
  double grid;        // samples in a bin
};

struct Roi {
  RoiStatus status;
  int level;
  Index image;
  RoiAxis axes[2];  // rows, columns
};

// mmdetection's rule, floor(log2(sqrt(area) / 56 + 1e-6)), clamped to the pyramid.
template <typename B>
FH_INLINE int level_by_size(B width, B height, int level_count) {
  if (width < 0 || height < 0) return 0;
  const B size = std::sqrt(width * height) / B(56) + B(1e-6);
  int level = 0;
  while (level + 1 < level_count && size >= B(2 << level)) ++level;
  return level;
}

template <typename B>
FH_INLINE RoiAxis read_axis(const RoiCall& call, B low, B high, double scale, int bins) {
  const double shift = call.aligned ? 0.5 : 0.0;
  double side = high * scale - low * scale;
  // The sample count is a step function, so it is rounded as torchvision rounds it: in B.
  B rounded_side = (high * B(scale) - B(shift)) - (low * B(scale) - B(shift));
  if (!call.aligned) {
    side = greater(side, 1.0);
    rounded_side = greater(rounded_side, B(1));
  }
  const double grid =
      call.sampling_ratio > 0 ? call.sampling_ratio : std::ceil(rounded_side / bins);
  // Past 2^40 samples a bin, the few that land on the map have no weight left.
  return {low * scale - shift, side / bins, grid > 0 && grid < 0x1p40 ? grid : 0.0};
}

template <typename B>
FH_INLINE Roi read_roi_as(const RoiCall& call, Index index) {
  Roi roi{};
  B row[5];
  for (int i = 0; i < 5; ++i) {
    row[i] = *call.rois.at<B>(index, i);
    if (row[i] - row[i] != 0) roi.status = RoiStatus::kNotFinite;
  }
  if (roi.status != RoiStatus::kValid) return roi;
  const Index level = call.levels
                          ? *call.levels.at<Index>(index)
                          : level_by_size(row[3] - row[1], row[4] - row[2], call.level_count);
  if (level < 0 || level >= call.level_count) roi.status = RoiStatus::kBadLevel;
  if (row[0] < 0 || row[0] >= double(call.features[0].size[0])) roi.status = RoiStatus::kBadImage;
  if (roi.status != RoiStatus::kValid) return roi;
  roi.level = int(level);
  roi.image = Index(row[0]);
  roi.axes[0] = read_axis(call, row[2], row[4], call.scales[level], call.output_size[0]);
  roi.axes[1] = read_axis(call, row[1], row[3], call.scales[level], call.output_size[1]);
  return roi;
}

// An invalid RoI comes back on image 0 and level 0, with no samples.
FH_INLINE Roi read_roi(const RoiCall& call, Index index) {
  return call.rois.dtype == DType::kFloat64 ? read_roi_as<double>(call, index)
                                            : read_roi_as<float>(call, index);
}

// A sample is shared between cell `low` and, by `fraction`, the next.
template <typename T>
struct AxisSample {
  int low;
  T fraction;
};

// A sample counts from -1 to `size`, and is then clamped to the map.
template <typename T>
FH_INLINE bool counts_on_axis(T position, int size) {
  return position >= -1 && position <= T(size);
}

template <typename T>
FH_INLINE AxisSample<T> clamp_to_axis(T position, int size) {
  if (position >= T(size - 1)) return {size - 1, 0};
  const T clamped = greater(position, T(0));
  return {int(clamped), clamped - T(int(clamped))};
}

// Bin b averages `cells[i]` with `weights[i]` for i from `starts[b]` to `starts[b + 1]`.
template <typename T>
struct AxisWeights {
  int* starts;
  int* cells;
  T* weights;
};

// Neighbouring bins share at most two cells.
FH_INLINE Index axis_capacity(Index size, int bins) { return size + 2 * Index(bins); }

// Sums each bin's bilinear weights per cell, visiting only the samples near the map.
template <typename T>
FH_INLINE void weigh_axis(const RoiAxis& axis, int bins, int size, const AxisWeights<T>& out) {
  const double step = axis.grid > 0 ? axis.bin / axis.grid : 0.0;
  const double share = axis.grid > 0 ? 1 / axis.grid : 0.0;
  const Index capacity = axis_capacity(size, bins);
  int count = 0;
  for (int bin = 0; bin < bins; ++bin) {
    const int bin_start = out.starts[bin] = count;
    double first = 0, last = axis.grid - 1;
    if (step > 0 && axis.grid > 8) {
      const double origin = axis.start + bin * axis.bin;
      first = greater(first, std::floor((-1 - origin) / step) - 1);
      last = lesser(last, std::ceil((size - origin) / step));
    }
    for (double i = first; i <= last; ++i) {
      const double rising = step < 0 ? axis.grid - 1 - i : i;
      const double position = axis.start + (bin * axis.grid + rising + 0.5) * step;
      if (!counts_on_axis(position, size)) continue;
      const auto [low, fraction] = clamp_to_axis(position, size);
      for (int side = 0; side < (fraction > 0 ? 2 : 1); ++side) {
        // Positions rise, so a cell seen before is one of the last two.
        int place = count;
        while (place > bin_start && out.cells[place - 1] >= low + side) --place;
        if (place == count) {
          if (count == capacity) continue;
          out.cells[count] = low + side;
          out.weights[count++] = 0;
        }
        out.weights[place] += T(share * (side ? fraction : 1 - fraction));
      }
    }
  }
  out.starts[bins] = count;
}

}  // namespace fastheads
