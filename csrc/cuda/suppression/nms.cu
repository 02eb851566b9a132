// Greedy NMS: by falling score, a box stays unless its IoU with a box of its label that stayed is
// over the threshold. torch sorts; nothing waits for the host.
//
// Boxes go 64 to a "word" of bits. overlap_kernel finds all pairs that overlap, and sweep_kernel
// walks each list a word at a time; both were timed on an H100. Rows of that table are made in
// slices that fit the scratch limit. If few boxes are wanted, few_kernel needs no table: it tests
// each word against the survivors so far, and stops when it has enough.
#include "cuda/launch.cuh"
#include "cuda/views.h"

namespace fastheads::cuda {
namespace {

using Word = unsigned long long;

constexpr int kSweepThreads = 1024, kMostFew = 512;

struct Arguments {
  NmsCall call;
  Tensor order, output;
  Word* overlaps;  // [list, row of the slice, word]
  Word* removed;   // [list, word], from one slice to the next
  int* kept;       // [list], likewise
  int length, words, first_word, slice_words;
  double threshold;
  bool has_shared_bits;
};

template <typename A>
struct Box {
  A x1, y1, x2, y2, area;
  Index label;
};

FH_DEVICE float product(float a, float b) { return __fmul_rn(a, b); }  // never fused into a sum
FH_DEVICE double product(double a, double b) { return __dmul_rn(a, b); }

FH_DEVICE Index index_at(const Arguments& a, Index list, int rank) {
  return *a.order.at<Index>(list, rank);
}

FH_DEVICE bool is_candidate(const Arguments& a, Index list, int rank) {
  return rank < a.length &&
         read_any<double>(a.call.scores, list, index_at(a, list, rank)) > -HUGE_VAL;
}

template <typename A>
FH_DEVICE Box<A> read_box(const Arguments& a, Index list, int rank) {
  const Index index = index_at(a, list, lesser(rank, a.length - 1));
  const auto corner = [&](int part) { return read_any<A>(a.call.boxes, list, index, part); };
  Box<A> box{corner(0), corner(1), corner(2), corner(3), 0, 0};
  box.area = product(box.x2 - box.x1, box.y2 - box.y1);
  if (a.call.labels) box.label = *a.call.labels.at<Index>(list, index);
  return box;
}

template <typename A>
FH_DEVICE bool overlaps(const Box<A>& one, const Box<A>& other, A threshold) {
  const A width = greater(A(0), lesser(one.x2, other.x2) - greater(one.x1, other.x1));
  const A height = greater(A(0), lesser(one.y2, other.y2) - greater(one.y1, other.y1));
  const A shared = product(width, height);
  return (shared > 0 || threshold < 0) && one.label == other.label &&
         shared / (one.area + other.area - shared) > threshold;
}

// One warp settles a word's boxes among themselves, and writes the survivors from place `kept` on.
// Its lane has the rows of boxes `lane` and `lane + 32`.
FH_DEVICE Word settle(const Arguments& a, Index list, int word, Word alive, Word low, Word high,
                      int kept) {
  const int lane = threadIdx.x;
  Word pending = __ballot_sync(kWholeWarp, low != 0);
  pending = (pending | Word(__ballot_sync(kWholeWarp, high != 0)) << 32) & alive;
  for (; pending; pending &= (pending - 1) & alive) {
    const int i = __ffsll(pending) - 1;
    alive &= ~__shfl_sync(kWholeWarp, i < 32 ? low : high, i % 32);
  }
  for (int i = lane; i < 64; i += 32) {
    const int place = kept + __popcll(alive & ((Word(1) << i) - 1));
    if (!(alive >> i & 1) || place >= a.output.size[1]) continue;
    *a.output.at<Index>(list, place) = index_at(a, list, word * 64 + i);
  }
  return alive;
}

FH_DEVICE void pad_output(const Arguments& a, Index list, int kept) {
  for (int i = kept + threadIdx.x; i < a.output.size[1]; i += blockDim.x) {
    *a.output.at<Index>(list, i) = -1;
  }
}

FH_DEVICE void set_bits(Word* word, Word bits) {
  unsigned* halves = reinterpret_cast<unsigned*>(word);
  if (unsigned(bits)) atomicOr(halves, unsigned(bits));
  if (bits >> 32) atomicOr(halves + 1, unsigned(bits >> 32));
}

// A block compares a word of the slice with a word that comes no earlier.
template <typename A>
__global__ void __launch_bounds__(64) overlap_kernel(const __grid_constant__ Arguments a) {
  __shared__ Box<A> others[64];
  const unsigned across = a.words - a.first_word;
  const int word = a.first_word + blockIdx.x % across,
            row_word = blockIdx.x / across % a.slice_words;
  const Index list = blockIdx.x / across / a.slice_words;
  const int own_word = a.first_word + row_word, rank = own_word * 64 + threadIdx.x;
  if (word < own_word || (a.first_word > 0 && a.kept[list] >= a.output.size[1])) return;
  others[threadIdx.x] = read_box<A>(a, list, word * 64 + threadIdx.x);
  __syncthreads();
  if (!is_candidate(a, list, rank)) return;
  const Box<A> box = read_box<A>(a, list, rank);
  Word bits = 0;
  for (int i = word == own_word ? threadIdx.x + 1 : 0; i < lesser(64, a.length - word * 64); ++i) {
    if (overlaps(box, others[i], A(a.threshold))) bits |= Word(1) << i;
  }
  a.overlaps[((list * a.slice_words + row_word) * 64 + threadIdx.x) * a.words + word] = bits;
}

// A block sweeps one list's slice. For each word a warp settles its boxes, and then all warps
// strike out what the survivors overlap.
__global__ void __launch_bounds__(kSweepThreads, 1)
    sweep_kernel(const __grid_constant__ Arguments a) {
  const Index list = blockIdx.x;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Word* const stored = a.removed + list * a.words;
  Word* const removed = a.has_shared_bits ? shared_memory<Word>() : stored;
  int kept = a.first_word > 0 ? a.kept[list] : 0;
  if (a.first_word == 0) {
    for (int i = threadIdx.x; i < a.words * 64; i += kSweepThreads) {
      const unsigned out = __ballot_sync(kWholeWarp, !is_candidate(a, list, i));
      if (lane == 0) reinterpret_cast<unsigned*>(removed)[i / 32] = out;
    }
  } else {
    for (int i = threadIdx.x; i < a.words; i += kSweepThreads) removed[i] = stored[i];
  }
  __syncthreads();
  const int end = lesser(a.first_word + a.slice_words, a.words);
  for (int step = a.first_word; step < end && kept < a.output.size[1]; ++step) {
    const Word* rows = a.overlaps + (list * a.slice_words + step - a.first_word) * 64 * a.words;
    const auto row = [&](int box, int word, bool wanted) {
      return wanted ? rows[Index(box) * a.words + word] : 0;
    };
    if (warp == 0) {
      const Word before = ~removed[step];
      const Word alive = settle(a, list, step, before, row(lane, step, before >> lane & 1),
                                row(lane + 32, step, before >> (lane + 32) & 1), kept);
      __syncwarp();
      if (lane == 0) removed[step] = ~alive;
    }
    __syncthreads();
    kept += __popcll(~removed[step]);
    const unsigned mine = ~removed[step] >> 2 * warp & 3;
    for (int word = step + 1 + lane; mine && word < a.words; word += 32) {
      set_bits(removed + word, row(2 * warp, word, mine & 1) | row(2 * warp + 1, word, mine & 2));
    }
    __syncthreads();
  }
  if (end == a.words) return pad_output(a, list, kept);
  for (int i = threadIdx.x; i < a.words; i += kSweepThreads) stored[i] = removed[i];
  if (threadIdx.x == 0) a.kept[list] = kept;
}

// A block is a list. Sixteen threads share each box of a word.
template <typename A>
__global__ void __launch_bounds__(kSweepThreads, 1)
    few_kernel(const __grid_constant__ Arguments a) {
  __shared__ Box<A> survivors[kMostFew + 64], boxes[64];
  __shared__ Word rows[64], removed, alive;
  __shared__ bool is_last;
  const Index list = blockIdx.x;
  const int box = threadIdx.x % 64, part = threadIdx.x / 64;
  int kept = 0;
  for (int word = 0; word < a.words && kept < a.output.size[1]; ++word) {
    if (part == 0) {
      const int rank = word * 64 + box;
      boxes[box] = read_box<A>(a, list, rank), rows[box] = 0;
      const unsigned out = __ballot_sync(kWholeWarp, !is_candidate(a, list, rank));
      if (box % 32 == 0) reinterpret_cast<unsigned*>(&removed)[box / 32] = out;
      // NaN scores sort first, and -inf last.
      const Index last = index_at(a, list, lesser(rank, a.length - 1));
      if (box == 63) is_last = read_any<double>(a.call.scores, list, last) == -HUGE_VAL;
    }
    __syncthreads();
    const bool stops = is_last;
    const Box<A> own = boxes[box];
    bool goes = false;
    for (int i = part; i < kept; i += 16) goes |= overlaps(survivors[i], own, A(a.threshold));
    if (goes) set_bits(&removed, Word(1) << box);
    Word bits = 0;
    for (int i = greater(4 * part, box + 1); i < 4 * part + 4; ++i) {
      if (overlaps(own, boxes[i], A(a.threshold))) bits |= Word(1) << i;
    }
    set_bits(rows + box, bits);
    __syncthreads();
    if (threadIdx.x < 32) {
      const Word settled = settle(a, list, word, ~removed, rows[box], rows[box + 32], kept);
      if (box == 0) alive = settled;
    }
    __syncthreads();
    if (part == 0 && alive >> box & 1)
      survivors[kept + __popcll(alive & ((Word(1) << box) - 1))] = own;
    kept += __popcll(alive);
    if (stops) break;
  }
  pad_output(a, list, kept);
}

template <typename A>
void suppress(Arguments a, Torch& torch) {
  const Index lists = a.output.size[0];
  a.threshold = a.call.threshold_as<A>();
  if (a.output.size[1] <= kMostFew || a.length == 0) {
    return launch(few_kernel<A>, {lists, kSweepThreads}, torch.stream, a);
  }
  Workspace workspace;
  Tensor overlaps, removed, kept;
  workspace.reserve(removed, DType::kInt64, lists * a.words);
  workspace.reserve(kept, DType::kInt32, lists);
  const Index table_words = lists * 64 * a.words;  // for each word of the slice
  a.slice_words = int(even_share(a.words, workspace.room(torch) / (8 * table_words)));
  workspace.reserve(overlaps, DType::kInt64, a.slice_words * table_words);
  workspace.allocate(torch, DType::kInt64);
  a.overlaps = overlaps.at<Word>(), a.removed = removed.at<Word>(), a.kept = kept.at<int>();
  a.has_shared_bits = 8 * Index(a.words) <= lesser(Index(kSharedBytes), torch.scratch_bytes);
  for (a.first_word = 0; a.first_word < a.words; a.first_word += a.slice_words) {
    launch(overlap_kernel<A>, {lists * a.slice_words * (a.words - a.first_word), 64}, torch.stream,
           a);
    launch(sweep_kernel, {lists, kSweepThreads, a.has_shared_bits ? 8 * a.words : 0}, torch.stream,
           a);
  }
}

}  // namespace

void forward(const NmsCall& call, const Tensors& outputs, Torch& torch) {
  Arguments a{call, torch.argsort_descending(call.scores), outputs[0]};
  a.length = int(call.boxes.size[1]), a.words = int(ceil_div(a.length, 64));
  call.boxes.dtype == DType::kFloat64 ? suppress<double>(a, torch) : suppress<float>(a, torch);
}

}  // namespace fastheads::cuda
