// The backward pass sees each RoI as "patches" of at most 7 by 7 bins, listed image by image in the
// RoIs' order. So its tables have one size, whatever the output's.
#pragma once

#include "cuda/roi/bins.cuh"

namespace fastheads::cuda {

constexpr int kPatchSide = 7;

struct alignas(16) Patch {
  RoiAxis axes[2];
  Index roi;
  int first_bins[2];
};

// The cells that a patch can touch, ends included.
struct alignas(16) Extent {
  static constexpr int kLevelShift = 28;  // sides have at most 28 bits

  unsigned level_and_top;
  int bottom, left, right;

  static FH_DEVICE Extent nowhere() { return {0, -1, 0, -1}; }

  // The rectangle lies within 2^28 rows. So any other level gives a top beyond it.
  FH_DEVICE bool meets(int level, int y, int x, int height, int width) const {
    return level_and_top - (unsigned(level) << kLevelShift) < unsigned(y + height) && bottom >= y &&
           left < x + width && right >= x;
  }
};

FH_INLINE Index patches_per_roi(const RoiCall& call) {
  return ceil_div(call.output_size[0], kPatchSide) * ceil_div(call.output_size[1], kPatchSide);
}

}  // namespace fastheads::cuda
