// pooled[r, c, i, j] = gate[image, c] * sum over y, x of row weight[r, i, y] * column weight[r, j,
// x]
//                      * map[image, c, y, x]
//
// pool_kernel gives a block one RoI, which it plans in shared memory; its constants were swept on
// an H100. Where that would leave lanes idle or need too much memory, pool_elements_kernel gives a
// thread one output, and reads the maps as they lie.
#include "cuda/roi/bins.cuh"

namespace fastheads::cuda {
namespace {

struct Arguments {
  RoiCall call;
  Tensor pooled;
  bool for_gradient, is_planar;
  int lanes;
  int patch_rows, patch_columns;  // a block's bins: whole rows of them, or part of one row
  int row_terms, bin_terms;       // see Plan
  int term_words;                 // the 16-byte words of shared memory that all terms take
};

template <typename A>
struct alignas(2 * sizeof(A)) Term {
  int offset;  // of a row or a column in the map, in elements
  A weight;
};

constexpr int kPatchBins = 64, kMostLanes = 32;

// Each bin of each axis has a list of terms. With a fixed sampling ratio each list has room for
// `bin_terms`. Otherwise neighbouring bins share at most two cells, which places the lists without
// a scan. The columns' lists start at `row_terms`.
struct Plan {
  static int terms(const RoiCall& call, int axis, int bins) {
    if (call.sampling_ratio > 0) return 2 * call.sampling_ratio * bins;
    Index side = 0;
    for (int level = 0; level < call.level_count; ++level) {
      side = greater(side, call.features[level].size[2 + axis]);
    }
    return int(axis_capacity(side, bins));
  }

  int2 lists[kPatchBins + 1];  // begin and end: the rows', then the columns'
  // The block's share. As volatile, it is read where it is used and leaves the registers to loads.
  const void* volatile map;
  void* volatile pooled;
  volatile int bins, columns, channels;
  volatile bool is_nan;
};

// A block is a patch of one RoI's bins by `lanes` vectors of channels.
struct Share {
  Index index;
  int first_row, first_column, first_channel;

  FH_DEVICE Share(const Arguments& a, int block_channels) {
    const unsigned slices = parts_of(unsigned(a.pooled.size[1]), block_channels);
    const unsigned down = parts_of(a.call.output_size[0], a.patch_rows);
    const unsigned across = parts_of(a.call.output_size[1], a.patch_columns);
    first_channel = blockIdx.x % slices * block_channels;
    first_column = blockIdx.x / slices % across * a.patch_columns;
    first_row = blockIdx.x / slices / across % down * a.patch_rows;
    index = blockIdx.x / slices / across / down;
  }
};

// An item is a bin of one axis.
template <typename T>
FH_DEVICE void plan_bin(const Arguments& a, const Share& share, int item, Plan& plan,
                        Term<Wide<T>>* terms) {
  const Roi roi = read_roi_or_padding(a.call, share.index);
  const Tensor& map = a.call.features[roi.level];
  if (item == 0) {
    plan.map = map.at<T>(roi.image) + share.first_channel;
    plan.pooled =
        a.pooled.at<T>(share.index, share.first_channel, share.first_row, share.first_column);
    plan.columns = lesser(a.patch_columns, a.call.output_size[1] - share.first_column);
    plan.bins = lesser(a.patch_rows, a.call.output_size[0] - share.first_row) * plan.columns;
    plan.channels = int(map.size[1]) - share.first_channel;
    plan.is_nan = roi.status != RoiStatus::kValid && !a.for_gradient;
  }
  const bool is_column = item >= a.patch_rows;
  const int own = is_column ? item - a.patch_rows : item;
  const int bin = (is_column ? share.first_column : share.first_row) + own;
  if (bin >= a.call.output_size[is_column]) return;
  const int pitch = int(map.size[1] * (is_column ? 1 : map.size[3]));
  BinCells<Wide<T>> cells(is_column ? roi.axes[1] : roi.axes[0], bin, int(map.size[2 + is_column]));
  const int begin =
      (is_column ? a.row_terms : 0) + (a.bin_terms ? own * a.bin_terms : cells.base() + 2 * own);
  int end = begin;
  while (cells.next()) terms[end++] = {cells.cell * pitch, cells.weight};
  plan.lists[item] = {begin, end};
}

// Copies a block's [channel, bin] outputs from shared memory.
template <typename T, int N>
FH_DEVICE void write_planar(const Arguments& a, const Plan& plan, const T* planar) {
  const int bins = plan.bins, elements = lesser(a.lanes * N, int(plan.channels)) * bins;
  T* pooled = static_cast<T*>(plan.pooled);
  if (N > 1 && bins == a.pooled.stride[1]) {  // they are one run of memory
    for (int i = threadIdx.x; i < elements / N; i += blockDim.x) {
      reinterpret_cast<uint4*>(pooled)[i] = reinterpret_cast<const uint4*>(planar)[i];
    }
    return;
  }
  for (int i = threadIdx.x; i < elements; i += blockDim.x) {
    pooled[i / bins * a.pooled.stride[1] + i % bins] = planar[i];
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) < 8 ? 3 : 2)
    pool_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  constexpr int kInFlight = 8;
  __shared__ Plan plan;
  __shared__ A gates[kMostLanes * N];
  Term<A>* terms = shared_memory<Term<A>>();
  T* planar = reinterpret_cast<T*>(shared_memory<uint4>() + a.term_words);
  const Share share(a, a.lanes * N);
  for (int item = threadIdx.x; item < a.patch_rows + a.patch_columns; item += blockDim.x) {
    plan_bin<T>(a, share, item, plan, terms);
  }
  for (int c = threadIdx.x; a.call.gate && c < a.lanes * N; c += blockDim.x) {
    const Index image = image_of(a.call, share.index), channel = share.first_channel + c;
    gates[c] =
        image >= 0 && channel < a.pooled.size[1] ? read_any<A>(a.call.gate, image, channel) : 1;
  }
  __syncthreads();

