// Greedy NMS: by falling score, a box stays unless its IoU with a box of its label that stayed is
// over the threshold.
//
// Each label's survivors lie side by side, so that a candidate meets a vector of them at a time,
// and the work ends with the last box wanted. Lists go to threads. Where there are too few for
// that, the threads test a chunk of candidates against the earlier survivors, and one then settles
// the chunk.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/simd/vectors.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
class Suppression {
 public:
  Suppression(const NmsCall& call, Context& context)
      : call_(call), length_(int(call.boxes.size[1])), threshold_(call.threshold_as<T>()) {
    const Index padded = length_ + kStep;
    for (Ranked*& ranked : ranked_) ranked = context.take<Ranked>(length_);
    for (T*& column : survivors_) std::fill_n(column = context.take<T>(padded), padded, T(0));
    groups_ = context.take<Group>(length_ + 1);
    if (!call.labels) return;
    group_of_ = context.take<int>(length_);
    labels_ = context.take<Index>(length_);
  }

  // With `helpers`, their threads share the list.
  void run(Index list, const Tensor& output, const Context* helpers) {
    list_ = list;
    const Ranked* order = sort();
    make_groups(order);
    Index *kept = output.at<Index>(list), *const end = kept + output.size[1];
    for (int first = 0; first < count_ && kept < end; first += kChunk) {
      const int size = lesser(kChunk, count_ - first);
      const bool is_shared = helpers && (kept - output.at<Index>(list)) / group_count_ >= kChunk;
      int tested[kChunk] = {};  // how many of its group's survivors a candidate passed, or -1
      if (is_shared) {
        helpers->parallel_ranges(size, 64, [&](Index begin, Index stop, int) {
          for (Index i = begin; i < stop; ++i) {
            const int index = order[first + i].index;
            const Group& group = group_of(index);
            tested[i] = is_suppressed(box(index), group, 0) ? -1 : group.size;
          }
        });
      }
      for (int i = 0; i < size && kept < end; ++i) {
        const int index = order[first + i].index;
        const Box candidate = box(index);
        Group& group = group_of(index);
        if (tested[i] < 0 || is_suppressed(candidate, group, tested[i])) continue;
        for (int part = 0; part < 5; ++part)
          survivors_[part][group.first + group.size] = candidate[part];
        ++group.size, *kept++ = index;
      }
    }
    std::fill(kept, end, -1);
  }

 private:
  static constexpr int kChunk = 512, kStep = 4 * kLanes<T>;
  using Box = std::array<T, 5>;  // x1, y1, x2, y2, area

  struct Ranked {
    std::uint64_t key;  // rises as the score falls
    int index;
  };
  // A label's place among the survivors.
  struct Group {
    int first, size;
  };

  Box box(int index) const {
    Box box;
    for (int part = 0; part < 4; ++part) box[part] = *call_.boxes.at<T>(list_, index, part);
    box[4] = (box[2] - box[0]) * (box[3] - box[1]);
    return box;
  }

  Group& group_of(int index) const { return groups_[call_.labels ? group_of_[index] : 0]; }

  // Lists the candidates, and returns the bits in which their keys differ.
  template <typename Score, typename Bits>
  std::uint64_t rank() {
    constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
    std::uint64_t some = 0, all = ~some;
    count_ = 0;
    for (int index = 0; index < length_; ++index) {
      const Score score = *call_.scores.at<Score>(list_, index) + Score(0);  // -0 becomes 0
      if (!(score > -std::numeric_limits<Score>::infinity())) continue;
      Bits bits;
      std::memcpy(&bits, &score, sizeof(bits));
      const Bits key = bits & kSign ? bits : ~bits ^ kSign;
      ranked_[0][count_++] = {key, index};
      some |= key, all &= key;
    }
    return some ^ all;
  }

  // A radix sort, which keeps equal scores in the order of their indices.
  const Ranked* sort() {
    const std::uint64_t differing = call_.scores.dtype == DType::kFloat64
                                        ? rank<double, std::uint64_t>()
                                        : rank<float, std::uint32_t>();
    Ranked *source = ranked_[0], *target = ranked_[1];
    for (int shift = 0; shift < 64 && count_ > 1; shift += 8) {
      if ((differing >> shift & 0xff) == 0) continue;
      int starts[257] = {};
      for (int i = 0; i < count_; ++i) ++starts[(source[i].key >> shift & 0xff) + 1];
      std::partial_sum(starts, starts + 256, starts);
      for (int i = 0; i < count_; ++i) target[starts[source[i].key >> shift & 0xff]++] = source[i];
      std::swap(source, target);
    }
    return source;
  }

