// sample[p, k] = mask[k, p] * bilinear(cells, p + tap k + offset[k, p]), and its derivatives by the
// offset and the mask.
//
// A block takes a small tile of positions. Its threads first work out each of the tile's samples
// once, into a table in shared memory. Then the lanes of a position only load and blend. The tiles,
// launch bounds and unrolling were swept on an H100.
#include "cuda/deform/tiles.cuh"

namespace fastheads::cuda {
namespace {

struct Arguments : Sampling {
  Tiling tiling;
  int block_taps;  // a block's share of a large kernel's taps
  bool for_gradient, flat_at_minus_one;
  const void* bias;
  Tensor grad_offsets[kMaxTasks], grad_masks[kMaxTasks];
};

// A row of the table: in float32, one 16-byte load.
template <typename T, int N>
struct alignas(16) Corners {
  using A = Wide<T>;
  using Cell = std::conditional_t<(N > 1), int, Index>;

  Cell packed;  // the top-left cell times 16, plus a bit for each corner that is on the map
  A down, right, mask;

  FH_DEVICE Sample<A> sample() const { return {0, 0, down, right, mask, false}; }

  // A corner that is off the map loads as zeros.
  FH_DEVICE void load_from(const T* cells, int width, int pitch, Packed<T, N> (&values)[4]) const {
    const int bytes = pitch * int(sizeof(T));
    const T* top_left = advanced(cells, packed >> 4, bytes);
    const T* left[2] = {top_left, advanced(top_left, width, bytes)};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      values[corner] =
          load<N>(advanced(left[corner >> 1], corner & 1, bytes), packed >> corner & 1);
    }
  }
};

struct Range {
  int first, count;
};

// Decodes the part of blockIdx that numbers the shares of the taps, and leaves the tile's number.
template <bool Projected>
FH_DEVICE Range take_taps(const Arguments& a, unsigned& block) {
  if (Projected || a.block_taps == a.shape.taps) return {0, a.shape.taps};
  const unsigned shares = parts_of(a.shape.taps, a.block_taps);
  const int first = block % shares * a.block_taps;
  block /= shares;
  return {first, lesser(a.block_taps, a.shape.taps - first)};
}

// table[task, offset group, tap, cell of the tile]
template <typename T, int N>
FH_DEVICE void fill_table(const Arguments& a, const Tile& tile, Range groups, Range taps,
                          Corners<T, N>* table) {
  using A = Wide<T>;
  using Cell = typename Corners<T, N>::Cell;
  for (int i = threadIdx.x; i < a.tasks * groups.count * taps.count * tile.size; i += blockDim.x) {
    const int y = tile.y(i), x = tile.x(i);
    Corners<T, N> corners{};
    if (y < a.shape.out_height && x < a.shape.out_width) {
      const unsigned tap = tile.outer(i) % unsigned(taps.count);
      const unsigned rest = tile.outer(i) / unsigned(taps.count);
      // There are several tasks or several groups, but never both.
      const int task = a.tasks > 1 ? rest : 0, group = groups.first + rest - task;
      const Sample<A> s = locate<A>(a, task, tile.image, group, taps.first + tap, y, x);
      const int bits = corners_on_map(s, a.shape);
      corners = {bits ? (Cell(s.top) * a.shape.width + s.left) * 16 + bits : 0, s.down, s.right,
                 s.is_nan && !a.for_gradient ? not_a_number<A>() : s.mask};
    }
    table[i] = corners;
  }
  __syncthreads();
}

template <typename T>
FH_DEVICE const T* image_cells(const Arguments& a, const Tile& tile, int pitch) {
  return static_cast<const T*>(a.cells) + tile.image * a.shape.cells() * pitch;
}

template <typename T>
FH_DEVICE T* row_of(const Arguments& a, const Tile& tile, int item, int task, Index row_length) {
  const Index line = Index(tile.image) * a.shape.out_height + tile.y(item);
  return static_cast<T*>(a.rows[task]) + (line * a.shape.out_width + tile.x(item)) * row_length;
}

// A block is a tile by `lanes` vectors of channels. An item is a position of one task.
template <typename T, int N, bool Projected>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) < 8 ? 3 : 2)
    sample_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  Corners<T, N>* table = shared_memory<Corners<T, N>>();
  const int lanes = a.tiling.lanes, block_channels = lanes * N;
  const unsigned across = parts_of(a.channels, block_channels);
  unsigned block = blockIdx.x / across;
  const Range taps = take_taps<Projected>(a, block);
  const Tile tile(a.tiling, block, a.shape.out_height, a.shape.out_width);
  const unsigned first = blockIdx.x % across * block_channels, per_group = a.offset_group_channels;
  const unsigned last = lesser(first + block_channels, unsigned(a.channels)) - 1;
  const int first_group = Projected ? 0 : first / per_group;
  const Range groups{first_group, Projected ? 1 : int(last / per_group) - first_group + 1};
  fill_table(a, tile, groups, taps, table);

  const unsigned channel = first + (threadIdx.x & (lanes - 1)) * N;
  if (channel > last) return;
  const int group = Projected ? 0 : channel / per_group - first_group;
  const int pitch = a.channels * (Projected ? taps.count : 1), tap_pitch = a.group_channels;
  const T* cells = image_cells<T>(a, tile, pitch) + channel;
  const Index row_length = Index(a.channels) * (Projected ? 1 : a.shape.taps);
  const Index place =
      Projected ? channel : place_in_columns(a, channel) + Index(taps.first) * tap_pitch;
  for (int item = threadIdx.x / lanes; item < a.tasks * tile.size; item += blockDim.x / lanes) {
    if (tile.y(item) >= a.shape.out_height || tile.x(item) >= a.shape.out_width) continue;
    const int task = Projected && item >= tile.size;
    T* row = row_of<T>(a, tile, item, task, row_length) + place;
    const Corners<T, N>* samples =
        table + (task + group) * taps.count * tile.size + tile.cell(item);
    const T* source = cells;
    A total[N] = {};
#pragma unroll 3
    for (int tap = 0; tap < taps.count; ++tap) {
      const Corners<T, N> corners = samples[tap * tile.size];
      Packed<T, N> values[4];
      corners.load_from(source, a.shape.width, pitch, values);
      A own[N] = {};
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        add<T>(Projected ? total : own, corners.sample().weight(corner), values[corner]);
      }
      if (Projected) source += tap_pitch;
      if (!Projected) store(row, own), row += tap_pitch;
    }
    if (!Projected) continue;
    if (a.bias) add<T>(total, 1, load<N>(static_cast<const T*>(a.bias) + channel));
    store(row, total);
  }
}

