// The transpose of pooling: grad[image, c, y, x] = gate[image, c] * sum over RoIs r and bins i, j
// of row weight[r, i, y] * column weight[r, j, x] * pooled grad[r, c, i, j].
//
// A block owns a tile of one map. It finds the patches that touch the tile, sums them in their
// order and writes the tile once: no atomics, no zero fill, and the same bits on every run.
//
// unpool_rows_kernel gives a warp one row of the tile, with a lane for each vector of channels; its
// constants were swept on an H100. unpool_cells_kernel gives a thread one cell, and deals the
// patches out among the threads that are left. It serves few channels. It also serves "crowded"
// tiles, which so many patches touch that one block would hold up the rest: the first launch only
// lists those, and a second cuts each into many small tiles.
#include "cuda/roi/patches.cuh"

namespace fastheads::cuda {
namespace {

constexpr int kTileSide = 8, kRowCells = 4;

struct Arguments {
  Tensor maps[kMaxLevels], pooled_grads, gate;
  unsigned first_tile[kMaxLevels];  // the coarsest level, whose lists are longest, goes first
  const Extent* extents;
  const Patch* patches;
  const int* image_ends;
  int* crowded;  // a count, then the numbers of those blocks
  int most_patches, channels;
  Tiling tiling, part;  // of the first launch, and what this one cuts those tiles into
  bool accumulate, is_second;
};

struct Region {
  int level, image, top, left, first_vector;

  FH_DEVICE Region(const Arguments& a, unsigned block, int vectors) {
    const unsigned slices = parts_of(vectors, a.tiling.lanes);
    unsigned tile = block / slices;
    for (level = 0; tile < a.first_tile[level];) ++level;
    tile -= a.first_tile[level];
    const unsigned across = parts_of(unsigned(a.maps[level].size[3]), a.tiling.width);
    const unsigned down = parts_of(unsigned(a.maps[level].size[2]), a.tiling.height);
    left = tile % across * a.tiling.width, top = tile / across % down * a.tiling.height;
    image = tile / across / down, first_vector = block % slices * a.tiling.lanes;
  }
};

// A block's shared memory: the patches that touch its tile, and a batch of their weights.
template <typename A>
struct Batches {
  static constexpr int kScan = 1024, kBatch = 32;

  alignas(16) A weights[kBatch][2][kPatchSide][kTileSide];  // [patch, axis, bin, cell]
  Index first_grads[kBatch];
  bool column_touches[kBatch][8];
  unsigned hits[kScan / 32];
  short found[kScan];

  // Calls body(number of patches) for each batch. Gives up, with false, if the tile is crowded.
  template <typename Body>
  FH_DEVICE bool for_each(const Arguments& a, const Region& region, int height, int width,
                          Body&& body) {
    const int end = a.image_ends[region.image];
    int allowed = a.most_patches;
    for (int base = region.image ? a.image_ends[region.image - 1] : 0; base < end; base += kScan) {
      const int count = scan(a, region, height, width, base, end);
      if ((allowed -= count) < 0) return false;
      for (int done = 0; done < count; done += kBatch) {
        const int batch = lesser(int(kBatch), count - done);
        weigh(a, region, height, width, base, done, batch);
        body(batch);
        __syncthreads();
      }
    }
    return true;
  }

  FH_DEVICE int scan(const Arguments& a, const Region& region, int height, int width, int base,
                     int end) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int round = 0; round < kScan / kBlockThreads; ++round) {
      const int i = round * kBlockThreads + threadIdx.x;
      const Extent extent = base + i < end ? a.extents[base + i] : Extent::nowhere();
      const unsigned word = __ballot_sync(
          kWholeWarp, extent.meets(region.level, region.top, region.left, height, width));
      if (lane == 0) hits[i / 32] = word;
    }
    __syncthreads();
    unsigned word = hits[lane];
    int place = warp_prefix_sum(__popc(word));
    const int count = __shfl_sync(kWholeWarp, place, 31);
    for (place -= __popc(word); threadIdx.x < 32 && word; word &= word - 1) {
      found[place++] = short(lane * 32 + __ffs(word) - 1);
    }
    __syncthreads();
    return count;
  }

