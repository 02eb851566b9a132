// AFE and CCR, backward.
#pragma once

#include "cpu/gated_pointwise/strips.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
class GatedPointwiseBackward : GatedStrips<T> {
  using Base = GatedStrips<T>;
  using Base::kWidth, Base::kVectors, Base::kBlock, Base::call_, Base::context_, Base::units_,
      Base::eca_size_, Base::strips_, Base::segments_, Base::bundle_, Base::strip_size_,
      Base::x_scratch_, Base::sum_of, Base::at_least, Base::for_bundles, Base::open_strip,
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
    for_bundles([&](const Bundle& bundle, int thread) {
      T *const x = x_scratch_[thread], *const grad = grad_scratch[thread];
      this->template copy_strips<true>(call_.x, bundle, x);
      this->template copy_strips<true>(grad_output, bundle, grad);
      for (Index i = 0; i < bundle.strips.size(); ++i) {
        const Strip strip = open_strip(bundle, x + i * strip_size_, grad + i * strip_size_, thread);
        T* partial = partials + (bundle.segment * strips_ + bundle.strips.begin + i) * row;
        partial[row - 1] = weigh_hidden(strip);
        compute_gates(strip);
        propagate_gates(strip, partial + 2 * units_, partial + 3 * units_);
        if (grads.x || grads.w1 || grads.b1) propagate_hidden(strip, partial, partial + units_);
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
  // Backward keeps the plain form, so that a dead unit's gradients are exactly zero. Fills each
  // unit's mean and weighted sum, and returns the sum of the gradient.
  T weigh_hidden(const Strip& strip) const {
    T total = 0;
    for_groups({0, strip.steps}, kBlock, [&](Index, Range block) {
      total += sum_of(sum_steps(block, strip.grad));
      for (Unit* unit = strip.units; unit < strip.units + units_; ++unit) {
        const T w1 = unit->w1, b1 = unit->b1;
        V sums[4] = {}, weighted[4] = {};
        Base::template for_vectors<4>(block, [&](auto count, Index i) FH_INLINE_LAMBDA {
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
};

}  // namespace fastheads::cpu::FH_ISA