  void make_groups(const Ranked* order) {
    groups_[0] = {0, 0}, group_count_ = 1;
    if (!call_.labels || count_ == 0) return;
    const auto label = [&](int i) { return *call_.labels.at<Index>(list_, order[i].index); };
    for (int i = 0; i < count_; ++i) labels_[i] = label(i);
    const auto [lowest, highest] = std::minmax_element(labels_, labels_ + count_);
    const Index least = *lowest;
    // Labels that are far apart are numbered by their rank.
    const bool are_dense = std::uint64_t(*highest) - std::uint64_t(least) <= std::uint64_t(length_);
    if (!are_dense) std::sort(labels_, labels_ + count_);
    group_count_ =
        int(are_dense ? *highest - least + 1 : std::unique(labels_, labels_ + count_) - labels_);
    std::fill_n(groups_, group_count_, Group{0, 0});
    for (int i = 0; i < count_; ++i) {
      const Index group =
          are_dense ? label(i) - least
                    : std::lower_bound(labels_, labels_ + group_count_, label(i)) - labels_;
      ++groups_[group_of_[order[i].index] = int(group)].size;
    }
    for (int group = 0, first = 0; group < group_count_; ++group) {
      groups_[group].first = first;
      first += std::exchange(groups_[group].size, 0);
    }
  }

  // The IoU with a vector of survivors, in torchvision's order of operations.
  FH_INLINE Vec<T> overlap(const Box& box, int first) const {
    using V = Vec<T>;
    const auto side = [&](int axis) FH_INLINE_LAMBDA {
      const V low = load<V>(survivors_[axis] + first), high = load<V>(survivors_[axis + 2] + first);
      const V length =
          (box[axis + 2] < high ? box[axis + 2] : high) - (low < box[axis] ? box[axis] : low);
      return 0 < length ? length : 0;
    };
    const V shared = side(0) * side(1);
    return shared / (load<V>(survivors_[4] + first) + box[4] - shared);
  }

  // By the group's survivors from the `from`th on.
  FH_INLINE bool is_suppressed(const Box& box, const Group& group, int from) const {
    using Mask = decltype(Vec<T>{} < Vec<T>{});
    using Lane = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    const auto any = [](Mask hits) FH_INLINE_LAMBDA { return sum_lanes<Lane>(hits) != 0; };
    const int end = group.first + group.size;
    int first = group.first + from;
    for (; first + kStep <= end; first += kStep) {
      Mask hits = {};
      FH_UNROLL for (int i = 0; i < kStep; i += kLanes<T>) hits |=
          overlap(box, first + i) > threshold_;
      if (any(hits)) return true;
    }
    Mask hits = {}, lanes;
    for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
    for (; first < end; first += kLanes<T>) {
      hits |= (overlap(box, first) > threshold_) & (lanes < Lane(end - first));
    }
    return any(hits);
  }

  const NmsCall& call_;
  const int length_;
  const T threshold_;
  Index list_ = 0;
  int count_ = 0, group_count_ = 0;
  Ranked* ranked_[2];
  T* survivors_[5];
  Group* groups_;
  int* group_of_ = nullptr;
  Index* labels_ = nullptr;
};

inline auto floats_of(NmsCall& call) { return std::array{&call.boxes, &call.scores}; }

template <typename T>
void forward_in(const NmsCall& call, const Tensors& outputs, Context& context) {
  const Index lists = call.boxes.size[0], length = call.boxes.size[1];
  context.limit_threads(double(lists) * length * (500 + 8 * lesser(length, outputs[0].size[1])));
  const bool shares_lists = lists < context.threads();
  std::vector<Suppression<T>> workers;
  for (int i = 0; i < (shares_lists ? 1 : context.threads()); ++i)
    workers.emplace_back(call, context);
  if (shares_lists) {
    for (Index list = 0; list < lists; ++list) workers[0].run(list, outputs[0], &context);
  } else {
    context.parallel_for(
        lists, [&](Index list, int thread) { workers[thread].run(list, outputs[0], nullptr); });
  }
}

}  // namespace fastheads::cpu::FH_ISA