template <typename T, int N>
FH_DEVICE void write_coordinate_grads(const Arguments& a, const Tile& tile, int group, Range taps,
                                      const Corners<T, N>* table, const Wide<T>* sums) {
  using A = Wide<T>;
  const int count = a.tasks * taps.count * tile.size;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int y = tile.y(i), x = tile.x(i), task = tile.outer(i) >= taps.count;
    if (y >= a.shape.out_height || x >= a.shape.out_width) continue;
    const Index channel =
        Index(group) * a.shape.taps + taps.first + tile.outer(i) - task * taps.count;
    const Tensor &grad_offset = a.grad_offsets[task], &grad_mask = a.grad_masks[task];
    if (grad_mask) write_any(sums[2 * count + i], grad_mask, tile.image, channel, y, x);
    if (!grad_offset) continue;
    A dy = sums[i], dx = sums[count + i];
    if (a.flat_at_minus_one) {
      // If its top corners are off the map, a sample either starts at row -1 or has no gradient.
      const Corners<T, N> corners = table[i];
      if (!(corners.packed & 0b0011) && is_at_minus_one(-1, corners.down)) dy = 0;
      if (!(corners.packed & 0b0101) && is_at_minus_one(-1, corners.right)) dx = 0;
    }
    write_any(dy, grad_offset, tile.image, 2 * channel, y, x);
    write_any(dx, grad_offset, tile.image, 2 * channel + 1, y, x);
  }
}

// A block is a tile of one offset group. Unless Projected, each gradient in `rows` is replaced by
// its sample, so that the corners are loaded once for both.
template <typename T, int N, bool Projected>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? 2
                                                 : Projected    ? 4
                                                                : 3)
    coordinate_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  Corners<T, N>* table = shared_memory<Corners<T, N>>();
  const unsigned groups = Projected ? 1 : a.shape.offset_groups;
  const int group = blockIdx.x % groups, lanes = a.tiling.lanes, lane = threadIdx.x & (lanes - 1);
  unsigned block = blockIdx.x / groups;
  const Range taps = take_taps<Projected>(a, block);
  const Tile tile(a.tiling, block, a.shape.out_height, a.shape.out_width);
  const int count = a.tasks * taps.count * tile.size;
  A* sums = reinterpret_cast<A*>(table + count);  // [dy, dx, mask][row of the table]
  for (int i = threadIdx.x; i < 3 * count; i += blockDim.x) sums[i] = 0;
  fill_table(a, tile, {group, 1}, taps, table);

  const int pitch = a.channels * (Projected ? taps.count : 1), tap_pitch = a.group_channels;
  const Index row_length = Index(a.channels) * (Projected ? 1 : a.shape.taps);
  const int end = (group + 1) * a.offset_group_channels;
  for (int first = end - a.offset_group_channels; first < end; first += lanes * N) {
    // A spare lane must still reach the shuffles. It repeats the last vector, with no gradient.
    const int channel = lesser(first + lane * N, end - N);
    const T* cells = image_cells<T>(a, tile, pitch) + channel;
    const Index place =
        Projected ? channel : place_in_columns(a, channel) + Index(taps.first) * tap_pitch;
    for (int item = threadIdx.x / lanes; item < a.tasks * tile.size; item += blockDim.x / lanes) {
      const int task = Projected && item >= tile.size;
      const bool live = tile.y(item) < a.shape.out_height && tile.x(item) < a.shape.out_width &&
                        first + lane * N < end;
      T* row = row_of<T>(a, tile, item, task, row_length) + place;
      const T* source = cells;
      Packed<T, N> next = load_mutable<N>(row, live);
      int index = task * taps.count * tile.size + tile.cell(item);
#pragma unroll 3
      for (int tap = 0; tap < taps.count; ++tap, index += tile.size) {
        const Corners<T, N> corners = table[index];
        Packed<T, N> values[4];
        corners.load_from(source, a.shape.width, pitch, values);
        A grads[N], own[N] = {}, dots[4] = {};
        widen<T>(next, grads);
        if (!Projected && live && tap + 1 < taps.count) next = load_mutable<N>(row + tap_pitch);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          A features[N];
          widen<T>(values[corner], features);
#pragma unroll
          for (int i = 0; i < N; ++i) {
            dots[corner] += grads[i] * features[i];
            own[i] += corners.sample().weight(corner) * features[i];
          }
        }
        if (!Projected && live) store(row, own);
        if (Projected) source += tap_pitch;
        if (!Projected) row += tap_pitch;
        const SampleGradient<A> grad = sample_gradient(corners.sample(), dots);
        A results[3] = {grad.dy, grad.dx, grad.mask};
#pragma unroll
        for (int distance = 16; distance > 0; distance /= 2) {
          if (distance >= lanes) continue;
#pragma unroll
          for (int i = 0; i < 3; ++i)
            results[i] += __shfl_xor_sync(kWholeWarp, results[i], distance);
        }
        if (lane != 0) continue;
#pragma unroll
        for (int i = 0; i < 3; ++i) sums[i * count + index] += results[i];
      }
    }
  }
  __syncthreads();
  write_coordinate_grads(a, tile, group, taps, table, sums);
}

