// The transpose of sampling: cell gradient = sum over the samples that touch the cell of their
// weight on it times their row's gradient.
//
// Scattering those terms would need floating-point atomics. Instead the samples are counting-sorted
// into a list for each top-left cell, and each cell sums the four lists around it in registers. The
// lists are in a fixed order, so the sums have the same bits on every run.
#include "cuda/deform/tiles.cuh"

namespace fastheads::cuda {
namespace {

template <typename A>
struct alignas(16) Entry {
  unsigned key;  // the sample's place in `rows`, in units of a group's channels, times 2, plus task
  A down, right, mask;
};

// A "sheet" of lists belongs to an image and one offset group or, if projected, one tap. A top-left
// cell may lie one row or column before the map, and each row of a sheet closes with an empty list,
// whose start is the row's end. So rows need not follow each other in `entries`.
struct Arguments : Sampling {
  int* starts;
  int* next_entry;
  unsigned* keys;
  void* entries;
  Index list_rows;
  Tiling tiling;
  int hop;
  Index list_hop, target_hop;  // what a hop adds to the places in `starts` and `cells`
  bool accumulate;

  FH_DEVICE int* list(unsigned image, int sheet, int top, int left) const {
    const Index sheets = projected ? shape.taps : shape.offset_groups;
    return starts + ((image * sheets + sheet) * (shape.height + 1) + top + 1) * (shape.width + 2) +
           left + 1;
  }
  FH_INLINE Index samples() const {
    return tasks * shape.positions() * shape.offset_groups * shape.taps;
  }
};

enum class Step {
  kCount,  // the lists' lengths; scan_kernel then turns those into their ends
  kFill,   // each list's keys from its end, in any order, which leaves its start
  kRank,   // each entry, at the rank of its key
};

// A thread is a sample.
template <typename A, Step kStep>
__global__ void __launch_bounds__(kBlockThreads) list_kernel(const __grid_constant__ Arguments a) {
  const unsigned plane = unsigned(a.shape.out_cells()), taps = a.shape.taps;
  const unsigned groups = a.shape.offset_groups, batch = unsigned(a.shape.batch);
  unsigned i = blockIdx.x * kBlockThreads + threadIdx.x;
  if (i >= a.samples()) return;
  const unsigned cell = i % plane, tap = (i /= plane) % taps, group = (i /= taps) % groups;
  const unsigned task = (i /= groups) >= batch, image = i - task * batch;
  const unsigned width = a.shape.out_width;
  const Sample<A> s = locate<A>(a, task, image, group, tap, cell / width, cell % width);
  if (!corners_on_map(s, a.shape)) return;
  const unsigned position = image * plane + cell;
  const unsigned key = 2 * (a.projected ? position : position * a.shape.groups * taps + tap) + task;
  int* list = a.list(image, a.projected ? tap : group, s.top, s.left);
  if constexpr (kStep == Step::kCount) {
    atomicAdd(list, 1);
  } else if constexpr (kStep == Step::kFill) {
    a.keys[atomicSub(list, 1) - 1] = key;
  } else {
    int place = list[0];
    for (int other = list[0], end = list[1]; other < end; ++other) place += a.keys[other] < key;
    static_cast<Entry<A>*>(a.entries)[place] = {key, s.down, s.right, s.mask};
  }
}

// A warp is a row of lists. It claims room for them, wherever that falls.
__global__ void __launch_bounds__(kBlockThreads) scan_kernel(const __grid_constant__ Arguments a) {
  const Index row = Index(blockIdx.x) * (kBlockThreads / 32) + threadIdx.x / 32;
  if (row >= a.list_rows) return;
  const int lane = threadIdx.x % 32, length = a.shape.width + 2;
  int* lists = a.starts + row * length;
  int total = 0;
  for (int i = lane; i < length; i += 32) total += lists[i];
  total = warp_sum(total);
  if (total == 0) return;
  int end = __shfl_sync(kWholeWarp, lane == 0 ? atomicAdd(a.next_entry, total) : 0, 0);
  for (int i = lane; i - lane < length; i += 32) {
    const int own = end + warp_prefix_sum(i < length ? lists[i] : 0);
    if (i < length) lists[i] = own;
    end = __shfl_sync(kWholeWarp, own, 31);
  }
}

template <typename A>
FH_DEVICE Entry<A> load_entry(const Entry<A>* source, bool wanted) {
  uint4 words[sizeof(Entry<A>) / 16];
#pragma unroll
  for (unsigned i = 0; i < sizeof(words) / 16; ++i) {
    words[i] = load<4>(reinterpret_cast<const unsigned*>(source) + 4 * i, wanted);
  }
  Entry<A> entry;
  memcpy(&entry, words, sizeof(entry));
  return entry;
}

// A block is a tile of cells by `lanes` vectors of channels. A thread takes every `hop`th row of
// the tile or, if Projected, every `hop`th tap of one cell.
template <typename T, int N, bool Projected>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? 2
                                                 : Projected    ? 4
                                                                : 3)
    gather_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  constexpr int kInFlight = Projected ? 4 : 8;  // projected lists are shorter
  const int taps = Projected ? a.shape.taps : 1, lanes = a.tiling.lanes, item = threadIdx.x / lanes;
  const unsigned across = parts_of(a.channels, lanes * N);
  const Tile tile(a.tiling, blockIdx.x / across, a.shape.height, a.shape.width);
  const unsigned channel = (blockIdx.x % across * lanes + (threadIdx.x & (lanes - 1))) * N;
  const int y = tile.y(item), x = tile.x(item), tap = tile.outer(item);
  if (channel >= unsigned(a.channels) || y >= a.shape.height || x >= a.shape.width || tap >= taps) {
    return;
  }
  const Index place = Projected ? channel : place_in_columns(a, channel);
  const T* first_task = pinned(static_cast<const T*>(a.rows[0]) + place);
  const T* second_task = pinned(static_cast<const T*>(a.rows[Projected]) + place);
  const auto* entries = static_cast<const Entry<A>*>(a.entries);
  const int row_bytes = a.group_channels * int(sizeof(T));
  const Index cell = (Index(tile.image) * a.shape.height + y) * a.shape.width + x;
  T* target = static_cast<T*>(a.cells) + (cell * taps + tap) * a.channels + channel;
  const int sheet = Projected ? tap : channel / a.offset_group_channels;
  const int* above = a.list(tile.image, sheet, y - 1, x - 1);
  for (int left = Projected ? taps - tap : lesser(tile.top + a.tiling.height, a.shape.height) - y;
       left > 0; left -= a.hop, above += a.list_hop, target += a.target_hop) {
    // Two pairs of neighbouring lists: the samples whose top row is y - 1, and then y.
    const int* level = above + a.shape.width + 2;
    const int begin = above[0], above_middle = above[1], above_end = above[2];
    const int level_begin = level[0], level_middle = level[1];
    const int end = level[2] - level_begin + above_end;
    if (!Projected && a.accumulate && begin == end) continue;
    A total[N] = {};
    for (int next = begin; next < end; next += kInFlight) {
      Packed<T, N> values[kInFlight];
      A weights[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const bool is_above = next + u < above_end, exists = next + u < end;
        const int index = is_above ? next + u : next + u - above_end + level_begin;
        const Entry<A> entry = load_entry(entries + index, exists);
        const bool is_left = index < (is_above ? above_middle : level_middle);
        weights[u] = entry.mask * (is_above ? entry.down : 1 - entry.down) *
                     (is_left ? entry.right : 1 - entry.right);
        const T* rows = Projected && (entry.key & 1) ? second_task : first_task;
        // Deciding by the weight makes the compiler multiply first, and so free two registers.
        values[u] = load<N>(advanced(rows, int(entry.key >> 1), row_bytes),
                            Projected ? exists : weights[u] != 0);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) add<T>(total, weights[u], values[u]);
    }
    if (!Projected && a.accumulate) add<T>(total, 1, load_mutable<N>(target));
    store(target, total);
  }
}