  // A thread is a bin of one axis of one patch.
  FH_DEVICE void weigh(const Arguments& a, const Region& region, int height, int width, int base,
                       int done, int batch) {
    for (int i = threadIdx.x; i < batch * 2 * kPatchSide; i += kBlockThreads) {
      const int bin = i % kPatchSide, axis = i / kPatchSide % 2, q = i / kPatchSide / 2;
      const Patch& patch = a.patches[base + found[done + q]];
      const Tensor& grads = a.pooled_grads;
      if (bin == 0 && axis == 0) {
        first_grads[q] = patch.roi * grads.stride[0] + patch.first_bins[0] * grads.stride[2] +
                         patch.first_bins[1] * grads.stride[3];
      }
      A* own = weights[q][axis][bin];
      for (int k = 0; k < kTileSide; ++k) own[k] = 0;
      bool touches = false;
      if (patch.first_bins[axis] + bin < grads.size[2 + axis]) {
        const int from = axis ? region.left : region.top, cells = axis ? width : height;
        BinCells<A> under(patch.axes[axis], patch.first_bins[axis] + bin,
                          int(a.maps[region.level].size[2 + axis]), from);
        while (under.next() && under.cell < from + cells) {
          if (under.cell >= from) own[under.cell - from] = under.weight, touches = true;
        }
      }
      if (axis) column_touches[q][bin] = touches;
    }
    __syncthreads();
  }
};

FH_DEVICE void leave_for_second_launch(const Arguments& a) {
  if (threadIdx.x == 0) a.crowded[1 + atomicAdd(a.crowded, 1)] = int(blockIdx.x);
}

template <typename A, int N>
FH_DEVICE void read_gates(const Arguments& a, int image, int channel, A (&gates)[N]) {
#pragma unroll
  for (int c = 0; c < N; ++c) gates[c] = 1;
  if (!a.gate) return;
  with_any<A>(a.gate, image, channel, 0, 0, [&](auto* gate) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      gates[c] = A(Wide<std::remove_pointer_t<decltype(gate)>>(gate[c * a.gate.stride[1]]));
    }
  });
}

template <typename T, int N>
FH_DEVICE void write_cell(const Arguments& a, T* cell, Wide<T> (&total)[N],
                          const Wide<T> (&gates)[N]) {
#pragma unroll
  for (int c = 0; c < N; ++c) total[c] *= gates[c];
  if (a.accumulate) add<T>(total, 1, load_mutable<N>(cell));
  store(cell, total);
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) < 8 ? 3 : 2)
    unpool_rows_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  constexpr int N = kVectorWidth<T>, kInFlight = 4;
  __shared__ Batches<A> batches;
  const Region region(a, blockIdx.x, a.channels / N);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // A spare lane must still reach the ballots. It repeats the last vector, and writes nothing.
  const int channel = lesser((region.first_vector + lane) * N, a.channels - N);
  const int row_pitch = int(a.pooled_grads.stride[2]);
  A total[kRowCells][N] = {};
  const bool is_done = batches.for_each(a, region, kTileSide, kRowCells, [&](int batch) {
    for (int q = 0; q < batch; ++q) {
      const A own = lane < kPatchSide ? batches.weights[q][0][lane][warp] : A(0);
      const unsigned columns =
          __ballot_sync(kWholeWarp, lane < kPatchSide && batches.column_touches[q][lane]);
      const int first = __ffs(columns) - 1, end = 32 - __clz(columns);
      const T* grads =
          static_cast<const T*>(a.pooled_grads.data) + batches.first_grads[q] + channel;
      for (unsigned rows = __ballot_sync(kWholeWarp, own != 0 && columns); rows; rows &= rows - 1) {
        const int i = __ffs(rows) - 1;
        const A row_weight = __shfl_sync(kWholeWarp, own, i);
        for (int j = first; j < end; j += kInFlight) {
          Packed<T, N> values[kInFlight];
#pragma unroll
          for (int u = 0; u < kInFlight; ++u) {
            values[u] = load<N>(grads + (i * row_pitch + (j + u) * a.channels), j + u < end);
          }
#pragma unroll
          for (int u = 0; u < kInFlight; ++u) {
            if (j + u >= end) break;
            A grad[N];
            widen<T>(values[u], grad);
#pragma unroll
            for (int x = 0; x < kRowCells; ++x) {
              const A weight = row_weight * batches.weights[q][1][j + u][x];
              if (weight == 0) continue;  // also keeps an infinity out of the cells beside it
#pragma unroll
              for (int c = 0; c < N; ++c) total[x][c] += weight * grad[c];
            }
          }
        }
      }
    }
  });
  if (!is_done) return leave_for_second_launch(a);
  const Tensor& map = a.maps[region.level];
  if (region.top + warp >= map.size[2] || (region.first_vector + lane) * N >= a.channels) return;
  A gates[N];
  read_gates(a, region.image, channel, gates);
  T* row = map.at<T>(region.image, channel, region.top + warp, region.left);
