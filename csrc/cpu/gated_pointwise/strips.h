// AFE and CCR: y = x + b2 + sum_j w2_j * g_j * h_j, for h_j = relu(w1_j * x + b1_j) and
// g = sigmoid(conv1d(mean(h), eca)).
//
// A "pool" is what one mean covers: a row for AFE, and one image's part of a column for CCR. Its
// elements are its "steps". The kernels work on "strips": a cache line of pools across the vector
// lanes, by all their steps. A thread takes a "bundle" of neighbouring strips, which it copies in
// and out together. The hidden layer is recomputed in registers wherever it is needed.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/context.h"
#include "cpu/product/matrix.h"
#include "cpu/simd/sigmoid.h"

namespace fastheads::cpu::FH_ISA {

// The counts, if any, are int64 and sum to the number of rows.
template <typename T>
class GatedStrips {
 public:
  GatedStrips(const GatedPointwiseCall& call, Context& context)
      : call_(call),
        context_(context),
        units_(call.w1.size[0]),
        eca_size_(call.eca ? call.eca.size[0] : 0),
        pools_(call.x.size[1 - call.pool_dim]),
        strips_(ceil_div(pools_, kWidth)) {
    context.limit_threads(4.0 * call.x.size[0] * call.x.size[1] * units_);
    Index end = 0, longest = 0;
    for (Index i = 0; i < (call.counts ? call.counts.size[0] : 1); ++i) {
      const Index steps = call.counts ? *call.counts.at<Index>(i) : call.x.size[call.pool_dim];
      if (steps > 0) segments_.push_back({end, end + steps});
      end += steps, longest = greater(longest, steps);
    }
    // Where a strip is one cache line of each row of x, several are copied together: at least
    // eight, since fewer lines from each of many rows cost more than leaving L2 does.
    const Index most =
        call.x.stride[call.pool_dim] == 1 ? 1 : std::clamp<Index>(kBundleSteps / longest, 8, 16);
    bundle_ = context.even_piece(strips_, 1, most);
    strip_size_ = (longest | 1) * kWidth;  // odd, so that strips do not alias in the cache
    x_scratch_ = context.take_per_thread<T>(bundle_ * strip_size_);
    unit_scratch_ = context.take_per_thread<Unit>(units_);
  }

 protected:
  using V = Vec<T>;
  static constexpr Index kWidth = 64 / sizeof(T);
  static constexpr int kVectors = kWidth / kLanes<T>;
  using Lanes = Pack<T, V, kVectors>;
  // Steps in one partial sum. It bounds rounding error, and keeps the loop over units in L1.
  static constexpr Index kBlock = 128;
  static constexpr Index kBundleSteps = 8192;

  // Forward evaluates relu(w x + b) as bend * max(x, knee) + slope * x + intercept. The linear
  // terms of all units add up to one, which leaves two operations for each unit and element.
  struct Hinge {
    T knee, bend, slope, intercept;

    // The sum over `count` elements, from the sums of max(x, knee) and of x.
    template <typename Value>
    FH_INLINE Value total(Value bent, Value sum, Index count) const {
      return bend * bent + slope * sum + intercept * T(count);
    }

    static Hinge of(T w, T b) {
      if (std::abs(w) <= T(1e-20) * std::abs(b)) return {0, 0, b > 0 ? w : 0, greater(b, T(0))};
      return w > 0 ? Hinge{-b / w, w, 0, b} : Hinge{-b / w, -w, w, 0 * b};
    }
  };

  // One hidden unit's state in a strip.
  struct Unit {
    T w1, b1, w2;
    Hinge hinge;
    Lanes mean;        // of the unit's activation h
    Lanes weighted;    // sum of h times the output gradient
    Lanes gate, gain;  // gain = w2 * gate
    Lanes mean_grad;   // what each h gets through the mean
  };

  struct Bundle {
    Index segment;
    Range strips;
  };

  // Forward turns x into the output, and backward turns the output's gradient into that of x.
  struct Strip {
    Index steps;
    T *x, *grad;
    Unit* units;
  };

  static T sum_of(const Lanes& lanes) {
    V total{};
    FH_UNROLL for (int v = 0; v < kVectors; ++v) total += lanes.parts[v];
    return sum_lanes<T>(total);
  }

  // Some processors add and compare on one pair of units, and multiply on another. A sum written as
  // `sum += one * value`, with a 1 that the compiler cannot see, keeps both pairs busy.
  static V hidden_one() {
    volatile T one = 1;
    return V{} + one;
  }

  // A NaN value stays NaN.
  template <typename Value>
  static FH_INLINE Value at_least(T floor, Value value) {
    const Value floors = floor - Value{};
    return floors > value ? floors : value;
  }

