// Bilinear weights factor into rows and columns, so a bin is a weighted sum over a rectangle of
// cells. This walks one axis of that rectangle.
#pragma once

#include "common/roi_geometry.h"
#include "cuda/launch.cuh"
#include "cuda/roi/launchers.h"

namespace fastheads::cuda {

// The cell of a map's axis that a position is clamped to.
FH_DEVICE int nearest_cell_below(double position, int size) {
  return position > 0 ? int(lesser(position, size - 1.0)) : 0;
}

// The cells under one bin, rising, each once with the summed weight of its samples. Only the origin
// is float64, which most GPUs are slow at: samples are placed in A, from the cell below it.
template <typename A>
class BinCells {
 public:
  int cell = 0;
  A weight = 0;

  // Cells before `from` may be left out, or have too little weight.
  FH_DEVICE BinCells(const RoiAxis& axis, int bin, int size, int from = 0) {
    double origin = axis.start + (bin + (axis.bin < 0)) * axis.bin, count = axis.grid;
    if (count > 8 && origin < from - 2) {  // so that a huge box costs no more than the map
      const double step = std::fabs(axis.bin) / count;
      const double skipped = lesser(count, std::floor((from - 2 - origin) / step));
      origin += skipped * step, count -= skipped;
    }
    base_ = nearest_cell_below(origin, size);
    rest_ = A(origin - base_), span_ = size - base_;
    share_ = 1 / A(axis.grid), step_ = A(std::fabs(axis.bin)) / A(axis.grid);
    count_ = int(lesser(count, 0x1p30));
    find_sample();
  }

  // No cell of this bin or a later one is before it.
  FH_DEVICE int base() const { return base_; }

  FH_DEVICE bool next() {
    if (!(carried_ > 0) && index_ >= count_) return false;
    cell = carried_ > 0 ? cell + 1 : base_ + sample_.low;
    weight = carried_, carried_ = 0;
    while (index_ < count_ && base_ + sample_.low == cell) {
      weight += share_ * (1 - sample_.fraction), carried_ += share_ * sample_.fraction;
      ++index_, find_sample();
    }
    return true;
  }

 private:
  // Moves on to the first sample that counts.
  FH_DEVICE void find_sample() {
    for (; index_ < count_; ++index_) {
      const A place = rest_ + (A(index_) + A(0.5)) * step_;
      if (counts_on_axis(place, span_)) return void(sample_ = clamp_to_axis(place, span_));
      if (!(place < 0)) count_ = 0;
    }
  }

  A rest_, step_, share_, carried_ = 0;
  int base_, span_, count_, index_ = 0;
  AxisSample<A> sample_{};
};

// The image that a RoI names, or -1. The RoI may still be invalid.
FH_DEVICE Index image_of(const RoiCall& call, Index index) {
  if (index >= call.rois.size[0]) return -1;
  const Index batch = call.features[0].size[0];
  const auto checked = [&](auto image) {
    return image >= 0 && image < 0x1p62f ? Index(image) : -1;
  };
  const Index image = call.rois.dtype == DType::kFloat64 ? checked(*call.rois.at<double>(index))
                                                         : checked(*call.rois.at<float>(index));
  return image < batch ? image : -1;
}

FH_DEVICE Roi read_roi_or_padding(const RoiCall& call, Index index) {
  return index < call.rois.size[0] ? read_roi(call, index) : Roi{RoiStatus::kBadImage};
}

}  // namespace fastheads::cuda
