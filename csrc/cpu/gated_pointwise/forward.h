// AFE and CCR, forward. One pass over a strip takes each unit's mean, and a second the outputs.
// Both treat a unit as a Hinge, unless the parameters are too large for that.
#pragma once

#include "cpu/gated_pointwise/strips.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
class GatedPointwiseForward : GatedStrips<T> {
  using Base = GatedStrips<T>;
  using Base::kWidth, Base::kVectors, Base::kBlock, Base::call_, Base::units_, Base::pools_,
      Base::strip_size_, Base::x_scratch_, Base::at_least, Base::hidden_one, Base::for_bundles,
      Base::open_strip, Base::sum_steps, Base::compute_gates;
  using typename Base::V, typename Base::Lanes, typename Base::Unit, typename Base::Bundle,
      typename Base::Strip;

 public:
  using Base::Base;

  void run(const Tensor& output) const {
    const bool by_hinges = are_hinges_exact();
    for_bundles([&](const Bundle& bundle, int thread) {
      if (by_hinges && call_.pool_dim == 1 && call_.x.stride[1] == 1 &&
          call_.x.size[1] >= kLeastRow) {
        return forward_rows(bundle, output, thread);
      }
      T* const x = x_scratch_[thread];
      this->template copy_strips<true>(call_.x, bundle, x);
      for (Index i = 0; i < bundle.strips.size(); ++i) {
        const Strip strip = open_strip(bundle, x + i * strip_size_, nullptr, thread);
        if (!by_hinges) {
          forward_plainly(strip);
          continue;
        }
        if (call_.eca) average_hidden(strip);
        compute_gates(strip);
        write_outputs(strip);
      }
      this->template copy_strips<false>(output, bundle, x);
    });
  }

 private:
  static constexpr Index kLeastRow = 256;  // shorter rows do not repay summing across the lanes

  // A hinge's terms cancel where its unit is off, and leave their rounding error in the output and
  // in the gate's logit.
  bool are_hinges_exact() const {
    const auto size = [](const Tensor& values, Index i) {
      return values ? std::abs(*values.at<T>(i)) : 0;
    };
    T in_output = 0, largest = 0, eca = 0;
    for (Index j = 0; j < units_; ++j) {
      const T unit = size(call_.w1, j) + size(call_.b1, j);
      in_output += unit * size(call_.w2, j), largest = greater(largest, unit);
    }
    for (Index tap = 0; tap < this->eca_size_; ++tap) eca += size(call_.eca, tap);
    return greater(in_output, largest * eca) <= 128;
  }

  void forward_plainly(const Strip& strip) const {
    Unit *const first = strip.units, *const last = first + units_;
    const auto hidden = [](const Unit* unit, V x) { return at_least(0, unit->w1 * x + unit->b1); };
    for_groups({0, call_.eca ? strip.steps : 0}, kBlock, [&](Index, Range block) {
      for (Unit* unit = first; unit < last; ++unit) {
        Lanes sum{};
        for (Index i = block.begin * kVectors; i < block.end * kVectors; ++i) {
          sum.parts[i % kVectors] += hidden(unit, load<V>(strip.x + i * kLanes<T>));
        }
        for (int v = 0; v < kVectors; ++v) unit->mean.parts[v] += sum.parts[v] / T(strip.steps);
      }
    });
    compute_gates(strip);
    for (Index i = 0; i < strip.steps * kVectors; ++i) {
      const V x = load<V>(strip.x + i * kLanes<T>);
      V y = call_.b2 ? x + *call_.b2.template at<T>() : x;
      for (const Unit* unit = first; unit < last; ++unit)
        y += unit->gain.parts[i % kVectors] * hidden(unit, x);
      store(strip.x + i * kLanes<T>, y);
    }
  }

  void average_hidden(const Strip& strip) const {
    const V one = hidden_one();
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
                one * at_least(knees[j], value);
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
      if (call_.b2) intercept.parts[v] += *call_.b2.template at<T>();
    }
  }

  static T& lane(Lanes& lanes, Index pool) { return reinterpret_cast<T*>(lanes.parts)[pool]; }

  // AFE's pools are rows. Forward takes long ones as they lie, in vectors along each, and puts only
  // the gates across the lanes: transposing into a strip would cost a third of its time.
  void forward_rows(const Bundle& bundle, const Tensor& output, int thread) const {
    const Index first = bundle.strips.begin * kWidth, rows = lesser(kWidth, pools_ - first);
    const Strip strip = open_strip(bundle, nullptr, nullptr, thread);
    for (Index row = 0; call_.eca && row < rows; ++row) {
      average_row(strip, row, call_.x.template at<T>(first + row));
    }
    compute_gates(strip);
    Lanes slope{}, intercept{};
    fold_hinges(strip, slope, intercept);
    for (Index row = 0; row < rows; ++row) {
      const T* x = call_.x.template at<T>(first + row);
      T* y = output.at<T>(first + row);
      for_packs<T, kVectorBytes == 64 ? 8 : 6>(
          0, strip.steps, [&](auto sum, Index i) FH_INLINE_LAMBDA {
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
    const V one = hidden_one();
    constexpr int kTogether = kVectorBytes == 64 ? 8 : 4;  // units that share each load of x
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
                sums[j][v] += one * term(j, values.parts[v]);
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
    Base::template for_vectors<8>({0, strip.steps}, [&](auto count, Index i) FH_INLINE_LAMBDA {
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
};

}  // namespace fastheads::cpu::FH_ISA