  template <typename Body>
  void for_bundles(Body&& body) const {
    const Index bundles = ceil_div(strips_, bundle_);
    context_.parallel_for(Index(segments_.size()) * bundles, [&](Index item, int thread) {
      const Index first = item % bundles * bundle_;
      body(Bundle{item / bundles, {first, lesser(first + bundle_, strips_)}}, thread);
    });
  }

  template <bool In>
  void copy_strips(const Tensor& tensor, const Bundle& bundle, T* strips) const {
    const Range steps = segments_[bundle.segment];
    const Matrix<T> whole{tensor.at<T>(), tensor.stride[call_.pool_dim],
                          tensor.stride[1 - call_.pool_dim]};
    const Matrix<T> outer = whole.from(steps.begin, bundle.strips.begin * kWidth);
    const Index pools =
        lesser(bundle.strips.size() * kWidth, pools_ - bundle.strips.begin * kWidth);
    const Index whole_lines = outer.column_stride == 1 ? pools / kWidth : 0,
                strip_size = strip_size_;
    for (Index step = 0; whole_lines > 0 && step < steps.size(); ++step) {
      T* row = outer.at(step);
      const T* ahead = outer.at(lesser(step + 4, steps.size() - 1));
      for (Index i = 0; i < whole_lines; ++i) {
        __builtin_prefetch(ahead + i * kWidth, !In);
        T* line = strips + i * strip_size + step * kWidth;
        copy_row(kWidth, In ? row + i * kWidth : line, In ? line : row + i * kWidth);
      }
    }
    for (Index i = whole_lines; i < bundle.strips.size(); ++i) {
      const Index width = lesser(kWidth, pools - i * kWidth);
      const Matrix<T> part = outer.from(0, i * kWidth), strip{strips + i * strip_size, kWidth};
      if (In && width < kWidth) std::fill_n(strip.data, steps.size() * kWidth, T(0));
      copy_matrix(steps.size(), width, In ? part : strip, In ? strip : part);
    }
  }

  Strip open_strip(const Bundle& bundle, T* x, T* grad, int thread) const {
    const Strip strip{segments_[bundle.segment].size(), x, grad, unit_scratch_[thread]};
    for (Index j = 0; j < units_; ++j) {
      const T w1 = *call_.w1.at<T>(j), b1 = call_.b1 ? *call_.b1.at<T>(j) : T(0);
      strip.units[j] = {w1, b1, *call_.w2.at<T>(j), Hinge::of(w1, b1)};
    }
    return strip;
  }

  // Covers a strip's values with body(count of vectors, index): Most vectors at a time, then one
  // step.
  template <int Most, typename Body>
  static FH_INLINE void for_vectors(Range steps, Body&& body) {
    constexpr int kMany = greater(Most, kVectors);
    Index i = steps.begin * kWidth;
    for (; i + kMany * kLanes<T> <= steps.end * kWidth; i += kMany * kLanes<T>) {
      body(std::integral_constant<int, kMany>{}, i);
    }
    for (; i < steps.end * kWidth; i += kWidth) body(std::integral_constant<int, kVectors>{}, i);
  }

  static FH_INLINE Lanes sum_steps(Range steps, const T* values) {
    V sums[8] = {};
    for_vectors<8>(steps, [&](auto count, Index i) FH_INLINE_LAMBDA {
      FH_UNROLL for (int v = 0; v < count.value; ++v) sums[v] +=
          load<V>(values + i + v * kLanes<T>);
    });
    Lanes total{};
    FH_UNROLL for (int v = 0; v < 8; ++v) total.parts[v % kVectors] += sums[v];
    return total;
  }

  // Calls body(tap, weight, the unit that it reads) for the taps of unit j that are not padding.
  template <typename Body>
  FH_INLINE void for_eca_taps(const Strip& strip, Index j, Body&& body) const {
    for (Index tap = 0; tap < eca_size_; ++tap) {
      const Index other = j + tap - eca_size_ / 2;
      if (other >= 0 && other < units_) body(tap, *call_.eca.at<T>(tap), strip.units[other]);
    }
  }

  void compute_gates(const Strip& strip) const {
    for (Index j = 0; j < units_; ++j) {
      Unit& unit = strip.units[j];
      for (int v = 0; v < kVectors; ++v) {
        V logit{};
        for_eca_taps(strip, j,
                     [&](Index, T weight, Unit& other) { logit += weight * other.mean.parts[v]; });
        unit.gate.parts[v] = call_.eca ? sigmoid(logit) : V{} + 1;
        unit.gain.parts[v] = unit.w2 * unit.gate.parts[v];
      }
    }
  }

  const GatedPointwiseCall& call_;
  Context& context_;
  const Index units_, eca_size_, pools_, strips_;
  std::vector<Range> segments_;
  Index bundle_, strip_size_;
  PerThread<T> x_scratch_;
  PerThread<Unit> unit_scratch_;
};

}  // namespace fastheads::cpu::FH_ISA