#pragma unroll
  for (int x = 0; x < kRowCells; ++x) {
    if (region.left + x < map.size[3]) write_cell(a, row + x * a.channels, total[x], gates);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads, 2)
    unpool_cells_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  __shared__ Batches<A> batches;
  __shared__ A partial_sums[N][kBlockThreads];
  const Tiling& part = a.part;
  // A "team" of threads covers the tile once, and takes every `teams`th patch.
  const int team_size = part.cells() * part.lanes, teams = kBlockThreads / team_size;
  const int team = threadIdx.x / team_size, cell = threadIdx.x % team_size / part.lanes;
  const int y = cell / part.width, x = cell % part.width;
  const int across = a.tiling.width / part.width, down = a.tiling.height / part.height;
  const int parts = across * down * (a.tiling.lanes / part.lanes);
  const Index items = a.is_second ? Index(a.crowded[0]) * parts : gridDim.x;
  const Index* strides = a.pooled_grads.stride;
  for (Index item = blockIdx.x; item < items; item += gridDim.x) {
    Region region(a, a.is_second ? a.crowded[1 + item / parts] : unsigned(item), a.channels / N);
    const int index = a.is_second ? int(item % parts) : 0;
    region.left += index % across * part.width, region.top += index / across % down * part.height;
    const int channel =
        (region.first_vector + index / across / down * part.lanes + threadIdx.x % part.lanes) * N;
    const Tensor& map = a.maps[region.level];
    const bool live =
        channel < a.channels && region.top + y < map.size[2] && region.left + x < map.size[3];
    A total[N] = {};
    const bool is_done = batches.for_each(a, region, part.height, part.width, [&](int batch) {
      for (int q = team; live && q < batch; q += teams) {
        const T* grads = a.pooled_grads.at<T>(0, channel) + batches.first_grads[q];
        A column_weights[kPatchSide];
#pragma unroll
        for (int j = 0; j < kPatchSide; ++j) column_weights[j] = batches.weights[q][1][j][x];
#pragma unroll 1
        for (int i = 0; i < kPatchSide; ++i) {
          const A row_weight = batches.weights[q][0][i][y];
          if (row_weight == 0) continue;
          Packed<T, N> values[kPatchSide];
#pragma unroll
          for (int j = 0; j < kPatchSide; ++j) {
            values[j] = load<N>(grads + i * strides[2] + j * strides[3], column_weights[j] != 0);
          }
#pragma unroll
          for (int j = 0; j < kPatchSide; ++j)
            add<T>(total, row_weight * column_weights[j], values[j]);
        }
      }
    });
    if (!is_done) return leave_for_second_launch(a);
#pragma unroll
    for (int c = 0; c < N; ++c) partial_sums[c][threadIdx.x] = total[c];
    __syncthreads();
    if (live && team == 0) {
      for (int other = threadIdx.x + team_size; other < kBlockThreads; other += team_size) {
#pragma unroll
        for (int c = 0; c < N; ++c) total[c] += partial_sums[c][other];
      }
      A gates[N];
      read_gates(a, region.image, channel, gates);
      write_cell(a, map.at<T>(region.image, channel, region.top + y, region.left + x), total,
                 gates);
    }
    __syncthreads();
  }
}