Arguments arguments_for(const Sampling& sampling, const SampleLists& lists) {
  Arguments a{};
  static_cast<Sampling&>(a) = sampling;
  const Index starts = SampleLists::start_count(a.shape, a.projected, a.shape.batch);
  a.starts = lists.starts.at<int>();
  a.next_entry = a.starts + starts - 1;
  a.keys = lists.keys.at<unsigned>();
  a.entries = lists.entries.data;
  a.list_rows = starts / (a.shape.width + 2);
  return a;
}

template <typename A>
void sort_in(const Arguments& a, Stream stream) {
  const Grid samples{ceil_div(a.samples(), kBlockThreads)};
  launch(list_kernel<A, Step::kCount>, samples, stream, a);
  launch(scan_kernel, {ceil_div(a.list_rows, kBlockThreads / 32)}, stream, a);
  launch(list_kernel<A, Step::kFill>, samples, stream, a);
  launch(list_kernel<A, Step::kRank>, samples, stream, a);
}

}  // namespace

Index SampleLists::start_count(const DeformShape& shape, bool projected, Index images) {
  const Index sheets = images * (projected ? shape.taps : shape.offset_groups);
  return sheets * (shape.height + 1) * (shape.width + 2) + 1;  // the last is `next_entry`
}

void sort_samples(const Sampling& sampling, const SampleLists& lists, Stream stream) {
  const Arguments a = arguments_for(sampling, lists);
  // Only a single position can get here, since any more are cut into pieces.
  if (greater(a.samples(), a.shape.positions() * a.shape.groups * a.shape.taps) > (1 << 30)) {
    throw std::length_error("fastheads: groups times taps must be at most 2^30 on a GPU");
  }
  a.dtype == DType::kFloat64 ? sort_in<double>(a, stream) : sort_in<float>(a, stream);
}

void gather(const Sampling& sampling, const SampleLists& lists, bool accumulate, Stream stream) {
  Arguments a = arguments_for(sampling, lists);
  a.accumulate = accumulate;
  with_kernel_for(a, [&](auto zero, auto width, auto projected) {
    constexpr int N = decltype(width)::value;
    a.tiling = {projected ? 2 : 4, 4, power_of_two(a.channels / N, 32)};
    const auto blocks = [&] {
      return a.shape.batch * a.tiling.tiles(a.shape.height, a.shape.width) *
             ceil_div(a.channels, a.tiling.lanes * N);
    };
    shrink_for_small_maps(a.tiling, 1, blocks);
    const int items = a.tiling.cells() * (projected ? a.shape.taps : 1);
    const int threads = block_threads(items, a.tiling, kBlockThreads);
    a.hop = threads / a.tiling.lanes / (projected ? a.tiling.cells() : a.tiling.width);
    a.list_hop = Index(a.hop) * (a.shape.width + 2) * (projected ? a.shape.height + 1 : 1);
    a.target_hop = Index(a.hop) * a.channels * (projected ? 1 : a.shape.width);
    launch(gather_kernel<decltype(zero), N, decltype(projected)::value>, {blocks(), threads},
           stream, a);
  });
}

}  // namespace fastheads::cuda
