// AFE and CCR, backward. A unit is "on" for the values of x on one side of its knee, and is linear
// there. So all its gradients follow from four sums over the steps where it is on: of 1, of x, of
// the output's gradient g, and of g x. One pass over a strip takes those. A second gives
//   grad x = g + sum over the units that are on of w1 * (gain * g + mean_grad).
// A unit that is never on gets gradients of exactly zero.
#pragma once

#include <tuple>

#include "cpu/gated_pointwise/strips.h"
#include "cpu/simd/lane_mask.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
class GatedPointwiseBackward : GatedStrips<T> {
  using Base = GatedStrips<T>;
  using Base::kWidth, Base::kVectors, Base::kBlock, Base::call_, Base::context_, Base::units_,
      Base::eca_size_, Base::strips_, Base::segments_, Base::bundle_, Base::strip_size_,
      Base::x_scratch_, Base::sum_of, Base::hidden_one, Base::for_bundles, Base::open_strip,
      Base::sum_steps, Base::for_eca_taps, Base::compute_gates;
  using typename Base::V, typename Base::Lanes, typename Base::Unit, typename Base::Bundle,
      typename Base::Strip;

 public:
  using Base::Base;

  void run(const Tensor& grad_output, const GatedPointwiseCall& grads) const {
    // Each strip sums its parameter gradients apart: w1, b1 and w2, then eca, then b2.
    const Index row = 3 * units_ + eca_size_ + 1, rows = Index(segments_.size()) * strips_;
    T* const partials = context_.template take<T>(rows * row);
    const auto grad_scratch = context_.template take_per_thread<T>(bundle_ * strip_size_);
    const auto on_scratch = context_.template take_per_thread<OnSums>(units_ + 1);
    const Switch* switches = make_switches();
    for_bundles([&](const Bundle& bundle, int thread) {
      T *const x = x_scratch_[thread], *const grad = grad_scratch[thread];
      this->template copy_strips<true>(call_.x, bundle, x);
      this->template copy_strips<true>(grad_output, bundle, grad);
      for (Index i = 0; i < bundle.strips.size(); ++i) {
        const Strip strip = open_strip(bundle, x + i * strip_size_, grad + i * strip_size_, thread);
        T* partial = partials + (bundle.segment * strips_ + bundle.strips.begin + i) * row;
        OnSums* sums = on_scratch[thread];
        partial[row - 1] = sum_where_on(strip, switches, sums);
        compute_gates(strip);
        propagate_gates(strip, partial + 2 * units_, partial + 3 * units_);
        for (Index j = 0; j < units_; ++j) {
          std::tie(partial[j], partial[units_ + j]) = first_layer_grads(strip.units[j], sums[j]);
        }
        if (grads.x) propagate_to_input(strip, switches);
      }
      if (grads.x) this->template copy_strips<false>(grads.x, bundle, grad);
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
  // A unit is on where sign * x > edge.
  struct Switch {
    T sign, edge;
    Index unit;
  };
  struct OnSums {
    Lanes count, x, grad, product;
  };
  static constexpr int kGroup = kVectorBytes == 64 ? 4 : 2;  // units whose sums fit the registers

  // The rising units come first. The last group is filled up with a spare unit that is never on.
  const Switch* make_switches() const {
    Switch* switches = context_.template take<Switch>(units_ + kGroup);
    std::fill_n(switches + units_, kGroup, Switch{-1, T(HUGE_VAL), units_});
    for (Index j = 0, rising = 0, falling = units_; j < units_; ++j) {
      const double w = *call_.w1.template at<T>(j), b = call_.b1 ? *call_.b1.template at<T>(j) : 0;
      const double edge = w != 0 ? -b / std::abs(w) : b > 0 ? -HUGE_VAL : HUGE_VAL;
      // Rounded down, so that a value in T is over it exactly if it is over the true edge.
      const T rounded = T(edge) > edge ? std::nextafter(T(edge), T(-HUGE_VAL)) : T(edge);
      switches[w < 0 ? --falling : rising++] = {T(w < 0 ? -1 : 1), rounded, j};
    }
    return switches;
  }

  // Adds a block of steps to the sums of kGroup units, of which the first `Rising` rise.
  template <int Rising = 0>
  static void sum_group(const Strip& strip, Range block, const Switch* group, OnSums* totals) {
    if constexpr (Rising < kGroup) {
      if (group[Rising].sign > 0) return sum_group<Rising + 1>(strip, block, group, totals);
    }
    const V one = hidden_one();
    T edges[kGroup];
    FH_UNROLL for (int j = 0; j < kGroup; ++j) edges[j] = group[j].edge;
    for (int v = 0; v < kVectors; ++v) {
      V sums[kGroup][3] = {};
      LaneCounts<T> counts[kGroup] = {};
      for (Index i = block.begin * kWidth + v * kLanes<T>; i < block.end * kWidth; i += kWidth) {
        const V x = load<V>(strip.x + i), grad = load<V>(strip.grad + i);
        FH_UNROLL for (int j = 0; j < kGroup; ++j) {
          const LaneMask<T> on(j < Rising ? x : -x, edges[j]);
          on.count(counts[j]), on.add(sums[j][0], x);
          on.add(sums[j][1], grad, one), on.add_product(sums[j][2], grad, x);
        }
      }
      FH_UNROLL for (int j = 0; j < kGroup; ++j) {
        OnSums& total = totals[group[j].unit];
        total.count.parts[v] += __builtin_convertvector(counts[j], V);
        total.x.parts[v] += sums[j][0], total.grad.parts[v] += sums[j][1];
        total.product.parts[v] += sums[j][2];
      }
    }
  }

  // Fills each unit's sums, mean and weighted sum, and returns the sum of the gradient.
  T sum_where_on(const Strip& strip, const Switch* switches, OnSums* sums) const {
    std::fill_n(sums, units_ + 1, OnSums{});
    Lanes all_x{}, all_grads{};
    for_groups({0, strip.steps}, kBlock, [&](Index, Range block) {
      for (Index j = 0; j < units_; j += kGroup) sum_group(strip, block, switches + j, sums);
      const Lanes x = sum_steps(block, strip.x), grads = sum_steps(block, strip.grad);
      for (int v = 0; v < kVectors; ++v)
        all_x.parts[v] += x.parts[v], all_grads.parts[v] += grads.parts[v];
    });
    for (Index j = 0; j < units_; ++j) {
      Unit& unit = strip.units[j];
      const OnSums& on = sums[j];
      for (int v = 0; v < kVectors; ++v) {
        // What is not finite must reach the gradients even where the unit is off.
        const V nan_x = all_x.parts[v] == all_x.parts[v] ? V{} : all_x.parts[v];
        unit.mean.parts[v] =
            (unit.w1 * on.x.parts[v] + unit.b1 * on.count.parts[v]) / T(strip.steps) + nan_x;
        unit.weighted.parts[v] = unit.w1 * on.product.parts[v] + unit.b1 * on.grad.parts[v] +
                                 0 * all_grads.parts[v] + nan_x;
      }
    }
    return sum_of(all_grads);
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

  // Those of w1 and b1.
  static std::pair<T, T> first_layer_grads(const Unit& unit, const OnSums& on) {
    V w1{}, b1{};
    for (int v = 0; v < kVectors; ++v) {
      w1 += unit.gain.parts[v] * on.product.parts[v] + unit.mean_grad.parts[v] * on.x.parts[v];
      b1 += unit.gain.parts[v] * on.grad.parts[v] + unit.mean_grad.parts[v] * on.count.parts[v];
    }
    return {sum_lanes<T>(w1), sum_lanes<T>(b1)};
  }

  void propagate_to_input(const Strip& strip, const Switch* switches) const {
    for (Unit* unit = strip.units; unit < strip.units + units_; ++unit) {
      for (int v = 0; v < kVectors; ++v)
        unit->gain.parts[v] *= unit->w1, unit->mean_grad.parts[v] *= unit->w1;
    }
    const V one = hidden_one();
    Base::template for_vectors<kVectorBytes == 64 ? 8 : 4>(
        {0, strip.steps}, [&](auto count, Index i) FH_INLINE_LAMBDA {
          constexpr int N = count.value;
          V facing[N], slopes[N], shifts[N] = {};
          FH_UNROLL for (int v = 0; v < N; ++v) facing[v] = load<V>(strip.x + i + v * kLanes<T>),
                                                slopes[v] = V{} + 1;
          const Switch* next = switches;
          for (const T sign : {1, -1}) {
            for (; next < switches + units_ && next->sign == sign; ++next) {
              const Unit& unit = strip.units[next->unit];
              FH_UNROLL for (int v = 0; v < N; ++v) {
                const LaneMask<T> on(facing[v], next->edge);
                on.add(slopes[v], unit.gain.parts[v % kVectors], one),
                    on.add(shifts[v], unit.mean_grad.parts[v % kVectors], one);
              }
            }
            FH_UNROLL for (int v = 0; v < N; ++v) facing[v] = -facing[v];
          }
          T* grad = strip.grad + i;
          FH_UNROLL for (int v = 0; v < N; ++v)
              store(grad + v * kLanes<T>, slopes[v] * load<V>(grad + v * kLanes<T>) + shifts[v]);
        });
  }
};

}  // namespace fastheads::cpu::FH_ISA
