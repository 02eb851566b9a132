// Sorts the RoIs' patches by image, keeping their order, so that a tile scans only its own image's.
// A few blocks share an image. Each counts the patches that come before its range, and then lists
// those of its range. The rest of the launch transposes, to save a launch of its own.
#include "cuda/roi/patches.cuh"
#include "cuda/transpose.cuh"

namespace fastheads::cuda {
namespace {

struct Arguments {
  RoiCall call;
  Transposes transposes;
  Extent* extents;
  Patch* patches;
  int *image_ends, *crowded;
  unsigned listing_blocks;
  int image_blocks, block_patches;
};

// The sum of `value` over the threads before this one, and over the whole block.
FH_DEVICE int2 block_sums(int value) {
  __shared__ int warp_totals[kBlockThreads / 32];
  const int through = warp_prefix_sum(value), warp = threadIdx.x / 32;
  __syncthreads();
  if (threadIdx.x % 32 == 31) warp_totals[warp] = through;
  __syncthreads();
  int2 sums{through - value, 0};
  for (int other = 0; other < kBlockThreads / 32; ++other) {
    sums.x += other < warp ? warp_totals[other] : 0, sums.y += warp_totals[other];
  }
  return sums;
}

// The first and last cell that the bins can touch; the last is -1 if there are none.
FH_DEVICE int2 cells_under(const RoiAxis& axis, int first_bin, int bins, int size) {
  const double start = axis.start + first_bin * axis.bin;
  const double end = axis.start + lesser(first_bin + kPatchSide, bins) * axis.bin;
  const double low = lesser(start, end), high = greater(start, end);
  // Samples are placed in float32, which may carry one a little past its patch.
  if (!(axis.grid > 0 && high >= -2 && low <= size + 1.0)) return {0, -1};
  return {nearest_cell_below(low, size), nearest_cell_below(high, size) + 1};
}

FH_DEVICE void describe(const Arguments& a, Index index, int part, int place) {
  const Roi roi = read_roi(a.call, index);
  const Tensor& map = a.call.features[roi.level];
  const int across = parts_of(a.call.output_size[1], kPatchSide);
  const int row = part / across * kPatchSide, column = part % across * kPatchSide;
  const int2 ys = cells_under(roi.axes[0], row, a.call.output_size[0], int(map.size[2]));
  const int2 xs = cells_under(roi.axes[1], column, a.call.output_size[1], int(map.size[3]));
  a.extents[place] = {unsigned(roi.level) << Extent::kLevelShift | ys.x, ys.y, xs.x, xs.y};
  a.patches[place] = {{roi.axes[0], roi.axes[1]}, index, {row, column}};
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 4)
    listing_kernel(const __grid_constant__ Arguments a) {
  if (blockIdx.x >= a.listing_blocks) {
    return transpose_block<T, true>(a.transposes, blockIdx.x - a.listing_blocks);
  }
  const int rois = int(a.call.rois.size[0]), per_roi = int(patches_per_roi(a.call));
  const Index image = blockIdx.x / a.image_blocks;
  const int begin = blockIdx.x % a.image_blocks * a.block_patches;
  const int end = lesser(begin + a.block_patches, rois * per_roi);
  int before = 0;
  for (int index = threadIdx.x; index < rois; index += kBlockThreads) {
    const Index other = image_of(a.call, index);
    if (other < 0 || other > image) continue;
    before += other < image ? per_roi : lesser(greater(begin - index * per_roi, 0), per_roi);
  }
  before = block_sums(before).y;
  for (int first = begin; first < end; first += kBlockThreads) {
    const int patch = first + threadIdx.x;
    const bool is_own = patch < end && image_of(a.call, patch / per_roi) == image;
    const int2 sums = block_sums(is_own);
    if (is_own) describe(a, patch / per_roi, patch % per_roi, before + sums.x);
    before += sums.y;
  }
  if (threadIdx.x == 0 && end == rois * per_roi) a.image_ends[image] = before;
  if (threadIdx.x == 0 && blockIdx.x == 0) a.crowded[0] = 0;
}

}  // namespace

Index RoiLists::bytes_per_roi(const RoiCall& call) {
  return patches_per_roi(call) * Index(sizeof(Extent) + sizeof(Patch));
}

void list_rois(const RoiCall& call, const RoiLists& lists, const Transposes& transposes,
               Stream stream) {
  const Index batch = call.features[0].size[0], patches = call.rois.size[0] * patches_per_roi(call);
  // Every block reads all RoIs' images, so there are no more of them than a GPU runs at once.
  const Index block_patches = round_up(ceil_div(patches, ceil_div(256, batch)), kBlockThreads);
  const Index image_blocks = ceil_div(patches, block_patches);
  const Arguments a{call,
                    transposes,
                    lists.extents.at<Extent>(),
                    lists.patches.at<Patch>(),
                    lists.image_ends.at<int>(),
                    lists.crowded.at<int>(),
                    unsigned(batch * image_blocks),
                    int(image_blocks),
                    int(block_patches)};
  with_dtype(transposes.dtype, [&](auto zero) {
    launch(listing_kernel<decltype(zero)>, {batch * image_blocks + transposes.blocks()}, stream, a);
  });
}

}  // namespace fastheads::cuda
