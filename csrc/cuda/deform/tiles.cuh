// What the deformable kernels share: locating a sample, and cutting a map into tiles.
#pragma once

#include <numeric>

#include "cuda/deform/launchers.h"
#include "cuda/launch.cuh"

namespace fastheads::cuda {

template <typename A>
FH_DEVICE Sample<A> locate(const Sampling& a, int task, Index image, int group, int tap, int y,
                           int x) {
  const Index channel = Index(group) * a.shape.taps + tap;
  const Tensor &offset = a.offsets[task], &mask = a.masks[task];
  A dy = 0, dx = 0;
  with_any<A>(offset, image, 2 * channel, y, x, [&](auto* pair) {
    using Stored = Wide<std::remove_pointer_t<decltype(pair)>>;
    dy = A(Stored(pair[0])), dx = A(Stored(pair[offset.stride[1]]));
  });
  return locate_sample(a.shape.tap_row(y, tap), a.shape.tap_column(x, tap), dy, dx,
                       mask ? read_any<A>(mask, image, channel, y, x) : A(1));
}

// A bit for each corner that is on the map.
template <typename A>
FH_DEVICE int corners_on_map(const Sample<A>& sample, const DeformShape& shape) {
  int bits = 0;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    bits |= sample.on_map(corner, shape.height, shape.width) << corner;
  }
  return bits;
}

// A block's rectangle of one image. Its cells' samples overlap, so L1 serves most of their loads.
struct Tile {
  unsigned image;
  int top, left, width_bits, size;

  FH_DEVICE Tile(const Tiling& tiling, unsigned index, int height, int width) {
    const unsigned across = parts_of(width, tiling.width), down = parts_of(height, tiling.height);
    left = index % across * tiling.width, top = index / across % down * tiling.height;
    image = index / across / down;
    width_bits = __ffs(tiling.width) - 1, size = tiling.cells();
  }

  // Items are numbered with the tile's cells innermost.
  FH_DEVICE int cell(int item) const { return item & (size - 1); }
  FH_DEVICE int outer(int item) const { return item >> (__ffs(size) - 1); }
  FH_DEVICE int y(int item) const { return top + (cell(item) >> width_bits); }
  FH_DEVICE int x(int item) const { return left + (item & ((1 << width_bits) - 1)); }
};

// Halves a tile until there are blocks enough for a GPU. `blocks` gives their number.
template <typename Blocks>
void shrink_for_small_maps(Tiling& tiling, int groups_in_block, Blocks&& blocks) {
  while (tiling.cells() > 4 && tiling.cells() * tiling.lanes > 32 &&
         (blocks() < 400 || groups_in_block * tiling.cells() > 128)) {
    tiling.halve();
  }
}

inline int block_threads(Index items, const Tiling& tiling, int most) {
  return int(lesser(Index(most), round_up(items * tiling.lanes, 32)));
}

// Calls body(zero, vector width, whether projected). The 16-byte kernels number an image's cells in
// 28 bits, so larger maps are left to the others.
template <typename Body>
void with_kernel_for(const Sampling& a, Body&& body) {
  const bool is_small = a.shape.cells() + a.shape.width < (1 << 27);
  const int together = std::gcd(a.group_channels, a.offset_group_channels);
  with_vectors(a.dtype, together, is_small, [&](auto zero, auto width) {
    a.projected ? body(zero, width, std::true_type()) : body(zero, width, std::false_type());
  });
}

// Where a channel lies in a position's row of columns, for its first tap.
FH_DEVICE Index place_in_columns(const Sampling& a, int channel) {
  return Index(channel / a.group_channels) * a.group_channels * (a.shape.taps - 1) + channel;
}

}  // namespace fastheads::cuda
