// AFE and CCR. Both pool along one dimension of x, so both work on strips: a cache line of
// independent pools across the vector lanes, by all the steps of those pools. The hidden layer is
// recomputed in registers wherever it is needed.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/context.h"
#include "cpu/matrix.h"

namespace fastheads::cpu::FH_ISA {

// The counts, if any, are int64 and sum to the number of rows.
template <typename T>
class GatedPointwise {
 public:
  GatedPointwise(const GatedPointwiseCall& call, Context& context)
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
    // Where a strip is one cache line of each row of x, several are copied together.
    const Index most =
        call.x.stride[call.pool_dim] == 1 ? 1 : std::clamp<Index>(kBundleSteps / longest, 1, 16);
    bundle_ = context.even_piece(strips_, 1, most);
    strip_size_ = (longest | 1) * kWidth;  // odd, so that strips do not alias in the cache
    x_scratch_ = context.take_per_thread<T>(bundle_ * strip_size_);
    unit_scratch_ = context.take_per_thread<Unit>(units_);
  }

  void forward(const Tensor& output) const {
    for_bundles([&](const Bundle& bundle, int thread) {
      if (call_.pool_dim == 1 && call_.x.stride[1] == 1 && call_.x.size[1] >= kLeastRow) {
        return forward_rows(bundle, output, thread);
      }
      T* const x = x_scratch_[thread];
      copy_strips<true>(call_.x, bundle, x);
      for (Index i = 0; i < bundle.strips.size(); ++i) {
        const Strip strip = open_strip(bundle, x + i * strip_size_, nullptr, thread);
        if (call_.eca) average_hidden(strip);
        compute_gates(strip);
        write_outputs(strip);
      }
      copy_strips<false>(output, bundle, x);
    });
  }

  void backward(const Tensor& grad_output, const GatedPointwiseCall& grads) const {
    // Each strip sums its parameter gradients apart: w1, b1 and w2, then eca, then b2.
    const Index row = 3 * units_ + eca_size_ + 1, rows = Index(segments_.size()) * strips_;
    T* const partials = context_.take<T>(rows * row);
    const auto grad_scratch = context_.take_per_thread<T>(bundle_ * strip_size_);
    for_bundles([&](const Bundle& bundle, int thread) {
      T *const x = x_scratch_[thread], *const grad = grad_scratch[thread];
      copy_strips<true>(call_.x, bundle, x);
      copy_strips<true>(grad_output, bundle, grad);
      for (Index i = 0; i < bundle.strips.size(); ++i) {
        const Strip strip = open_strip(bundle, x + i * strip_size_, grad + i * strip_size_, thread);
        T* partial = partials + (bundle.segment * strips_ + bundle.strips.begin + i) * row;
        partial[row - 1] = weigh_hidden(strip);
        compute_gates(strip);
        propagate_gates(strip, partial + 2 * units_, partial + 3 * units_);
        if (grads.x || grads.w1 || grads.b1) propagate_hidden(strip, partial, partial + units_);
      }
      if (grads.x) copy_strips<false>(grads.x, bundle, grad);
    });
    Index column = 0;
    for (const auto& [grad, size] : {std::pair{&grads.w1, units_},
                                     {&grads.b1, units_},
                                     {&grads.w2, units_},
                                     {&grads.eca, eca_size_},
                                     {&grads.b2, 1}}) {
      for (Index i = 0; *grad && i < size; ++i) {
        double total = 0;
        for (Index strip = 0; strip < rows; ++strip) total += partials[strip * row + column + i];
        *grad->template at<T>(i) = T(total);
      }
      column += size;
    }
  }

 private:
  using V = Vec<T>;
  static constexpr Index kWidth = 64 / sizeof(T);
  static constexpr int kVectors = kWidth / kLanes<T>;
  using Lanes = Pack<T, V, kVectors>;
  // Steps in one partial sum. It bounds rounding error, and keeps the loop over units in L1.
  static constexpr Index kBlock = 128;
  static constexpr Index kBundleSteps = 8192;
  static constexpr Index kLeastRow = 256;  // shorter rows do not repay summing across the lanes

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

  // A NaN value stays NaN.
  template <typename Value>
  static FH_INLINE Value at_least(T floor, Value value) {
    const Value floors = floor - Value{};
    return floors > value ? floors : value;
  }

