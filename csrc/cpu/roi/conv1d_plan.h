// A 1-D convolution as few matrix products as it can be. The outputs are cut into tiles. For each
// tile, product q multiplies a mix of inputs by a mix of the weight's taps and adds into a
// "partial" sum, and each output is a mix of the partials. The plain convolution is the case where
// nothing is mixed.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/context.h"
#include "cpu/product/matrix.h"

namespace fastheads::cpu::FH_ISA {

// A sparse matrix that combines rows of channels.
template <typename T>
class Mixer {
 public:
  explicit Mixer(Index rows = 0) : starts_(rows + 2) {}

  // In any order of rows, before `seal`.
  void add(Index row, Index source, double weight) {
    if (weight != 0) terms_.push_back({row, source, T(weight)}), ++starts_[row + 2];
  }

  void seal() {
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const Term& term : std::vector(terms_)) terms_[starts_[term.row + 1]++] = term;
    starts_.pop_back();
  }

  Mixer transposed(Index sources) const {
    Mixer result(sources);
    for (const Term& term : terms_) result.add(term.source, term.row, term.weight);
    result.seal();
    return result;
  }

  void apply(Index channels, Matrix<T> source, Matrix<T> target) const {
    const Index rows = Index(starts_.size()) - 1;
    const Index* starts = starts_.data();
    const Term* terms = terms_.data();
    for_halving_packs<T, 8>(0, channels, [&](auto zero, Index c) FH_INLINE_LAMBDA {
      for (Index row = 0, i = 0; row < rows; ++row) {
        auto sum = zero;
        for (; i < starts[row + 1]; ++i) sum.add(terms[i].weight, source.at(terms[i].source) + c);
        sum.write(target.at(row) + c);
      }
    });
  }

 private:
  struct Term {
    Index row, source;
    T weight;
  };
  std::vector<Term> terms_;
  std::vector<Index> starts_;
};

template <typename T>
class Conv1dPlan {
 public:
  Index tiles, products;
  std::vector<Range> partials;  // each partial's products
  Mixer<T> inputs;              // rows (tile, product) from the inputs
  Mixer<T> taps;                // rows (product) from the taps
  Mixer<T> outputs;             // the outputs from rows (tile, partial)

  // A tile may have `mixed_outputs` outputs, from 1 to 5.
  Conv1dPlan(Index mixed_outputs, Index length, Index out_length, Index kernel, Index stride,
             Index padding)
      : length_(length), out_length_(out_length), stride_(stride), padding_(padding) {
    const Index mixed_products = 2 * mixed_outputs + 3;
    const bool toom_cook =
        kernel == 5 && stride == 2 &&
        ceil_div(out_length, mixed_outputs) * mixed_products < out_length * kernel;
    tile_outputs_ = toom_cook ? mixed_outputs : 1;
    tiles = ceil_div(out_length, tile_outputs_);
    products = toom_cook ? mixed_products : kernel;
    inputs = Mixer<T>(tiles * products);
    taps = Mixer<T>(products);
    outputs = Mixer<T>(out_length);
    toom_cook ? plan_toom_cook() : plan_plain();
    for (Mixer<T>* mixer : {&inputs, &taps, &outputs}) mixer->seal();
  }

  Index partial_count() const { return Index(partials.size()); }

 private:
  // `offset` counts from the first input of each tile. Padding is left out.
  void add_input(Index product, Index offset, double weight) {
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index input = tile * tile_outputs_ * stride_ - padding_ + offset;
      if (input >= 0 && input < length_) inputs.add(tile * products + product, input, weight);
    }
  }

  void plan_plain() {
    partials = {{0, products}};
    for (Index tap = 0; tap < products; ++tap) add_input(tap, tap, 1), taps.add(tap, tap, 1);
    for (Index output = 0; output < out_length_; ++output) outputs.add(output, output, 1);
  }

  // Kernel 5 with stride 2 is 3 taps on the even inputs plus 2 on the odd ones. Toom-Cook gives
  // n outputs of those from n + 2 and n + 1 products, where the plain form takes 5n. The two
  // evaluate at the same points, so they share partials; the last partial is the point at infinity.
  void plan_toom_cook() {
    static constexpr double kPoints[] = {0, 1, -1, 2, -2, 0.5};
    const int infinity = int(tile_outputs_) + 1;
    Index product = 0;
    for (int partial = 0; partial <= infinity; ++partial) {
      const Index first = product;
      for (int parity : {0, 1}) {
        const int tap_count = 3 - parity, point_count = infinity - parity;
        if (partial >= point_count && partial != infinity) continue;
        double polynomial[std::size(kPoints) + 1] = {1}, at_point = 1;  // zero at every other point
        for (int other = 0; other < point_count; ++other) {
          if (other == partial) continue;
          for (int i = infinity; i >= 0; --i) {
            polynomial[i] = (i ? polynomial[i - 1] : 0) - kPoints[other] * polynomial[i];
          }
          if (partial != infinity) at_point *= kPoints[partial] - kPoints[other];
        }
        for (int i = 0; i <= infinity; ++i) add_input(product, 2 * i + parity, polynomial[i]);
        for (int tap = 0; tap < tap_count; ++tap) {
          taps.add(
              product, 2 * tap + parity,
              partial == infinity ? tap == tap_count - 1 : power(kPoints[partial], tap) / at_point);
        }
        ++product;
      }
      partials.push_back({first, product});
      for (Index output = 0; output < out_length_; ++output) {
        const int i = int(output % tile_outputs_);
        outputs.add(output, output / tile_outputs_ * (infinity + 1) + partial,
                    partial == infinity ? i == tile_outputs_ - 1 : power(kPoints[partial], i));
      }
    }
  }

  static double power(double base, int exponent) {
    return exponent ? base * power(base, exponent - 1) : 1;
  }

  Index length_, out_length_, stride_, padding_, tile_outputs_;
};

}  // namespace fastheads::cpu::FH_ISA