  for (int item = threadIdx.x;; item += blockDim.x) {
    const int bin = item >> (__ffs(a.lanes) - 1), within = (item & (a.lanes - 1)) * N;
    if (bin >= plan.bins || within >= plan.channels) break;
    const T* map = pinned(static_cast<const T*>(plan.map) + within);
    const unsigned columns = plan.columns;
    const int2 ys = plan.lists[bin / columns], xs = plan.lists[a.patch_rows + bin % columns];
    const A start = plan.is_nan ? not_a_number<A>() : A(0);
    A total[N];
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] = start;
    // One flat loop over the bin's cells keeps kInFlight loads going, whatever the bin's shape.
    for (int y = xs.x < xs.y ? ys.x : ys.y, x = xs.x; y < ys.y;) {
      Packed<T, N> values[kInFlight];
      A weights[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const Term<A> row = y < ys.y ? terms[y] : Term<A>{}, column = terms[x];
        weights[u] = row.weight * column.weight;
        // Deciding by the weight makes the compiler multiply first, and so free a register.
        values[u] = load<N>(advanced(map, row.offset + column.offset, sizeof(T)), weights[u] != 0);
        if (++x == xs.y) x = xs.x, ++y;
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) add<T>(total, weights[u], values[u]);
    }
    if (a.call.gate) {
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] *= gates[within + i];
    }
    if (a.is_planar) {
      const int bins = plan.bins;
#pragma unroll
      for (int i = 0; i < N; ++i) planar[(within + i) * bins + bin] = T(total[i]);
    } else {
      store(static_cast<T*>(plan.pooled) + bin * a.pooled.size[1] + within, total);
    }
  }
  if (!a.is_planar) return;
  __syncthreads();
  write_planar<T, N>(a, plan, planar);
}

// A thread is an output. Neighbours take neighbouring channels if `lanes` is set, and else bins.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    pool_elements_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  Roi* rois = shared_memory<Roi>();
  const unsigned width = a.call.output_size[1], bins = a.call.output_size[0] * width;
  const Index channels = a.pooled.size[1], per_roi = channels * bins;
  const Index start = Index(blockIdx.x) * kBlockThreads, first_roi = start / per_roi;
  const Index before = start - first_roi * per_roi;
  if (threadIdx.x * per_roi < before + kBlockThreads) {
    rois[threadIdx.x] = read_roi_or_padding(a.call, first_roi + threadIdx.x);
  }
  __syncthreads();
  const Index own = (before + threadIdx.x) / per_roi,
              element = before + threadIdx.x - own * per_roi;
  if (first_roi + own >= a.pooled.size[0]) return;
  const Index inner = a.lanes ? channels : bins, outer = element / inner;
  const Index channel = a.lanes ? element - outer * inner : outer;
  const unsigned bin = unsigned(a.lanes ? outer : element - outer * inner);
  const Roi& roi = rois[own];
  A total = a.for_gradient ? A(0) : not_a_number<A>();
  if (roi.status == RoiStatus::kValid) {
    const Tensor& map = a.call.features[roi.level];
    const T* plane = map.at<T>(roi.image, channel);
    const Index row_stride = map.stride[2], column_stride = map.stride[3];
    const BinCells<A> first_column(roi.axes[1], bin % width, int(map.size[3]));
    total = 0;
    for (BinCells<A> rows(roi.axes[0], bin / width, int(map.size[2])); rows.next();) {
      const T* row = plane + rows.cell * row_stride;
      A sum = 0;
      for (BinCells<A> columns = first_column; columns.next();) {
        sum += columns.weight * A(row[columns.cell * column_stride]);
      }
      total += rows.weight * sum;
    }
    if (a.call.gate) total *= read_any<A>(a.call.gate, roi.image, channel);
  }
  *a.pooled.at<T>(first_roi + own, channel, bin / width, bin % width) = T(total);
}

