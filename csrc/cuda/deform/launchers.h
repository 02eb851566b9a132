// The deformable kernels work between two tensors, each with its channels contiguous.
//
//                  `cells`, which is sampled       `rows`, which samples become
//   sample first   the map: [image, y, x, C]       columns: [position, group, tap, C of the group]
//   project first  the map times each tap's        the output, summed over the taps:
//                  weight: [image, y, x, tap, C]   [position, C], one for each task
//
// A "position" numbers the output pixels of all images. Sampling first serves one task at a time.
#pragma once

#include "common/deform_geometry.h"
#include "cuda/views.h"

namespace fastheads::cuda {

struct Sampling {
  DeformShape shape;
  bool projected;
  DType dtype;
  int tasks;
  int channels, group_channels, offset_group_channels;  // those of `cells`
  Tensor offsets[kMaxTasks], masks[kMaxTasks];
  void* rows[kMaxTasks];
  void* cells;
};

// A projected kernel keeps all taps of a tile in shared memory.
constexpr int kMostProjectedTaps = 25;

// Fills the rows. A NaN offset gives NaN, or zeros if they are `for_gradient`. Only projected rows
// take a bias.
void sample(const Sampling& sampling, const Tensor& bias, bool for_gradient, Stream stream);

// From the rows' gradients, those of the offsets and masks that `grads` defines. Unless projected,
// it leaves the samples in the rows, which the weight's gradient needs.
void coordinate_grads(const Sampling& sampling, const DeformCall& grads, bool flat_at_minus_one,
                      Stream stream);

// The samples, sorted by their top-left cell.
struct SampleLists {
  Tensor starts, keys, entries;

  // The sizes of these three, in int32.
  static Index start_count(const DeformShape& shape, bool projected, Index images);
  static Index entry_words(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }
};

// `starts` must hold zeros.
void sort_samples(const Sampling& sampling, const SampleLists& lists, Stream stream);

// From the rows' gradients, that of the cells: written there, or added to what they hold.
void gather(const Sampling& sampling, const SampleLists& lists, bool accumulate, Stream stream);

}  // namespace fastheads::cuda
