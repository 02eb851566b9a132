// Deformable sampling and its gradients. A block is [lanes, items]: the lanes of an item cover its
// channels, so that each corner is one coalesced access.
#include "common/deform_geometry.h"
#include "cuda/launch.cuh"

namespace fastheads::cuda {
namespace {

struct Arguments {
  DeformShape shape;
  Tensor offset, mask, cells, rows;
  Index first;
  int channels, offset_group_channels;
  bool nan_as_zero = false;
  Tensor grad_offset = {}, grad_mask = {};
  Sums sums = {};

  Arguments(const DeformCall& call, int task, Index first, const Tensor& cells, const Tensor& rows)
      : shape(call),
        offset(call.offsets[task]),
        mask(call.masks[task]),
        cells(cells),
        rows(rows),
        first(first),
        channels(int(cells.size[2])),
        offset_group_channels(channels / shape.offset_groups) {}
};

struct Position {
  Index image;
  int row, column;
};

__device__ __forceinline__ Index block_item() {
  return Index(blockIdx.x) * blockDim.y + threadIdx.y;
}

__device__ __forceinline__ Position decode(const Arguments& a, Index index) {
  const Index line = (a.first + index) / a.shape.out_width;
  return {line / a.shape.out_height, int(line % a.shape.out_height),
          int((a.first + index) % a.shape.out_width)};
}

template <typename A>
__device__ __forceinline__ Sample<A> locate(const Arguments& a, Position p, int group, int tap) {
  const Index channel = Index(group) * a.shape.taps + tap;
  return locate_sample(a.shape.tap_row(p.row, tap), a.shape.tap_column(p.column, tap),
                       read_any<A>(a.offset, p.image, 2 * channel, p.row, p.column),
                       read_any<A>(a.offset, p.image, 2 * channel + 1, p.row, p.column),
                       a.mask ? read_any<A>(a.mask, p.image, channel, p.row, p.column) : A(1));
}

// Calls body(corner, element offset in `cells`) for the corners that are on the map.
template <typename A, typename Body>
__device__ __forceinline__ void for_corners(const Arguments& a, Position p, const Sample<A>& s,
                                            int tap, int channel, Body&& body) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    if (!s.on_map(corner, a.shape.height, a.shape.width)) continue;
    const Index cell =
        (p.image * a.shape.height + s.row(corner)) * a.shape.width + s.column(corner);
    body(corner, cell * a.cells.stride[0] + tap * a.cells.stride[1] + channel);
  }
}

template <typename T>
__device__ __forceinline__ T* row_at(const Arguments& a, Index index, int tap, int channel) {
  const int group_channels = int(a.rows.size[3]);
  return a.rows.at<T>(index, channel / group_channels, tap) + channel % group_channels;
}

// An item is a position.
template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    sample_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  const Index index = block_item();
  if (index >= a.rows.size[0]) return;
  const Position p = decode(a, index);
  const bool sum_taps = a.rows.stride[2] == 0;
  for (int channel = threadIdx.x * N; channel < a.channels; channel += blockDim.x * N) {
    const int group = channel / a.offset_group_channels;
    T* row = row_at<T>(a, index, 0, channel);
    A sums[N] = {};
    for (int tap = 0; tap < a.shape.taps; ++tap) {
      const Sample<A> s = locate<A>(a, p, group, tap);
      A values[4][N] = {};
      for_corners(a, p, s, tap, channel, [&](int corner, Index offset) {
        load_channels(a.cells.at<T>() + offset, values[corner]);
      });
      const A start = s.is_nan && !a.nan_as_zero ? not_a_number<A>() : A(0);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums[i] = sum_taps ? sums[i] + start : start;
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) sums[i] += s.weight(corner) * values[corner][i];
      }
      if (!sum_taps || tap + 1 == a.shape.taps) store_channels(row + tap * a.rows.stride[2], sums);
    }
  }
}