// How the first launch covers the maps.
struct Layout {
  Tiling tiling;
  bool has_vectors, by_rows;
  Index slices, blocks;

  Layout(const RoiCall& call, const RoiCall& grads) {
    const Index channels = call.features[0].size[1],
                width = 16 / item_bytes(call.features[0].dtype);
    has_vectors = channels >= kFewChannels && channels % width == 0;
    const Index vectors = has_vectors ? channels / width : channels;
    // Offsets within a patch's gradients are 32-bit there.
    by_rows = has_vectors && vectors >= 16 && channels * call.output_size[1] < (1 << 28);
    tiling = by_rows ? Tiling{kTileSide, kRowCells, 32}
                     : Tiling{kTileSide, kTileSide, power_of_two(vectors, 16)};
    slices = ceil_div(vectors, tiling.lanes);
    for (;; tiling.halve()) {
      blocks = 0;
      for (const Tensor& map : grads.features) blocks += tiles(map) * slices;
      const int team_size = tiling.cells() * tiling.lanes;
      const bool fills_gpu = blocks >= 400 || team_size <= 16;
      if (by_rows || (team_size <= kBlockThreads && fills_gpu)) break;
    }
  }

  Index tiles(const Tensor& map) const {
    return map ? map.size[0] * tiling.tiles(map.size[2], map.size[3]) : 0;
  }
};

}  // namespace

void RoiLists::reserve(Workspace& workspace, const RoiCall& call, Index rois,
                       const RoiCall& grads) {
  const Index count = rois * patches_per_roi(call);
  workspace.reserve(extents, DType::kInt32, count * Index(sizeof(Extent) / 4));
  workspace.reserve(patches, DType::kInt32, count * Index(sizeof(Patch) / 4));
  workspace.reserve(image_ends, DType::kInt32, call.features[0].size[0]);
  workspace.reserve(crowded, DType::kInt32, 1 + Layout(call, grads).blocks);
}

void unpool(const RoiCall& call, const RoiLists& lists, const Tensor& pooled_grads,
            const RoiCall& grads, bool accumulate, Stream stream) {
  const Layout layout(call, grads);
  Arguments a{};
  Index tiles = 0;
  for (int level = kMaxLevels - 1; level >= 0; --level) {
    a.maps[level] = grads.features[level];
    // A level with no gradient is passed over.
    a.first_tile[level] = a.maps[level] ? unsigned(tiles) : 0xffffffff;
    tiles += layout.tiles(a.maps[level]);
  }
  a.pooled_grads = pooled_grads, a.gate = call.gate, a.accumulate = accumulate;
  a.extents = lists.extents.at<Extent>(), a.patches = lists.patches.at<Patch>();
  a.image_ends = lists.image_ends.at<int>(), a.crowded = lists.crowded.at<int>();
  a.channels = int(pooled_grads.size[1]);
  a.tiling = a.part = layout.tiling;

  // A second launch has eight or more teams in a block, and so is that many times as fast on a
  // tile.
  const Tiling small{1, lesser(a.tiling.width, kRowCells), lesser(a.tiling.lanes, 8)};
  const Index parts = a.tiling.cells() * a.tiling.lanes / (small.cells() * small.lanes);
  const int patches = int(call.rois.size[0] * patches_per_roi(call));
  a.most_patches = parts > 1 ? greater(128, patches / 8) : patches;
  with_vectors(pooled_grads.dtype, a.channels, layout.has_vectors, [&](auto zero, auto width) {
    using T = decltype(zero);
    const auto cells_kernel = unpool_cells_kernel<T, decltype(width)::value>;
    launch(layout.by_rows ? unpool_rows_kernel<T> : cells_kernel, {layout.blocks}, stream, a);
    if (patches <= a.most_patches) return;
    a.part = small, a.most_patches = patches, a.is_second = true;
    launch(cells_kernel, {lesser(layout.blocks * parts, Index(512))}, stream, a);
  });
}

}  // namespace fastheads::cuda