// Sets the patch and the terms. The result bounds the shared memory that those take.
Index plan_patches(Arguments& a) {
  const int* bins = a.call.output_size;
  a.patch_columns = int(even_share(bins[1], kPatchBins));
  a.patch_rows = a.patch_columns < bins[1] ? 1 : int(even_share(bins[0], kPatchBins / bins[1]));
  a.bin_terms = 2 * greater(a.call.sampling_ratio, 0);
  a.row_terms = Plan::terms(a.call, 0, a.patch_rows);
  const Index terms = Index(a.row_terms) + Plan::terms(a.call, 1, a.patch_columns);
  return terms * 2 * item_bytes(wide(a.call.features[0].dtype));
}

bool can_plan(const RoiCall& call) {
  Arguments a{call};
  for (int level = 0; level < call.level_count; ++level) {
    const Tensor& map = call.features[level];
    if (map.size[2] * map.size[3] > 0x7fffffff / map.size[1]) return false;  // Term::offset
  }
  // The planar patch takes at most 16 KB, and the gates and the Plan under 4 KB.
  return call.features[0].size[1] >= kFewChannels && plan_patches(a) <= kSharedBytes - (20 << 10);
}

void pool_elements(Arguments& a, Stream stream) {
  const Tensor& map = a.call.features[0];
  const Index per_roi = element_count(a.pooled) / a.pooled.size[0];
  const Index rois = lesser(ceil_div(kBlockThreads - 1, per_roi) + 1, Index(kBlockThreads));
  a.lanes = map.stride[1] == 1 && map.size[1] >= kFewChannels;
  with_dtype(map.dtype, [&](auto zero) {
    const Grid grid{ceil_div(element_count(a.pooled), kBlockThreads), kBlockThreads,
                    rois * Index(sizeof(Roi))};
    launch(pool_elements_kernel<decltype(zero)>, grid, stream, a);
  });
}

}  // namespace

bool pools_from_pixels(const RoiCall& call) {
  // On an H100, pooling a bin from NCHW a thread to an output took as long as transposing 32 cells.
  constexpr Index kCellsPerBin = 32;
  Index cells = 0;
  for (int level = 0; level < call.level_count; ++level) {
    const Tensor& map = call.features[level];
    if (!is_pixels(map)) cells += map.size[0] * map.size[2] * map.size[3];
  }
  const Index bins = call.rois.size[0] * call.output_size[0] * call.output_size[1];
  return cells <= kCellsPerBin * bins && can_plan(call);
}

void pool(const RoiCall& call, const Tensor& pooled, bool for_gradient, Stream stream) {
  Arguments a{call, pooled, for_gradient, !is_pixels(pooled)};
  bool are_pixels = true;
  for (int level = 0; level < call.level_count; ++level)
    are_pixels &= is_pixels(call.features[level]);
  if (!are_pixels || !can_plan(call)) return pool_elements(a, stream);
  const Index channels = pooled.size[1], term_bytes = round_up(plan_patches(a), 16);
  a.term_words = int(term_bytes / 16);
  with_vectors(pooled.dtype, channels, true, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int N = decltype(width)::value;
    const int bins = a.patch_rows * a.patch_columns;
    a.lanes = power_of_two(channels / N, N == 1 || bins <= 8 ? kMostLanes : 16);
    const Index planar_bytes = a.is_planar ? a.lanes * N * bins * sizeof(T) : 0;
    const Grid grid{pooled.size[0] * ceil_div(channels, a.lanes * N) *
                        ceil_div(call.output_size[0], a.patch_rows) *
                        ceil_div(call.output_size[1], a.patch_columns),
                    int(lesser(round_up(a.lanes * bins, 32), Index(kBlockThreads))),
                    term_bytes + planar_bytes};
    launch(pool_kernel<T, N>, grid, stream, a);
  });
}

}  // namespace fastheads::cuda