// An item is a position's offset group.
template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    coordinate_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  // Lanes past the end repeat the last item, since the whole warp must reach the shuffles.
  const Index items = a.rows.size[0] * a.shape.offset_groups,
              item = lesser(block_item(), items - 1);
  const Index index = item / a.shape.offset_groups;
  const int group = int(item % a.shape.offset_groups);
  const Position p = decode(a, index);
  for (int tap = 0; tap < a.shape.taps; ++tap) {
    const Sample<A> s = locate<A>(a, p, group, tap);
    A dots[4] = {};
    for (int c = threadIdx.x * N; c < a.offset_group_channels; c += blockDim.x * N) {
      const int channel = group * a.offset_group_channels + c;
      A grads[N], values[4][N] = {};
      load_channels(row_at<T>(a, index, tap, channel), grads);
      for_corners(a, p, s, tap, channel, [&](int corner, Index offset) {
        load_channels(a.cells.at<T>() + offset, values[corner]);
      });
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) dots[i % 4] += grads[i / 4] * values[i % 4][i / 4];
    }
    SampleGradient<A> grad = sample_gradient(s, dots);
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
      grad.dy += __shfl_xor_sync(0xffffffff, grad.dy, distance);
      grad.dx += __shfl_xor_sync(0xffffffff, grad.dx, distance);
      grad.mask += __shfl_xor_sync(0xffffffff, grad.mask, distance);
    }
    if (threadIdx.x != 0 || block_item() >= items) continue;
    const Index channel = Index(group) * a.shape.taps + tap;
    if (a.grad_mask) write_any(grad.mask, a.grad_mask, p.image, channel, p.row, p.column);
    if (!a.grad_offset) continue;
    write_any(grad.dy, a.grad_offset, p.image, 2 * channel, p.row, p.column);
    write_any(grad.dx, a.grad_offset, p.image, 2 * channel + 1, p.row, p.column);
  }
}

// An item is a position.
template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    scatter_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  const Index index = block_item();
  if (index >= a.rows.size[0]) return;
  const Position p = decode(a, index);
  for (int group = 0; group < a.shape.offset_groups; ++group) {
    for (int tap = 0; tap < a.shape.taps; ++tap) {
      const Sample<A> s = locate<A>(a, p, group, tap);
      for (int c = threadIdx.x * N; c < a.offset_group_channels; c += blockDim.x * N) {
        const int channel = group * a.offset_group_channels + c;
        A grads[N];
        load_channels(row_at<T>(a, index, tap, channel), grads);
        for_corners(a, p, s, tap, channel, [&](int corner, Index offset) {
          add_to_sums(a.sums, offset, s.weight(corner), grads);
        });
      }
    }
  }
}

// A power of two of lanes, at most a warp, covers `vectors` for each item.
void launch_items(void (*kernel)(Arguments), Index items, int vectors, Stream stream,
                  const Arguments& arguments) {
  int lanes = 1;
  while (lanes < 32 && lanes < vectors) lanes *= 2;
  const int per_block = kBlockThreads / lanes;
  launch(kernel, ceil_div(items, per_block), dim3(lanes, per_block), stream, arguments);
}

template <typename T>
bool moves_vectors(const Arguments& a, int width) {
  const Tensor &cells = a.cells, &rows = a.rows;
  return vectorizable<T>(width,
                         {a.offset_group_channels, cells.stride[0], cells.stride[1], rows.size[3],
                          rows.stride[0], rows.stride[1], rows.stride[2]},
                         {cells.data, rows.data});
}

}  // namespace

void deform_sample(const DeformCall& call, int task, Index first, const Tensor& cells,
                   const Tensor& rows, bool nan_as_zero, Stream stream) {
  Arguments a(call, task, first, cells, rows);
  a.nan_as_zero = nan_as_zero;
  with_dtype(rows.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_width<kVectorWidth<T>>(moves_vectors<T>(a, kVectorWidth<T>), [&](auto width) {
      launch_items(sample_kernel<T, decltype(width)::value>, rows.size[0], a.channels / width,
                   stream, a);
    });
  });
}

void deform_coordinate_grads(const DeformCall& call, int task, Index first, const Tensor& cells,
                             const Tensor& row_grads, const Tensor& grad_offset,
                             const Tensor& grad_mask, Stream stream) {
  Arguments a(call, task, first, cells, row_grads);
  a.grad_offset = grad_offset, a.grad_mask = grad_mask;
  with_dtype(row_grads.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_width<kVectorWidth<T>>(moves_vectors<T>(a, kVectorWidth<T>), [&](auto width) {
      launch_items(coordinate_kernel<T, decltype(width)::value>,
                   row_grads.size[0] * a.shape.offset_groups, a.offset_group_channels / width,
                   stream, a);
    });
  });
}

void deform_scatter(const DeformCall& call, int task, Index first, const Sums& cell_grads,
                    const Tensor& row_grads, Stream stream) {
  Arguments a(call, task, first, cell_grads.values, row_grads);
  a.sums = cell_grads;
  with_dtype(row_grads.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool wide = has_wide_atomics(cell_grads, stream) && moves_vectors<T>(a, kAtomicWidth<T>);
    with_width<kAtomicWidth<T>>(wide, [&](auto width) {
      launch_items(scatter_kernel<T, decltype(width)::value>, row_grads.size[0],
                   a.offset_group_channels / width, stream, a);
    });
  });
}

}  // namespace fastheads::cuda
