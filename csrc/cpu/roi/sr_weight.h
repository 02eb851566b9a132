// How SR's convolution is cut into products, and its weight in the form that they take.
#pragma once

#include "cpu/product/product.h"
#include "cpu/roi/align.h"
#include "cpu/roi/conv1d_plan.h"

namespace fastheads::cpu::FH_ISA {

// RoIs in one product: enough to repay streaming the weights and, with few channels, waking the
// threads, but few enough to stay near L2.
template <typename T>
Index rois_per_product(const Conv1dPlan<T>& plan, const RoiCall& call) {
  const Index outs = call.weight.size[0], channels = call.weight.size[1];
  const Index values = plan.tiles * (plan.products * round_up(channels, kPanel<T>) + outs) +
                       Index(call.output_size[0]) * call.output_size[1] * channels;
  return greater(ceil_div(60, plan.tiles), 65536 / greater<Index>(values, 1));
}

// With so few outputs, preparing the weight costs as much as the products do.
inline bool has_few_outputs(const RoiCall& call, Index out_length) {
  return call.rois.size[0] * out_length < 400;
}

template <typename T>
Conv1dPlan<T> plan_sr(const RoiCall& call, Index out_length, Context& context) {
  const Tensor& weight = call.weight;
  context.limit_threads(pooling_operations(call) +
                        double(call.rois.size[0] + 8) * out_length * element_count(weight));
  context.set_product_size(
      has_few_outputs(call, out_length) ? 0 : lesser(weight.size[0], weight.size[1]));
  const bool may_mix =
      !has_few_outputs(call, out_length) && lesser(weight.size[0], weight.size[1]) >= 16;
  // Mixing magnifies rounding, the more for more outputs. With three, bfloat16 loses about a bit.
  const Index mixed_outputs = !may_mix ? 1 : context.multiplies_in_bfloat16() ? 3 : 5;
  return {mixed_outputs, Index(call.output_size[0]) * call.output_size[1],
          out_length,    weight.size[2],
          call.stride,   call.padding};
}

// Mixes the weight into panels [(product, row), column]: `column_dim` is 0 for output channels
// across the panels, and 1 for input channels.
template <typename T>
class WeightMixer {
 public:
  const Index depth;

  WeightMixer(const Tensor& weight, int column_dim, const Conv1dPlan<T>& plan, Context& context)
      : depth(plan.products * weight.size[1 - column_dim]),
        plan_(plan),
        first_tap_{weight.at<T>(), weight.stride[1 - column_dim], weight.stride[column_dim]},
        rows_(weight.size[1 - column_dim]),
        columns_(weight.size[column_dim]),
        taps_(weight.size[2]),
        tap_stride_(weight.stride[2]),
        scratch_(context.take_per_thread<T>(taps_ * kRows * kPanel<T>)) {}

  // `columns` are those of one panel.
  void mix_panel(Range columns, T* panel, int thread) const {
    T* const by_row = scratch_[thread];  // [(row, tap), column]
    for_groups({0, rows_}, kRows, [&](Index, Range rows) {
      const Matrix<T> source = first_tap_.from(rows.begin, columns.begin);
      if (tap_stride_ == 1 && source.row_stride == taps_) {
        copy_to_panels(rows.size() * taps_, columns.size(), {source.data, 1, source.column_stride},
                       Panels<T>::packed(by_row, 0));
      } else {
        for (Index tap = 0; tap < taps_; ++tap) {
          copy_to_panels(rows.size(), columns.size(),
                         {source.data + tap * tap_stride_, source.row_stride, source.column_stride},
                         Panels<T>::row_major(by_row + tap * kPanel<T>, taps_ * kPanel<T>));
        }
      }
      for (Index row = rows.begin; row < rows.end; ++row) {
        plan_.taps.apply(kPanel<T>, {by_row + (row - rows.begin) * taps_ * kPanel<T>, kPanel<T>},
                         {panel + row * kPanel<T>, rows_ * kPanel<T>});
      }
    });
  }

  Panels<T> mix_all(Context& context) const {
    const auto mixed =
        Panels<T>::packed(context.take<T>(depth * round_up(columns_, kPanel<T>)), depth);
    context.parallel_ranges(columns_, kPanel<T>, [&](Index begin, Index end, int thread) {
      mix_panel({begin, end}, mixed.from(0, begin).data, thread);
    });
    return for_many_products(context, mixed, depth, columns_, rows_);
  }

 private:
  static constexpr Index kRows = 64;  // at a time, to stay in L1

  const Conv1dPlan<T>& plan_;
  const Matrix<T> first_tap_;
  const Index rows_, columns_, taps_, tap_stride_;
  const PerThread<T> scratch_;
};

}  // namespace fastheads::cpu::FH_ISA