  static V sigmoid(V value) {
    for (int lane = 0; lane < kLanes<T>; ++lane) value[lane] = std::exp(-value[lane]);
    return 1 / (1 + value);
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

  void average_hidden(const Strip& strip) const {
    const T share = T(1) / T(strip.steps);
    constexpr int kTogether = 8 / kVectors;  // units that share each load of x
    for_groups({0, strip.steps}, kBlock, [&](Index, Range block) {
      const Lanes sum = sum_steps(block, strip.x);
      for (Index first = 0; first < units_; first += kTogether) {
        T knees[kTogether];
        Lanes bent[kTogether] = {};
        FH_UNROLL for (int j = 0; j < kTogether; ++j) {
          knees[j] = strip.units[lesser(first + j, units_ - 1)].hinge.knee;
        }
        for (Index step = block.begin; step < block.end; ++step) {
          FH_UNROLL for (int v = 0; v < kVectors; ++v) {
            const V value = load<V>(strip.x + step * kWidth + v * kLanes<T>);
            FH_UNROLL for (int j = 0; j < kTogether; ++j) bent[j].parts[v] +=
                at_least(knees[j], value);
          }
        }
        FH_UNROLL for (int j = 0; j < kTogether; ++j) {
          if (first + j >= units_) break;
          Unit& unit = strip.units[first + j];
          FH_UNROLL for (int v = 0; v < kVectors; ++v) {
            unit.mean.parts[v] +=
                share * unit.hinge.total(bent[j].parts[v], sum.parts[v], block.size());
          }
        }
      }
    });
  }

  // Backward keeps the plain form, so that a dead unit's gradients are exactly zero. Fills each
  // unit's mean and weighted sum, and returns the sum of the gradient.
  T weigh_hidden(const Strip& strip) const {
    T total = 0;
    for_groups({0, strip.steps}, kBlock, [&](Index, Range block) {
      total += sum_of(sum_steps(block, strip.grad));
      for (Unit* unit = strip.units; unit < strip.units + units_; ++unit) {
        const T w1 = unit->w1, b1 = unit->b1;
        V sums[4] = {}, weighted[4] = {};
        for_vectors<4>(block, [&](auto count, Index i) FH_INLINE_LAMBDA {
          FH_UNROLL for (int v = 0; v < count.value; ++v) {
            const V hidden = at_least(0, w1 * load<V>(strip.x + i + v * kLanes<T>) + b1);
            sums[v] += hidden;
            weighted[v] += hidden * load<V>(strip.grad + i + v * kLanes<T>);
          }
        });
        FH_UNROLL for (int v = 0; v < 4; ++v) {
          unit->mean.parts[v % kVectors] += sums[v] * (T(1) / T(strip.steps));
          unit->weighted.parts[v % kVectors] += weighted[v];
        }
      }
    });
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

  // Sums the hinges' linear terms into `slope` and `intercept`, and moves their bends into the
  // gains.
  void fold_hinges(const Strip& strip, Lanes& slope, Lanes& intercept) const {
    for (int v = 0; v < kVectors; ++v) {
      for (Unit* unit = strip.units; unit < strip.units + units_; ++unit) {
        slope.parts[v] += unit->gain.parts[v] * unit->hinge.slope;
        intercept.parts[v] += unit->gain.parts[v] * unit->hinge.intercept;
        unit->gain.parts[v] *= unit->hinge.bend;
      }
      slope.parts[v] += 1;
      if (call_.b2) intercept.parts[v] += *call_.b2.at<T>();
    }
  }

  static T& lane(Lanes& lanes, Index pool) { return reinterpret_cast<T*>(lanes.parts)[pool]; }

  // AFE's pools are rows. Forward takes long ones as they lie, in vectors along each, and puts only
  // the gates across the lanes: transposing into a strip would cost a third of its time.
  void forward_rows(const Bundle& bundle, const Tensor& output, int thread) const {
    const Index first = bundle.strips.begin * kWidth, rows = lesser(kWidth, pools_ - first);
    const Strip strip = open_strip(bundle, nullptr, nullptr, thread);
    for (Index row = 0; call_.eca && row < rows; ++row) {
      average_row(strip, row, call_.x.at<T>(first + row));
    }
    compute_gates(strip);
    Lanes slope{}, intercept{};
    fold_hinges(strip, slope, intercept);
    for (Index row = 0; row < rows; ++row) {
      const T* x = call_.x.at<T>(first + row);
      T* y = output.at<T>(first + row);
      for_packs<T, 6>(0, strip.steps, [&](auto sum, Index i) FH_INLINE_LAMBDA {
        constexpr int kParts = sizeof(sum.parts) / sizeof(sum.parts[0]);
        auto values = sum;
        values.read(x + i);
        FH_UNROLL for (int v = 0; v < kParts; ++v) {
          sum.parts[v] = lane(slope, row) * values.parts[v] + lane(intercept, row);
        }
        for (Unit* unit = strip.units; unit < strip.units + units_; ++unit) {
          FH_UNROLL for (int v = 0; v < kParts; ++v) {
            sum.parts[v] += lane(unit->gain, row) * at_least(unit->hinge.knee, values.parts[v]);
          }
        }
        sum.write(y + i);
      });
    }
  }

  void average_row(const Strip& strip, Index row, const T* x) const {
    constexpr int kTogether = 4;  // units that share each load of x
    for_groups({0, strip.steps}, kBlock * kWidth, [&](Index, Range block) {
      // Adds term(value) over the block into totals[0 .. N).
      const auto sum_terms = [&](auto& totals, auto&& term) FH_INLINE_LAMBDA {
        constexpr int N = sizeof(totals) / sizeof(T);
        V sums[N][2] = {};
        for_packs<T, 2>(block.begin, block.end, [&](auto values, Index i) FH_INLINE_LAMBDA {
          values.read(x + i);
          FH_UNROLL for (int j = 0; j < N; ++j) {
            if constexpr (values.kWidth == 1) {
              totals[j] += term(j, values.parts[0]);
            } else {
              FH_UNROLL for (int v = 0; v < values.kWidth / kLanes<T>; ++v) {
                sums[j][v] += term(j, values.parts[v]);
              }
            }
          }
        });
        FH_UNROLL for (int j = 0; j < N; ++j) totals[j] += sum_lanes<T>(sums[j][0] + sums[j][1]);
      };
      T sum[1] = {};
      sum_terms(sum, [](int, auto value) FH_INLINE_LAMBDA { return value; });
      for (Index first = 0; first < units_; first += kTogether) {
        T knees[kTogether], bent[kTogether] = {};
        FH_UNROLL for (int j = 0; j < kTogether; ++j) {
          knees[j] = strip.units[lesser(first + j, units_ - 1)].hinge.knee;
        }
        sum_terms(bent,
                  [&](int j, auto value) FH_INLINE_LAMBDA { return at_least(knees[j], value); });
        for (Index j = first; j < lesser(first + kTogether, units_); ++j) {
          lane(strip.units[j].mean, row) +=
              strip.units[j].hinge.total(bent[j - first], sum[0], block.size()) / T(strip.steps);
        }
      }
    });
  }

  void write_outputs(const Strip& strip) const {
    Lanes slope{}, intercept{};
    fold_hinges(strip, slope, intercept);
    for_vectors<8>({0, strip.steps}, [&](auto count, Index i) FH_INLINE_LAMBDA {
      T* x = strip.x + i;
      V sums[count.value];
      FH_UNROLL for (int v = 0; v < count.value; ++v) {
        sums[v] =
            slope.parts[v % kVectors] * load<V>(x + v * kLanes<T>) + intercept.parts[v % kVectors];
      }
      for (const Unit* unit = strip.units; unit < strip.units + units_; ++unit) {
        FH_UNROLL for (int v = 0; v < count.value; ++v) {
          sums[v] += unit->gain.parts[v % kVectors] *
                     at_least(unit->hinge.knee, load<V>(x + v * kLanes<T>));
        }
      }
      FH_UNROLL for (int v = 0; v < count.value; ++v) store(x + v * kLanes<T>, sums[v]);
    });
  }

  void propagate_gates(const Strip& strip, T* grad_w2, T* grad_eca) const {
    std::fill_n(grad_eca, eca_size_, T(0));
    for (Index j = 0; j < units_; ++j) {
      const Unit& unit = strip.units[j];
      grad_w2[j] = 0;
      for (int v = 0; v < kVectors; ++v) {
        const V gate = unit.gate.parts[v], gated = gate * unit.weighted.parts[v];
        const V logit_grad = unit.w2 * gated * (1 - gate);
        grad_w2[j] += sum_lanes<T>(gated);
        for_eca_taps(strip, j, [&](Index tap, T weight, Unit& other) {
          grad_eca[tap] += sum_lanes<T>(logit_grad * other.mean.parts[v]);
          other.mean_grad.parts[v] += weight / T(strip.steps) * logit_grad;
        });
      }
    }
  }

  void propagate_hidden(const Strip& strip, T* grad_w1, T* grad_b1) const {
    std::fill_n(grad_w1, units_, T(0));
    std::fill_n(grad_b1, units_, T(0));
    for_groups({0, strip.steps}, kBlock, [&](Index, Range block) {
      alignas(64) T grad_x[kBlock * kWidth];
      const T* x = strip.x + block.begin * kWidth;
      T* grad_y = strip.grad + block.begin * kWidth;
      std::copy_n(grad_y, block.size() * kWidth, grad_x);
      for (Index j = 0; j < units_; ++j) {
        const Unit& unit = strip.units[j];
        const T w1 = unit.w1, b1 = unit.b1;
        const Lanes gain = unit.gain, mean_grad = unit.mean_grad;
        Lanes weight_sum{}, bias_sum{};
        for (Index step = 0; step < block.size(); ++step) {
          FH_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Index i = step * kWidth + v * kLanes<T>;
            const V value = load<V>(x + i);
            const V through = gain.parts[v] * load<V>(grad_y + i) + mean_grad.parts[v];
            const V grad = w1 * value + b1 > 0 ? through : V{};
            store(grad_x + i, load<V>(grad_x + i) + w1 * grad);
            weight_sum.parts[v] += grad * value;
            bias_sum.parts[v] += grad;
          }
        }
        grad_w1[j] += sum_of(weight_sum);
        grad_b1[j] += sum_of(bias_sum);
      }
      std::copy_n(grad_x, block.size() * kWidth, grad_y);
    });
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