Arguments arguments_for(const Sampling& sampling, bool for_gradient) {
  Arguments a{};
  static_cast<Sampling&>(a) = sampling;
  a.block_taps = int(even_share(a.shape.taps, kMostProjectedTaps));
  a.for_gradient = for_gradient;
  return a;
}

// `across` blocks share a tile, and each has `groups` offset groups in its table.
Grid fit(Arguments& a, Index across, int groups, Index row_bytes, int most_threads) {
  const auto blocks = [&] {
    return a.shape.batch * a.tiling.tiles(a.shape.out_height, a.shape.out_width) * across *
           ceil_div(a.shape.taps, a.block_taps);
  };
  const auto bytes = [&] { return row_bytes * a.tasks * groups * a.block_taps * a.tiling.cells(); };
  shrink_for_small_maps(a.tiling, groups, blocks);
  while (bytes() > kSharedBytes) a.tiling.halve();
  return {blocks(), block_threads(a.tasks * a.tiling.cells(), a.tiling, most_threads), bytes()};
}

}  // namespace

void sample(const Sampling& sampling, const Tensor& bias, bool for_gradient, Stream stream) {
  Arguments a = arguments_for(sampling, for_gradient);
  a.bias = bias.data;
  with_kernel_for(a, [&](auto zero, auto width, auto projected) {
    using T = decltype(zero);
    constexpr int N = decltype(width)::value;
    a.tiling = {projected ? 2 : 4, 4, power_of_two(a.channels / N, 32)};
    const int block_channels = a.tiling.lanes * N, per_group = a.offset_group_channels;
    // The most offset groups that a block's channels can straddle.
    const int reach = block_channels + per_group - std::gcd(block_channels, per_group);
    const int groups = lesser(int(ceil_div(reach, per_group)), a.shape.offset_groups);
    const Grid grid =
        fit(a, ceil_div(a.channels, block_channels), groups, sizeof(Corners<T, N>), kBlockThreads);
    launch(sample_kernel<T, N, decltype(projected)::value>, grid, stream, a);
  });
}

void coordinate_grads(const Sampling& sampling, const DeformCall& grads, bool flat_at_minus_one,
                      Stream stream) {
  Arguments a = arguments_for(sampling, true);
  a.flat_at_minus_one = flat_at_minus_one;
  for (int task = 0; task < a.tasks; ++task) {
    a.grad_offsets[task] = grads.offsets[task], a.grad_masks[task] = grads.masks[task];
  }
  with_kernel_for(a, [&](auto zero, auto width, auto projected) {
    using T = decltype(zero);
    constexpr int N = decltype(width)::value;
    const int lanes = power_of_two(a.offset_group_channels / N, projected ? 8 : 16);
    // The items fill whole warps, since every thread must reach the shuffles.
    a.tiling = {greater(4, 8 / lanes), 4, lanes};
    const Grid grid =
        fit(a, a.shape.offset_groups, 1, sizeof(Corners<T, N>) + 3 * sizeof(Wide<T>), 128);
    launch(coordinate_kernel<T, N, decltype(projected)::value>, grid, stream, a);
  });
}

}  // namespace fastheads::cuda
