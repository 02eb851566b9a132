// SR: out[r] = conv1d(the gated RoIAlign of RoI r with its bins flattened, weight) + bias.
//
// A thread pools a few RoIs, and takes them through the products of conv1d_plan.h while they are in
// cache. So the pooled tensor is never whole in memory.
#pragma once

#include "cpu/roi/sr_weight.h"

namespace fastheads::cpu::FH_ISA {

// The output and the bias are contiguous.
template <typename T>
class RoiSrForward {
 public:
  RoiSrForward(const RoiCall& call, const Tensor& output, Context& context)
      : call_(call),
        output_(output, output.size[1] * output.size[2], context),
        context_(context),
        outs_(output.size[1]),
        length_(output.size[2]),
        plan_(plan_sr<T>(call, length_, context)),
        pyramid_(call, context, true),
        mixer_(call.weight, 0, plan_, context),
        channels_(pyramid_.channels),
        padded_outs_(round_up(outs_, kPanel<T>)),
        partial_row_(plan_.partial_count() * padded_outs_),
        roi_scratch_(
            context.take_per_thread<T>(greater(pyramid_.bins * channels_, length_ * outs_))) {}

  void run() const { has_few_outputs(call_, length_) ? run_by_panel() : run_by_roi(); }

 private:
  // A few RoIs at a time meet the whole weight.
  void run_by_roi() const {
    const Panels<T> weight = mixer_.mix_all(context_);
    const Index piece = context_.even_piece(pyramid_.count, 1, rois_per_product(plan_, call_));
    const auto input_scratch = context_.take_per_thread<T>(piece * plan_.tiles * mixer_.depth);
    const auto partial_scratch = context_.take_per_thread<T>(piece * plan_.tiles * partial_row_);
    context_.parallel_ranges(pyramid_.count, piece, [&](Index begin, Index end, int thread) {
      const Matrix<T> inputs{input_scratch[thread], mixer_.depth},
          partials{partial_scratch[thread], partial_row_};
      for (Index i = 0; i < end - begin; ++i) pool(begin + i, inputs.from(i * plan_.tiles), thread);
      fill_partials(end - begin, outs_, inputs, weight, partials);
      for (Index i = 0; i < end - begin; ++i)
        write(begin + i, partials.from(i * plan_.tiles), thread);
    });
  }

  // A panel of the weight at a time meets all RoIs, so it never leaves the cache.
  void run_by_panel() const {
    const Index rows = pyramid_.count * plan_.tiles;
    const Matrix<T> inputs{context_.take<T>(rows * mixer_.depth), mixer_.depth};
    const Matrix<T> partials{context_.take<T>(rows * partial_row_), partial_row_};
    const auto panels = context_.take_per_thread<T>(mixer_.depth * kPanel<T>);
    context_.parallel_for(pyramid_.count, [&](Index rank, int thread) {
      pool(rank, inputs.from(rank * plan_.tiles), thread);
    });
    context_.parallel_ranges(outs_, kPanel<T>, [&](Index begin, Index end, int thread) {
      mixer_.mix_panel({begin, end}, panels[thread], thread);
      fill_partials(pyramid_.count, end - begin, inputs,
                    Panels<T>::packed(panels[thread], mixer_.depth), partials.from(0, begin));
    });
    context_.parallel_for(pyramid_.count, [&](Index rank, int thread) {
      write(rank, partials.from(rank * plan_.tiles), thread);
    });
  }

  void pool(Index rank, Matrix<T> inputs, int thread) const {
    const Matrix<T> pooled{roi_scratch_[thread], channels_};
    pyramid_.pool_gated(pyramid_.trace(rank, thread), {0, channels_}, pooled, thread);
    plan_.inputs.apply(channels_, pooled, {inputs.data, channels_});
  }

  void fill_partials(Index rois, Index outs, Matrix<T> inputs, Panels<T> weight,
                     Matrix<T> partials) const {
    for (Index partial = 0; partial < plan_.partial_count(); ++partial) {
      const Range products = plan_.partials[partial];
      multiply(context_, rois * plan_.tiles, outs, products.size() * channels_,
               inputs.from(0, products.begin * channels_), weight.from(products.begin * channels_),
               Panels<T>::row_major(partials.at(0, partial * padded_outs_), partial_row_), false);
    }
  }

  void write(Index rank, Matrix<T> partials, int thread) const {
    output_.write(pyramid_.index(rank) * outs_ * length_, outs_ * length_, thread,
                  [&](T* target) { finish(rank, partials, target, thread); });
  }

  void finish(Index rank, Matrix<T> partials, T* target, int thread) const {
    if (read_roi(call_, pyramid_.index(rank)).status != RoiStatus::kValid) {
      return fill_nan(target, outs_ * length_);
    }
    const Matrix<T> result{roi_scratch_[thread], outs_};
    plan_.outputs.apply(outs_, {partials.data, padded_outs_}, result);
    if (call_.bias) {
      for_halving_packs<T, 4>(0, outs_, [&](auto bias, Index out) FH_INLINE_LAMBDA {
        bias.read(call_.bias.at<T>() + out);
        for (Index i = 0; i < length_; ++i) bias.add_to(result.at(i) + out, 1);
      });
    }
    copy_matrix(length_, outs_, result, Matrix<T>{target, 1, length_});
  }

  const RoiCall& call_;
  const OutputRuns<T> output_;
  Context& context_;
  const Index outs_, length_;
  const Conv1dPlan<T> plan_;
  const Pyramid<T> pyramid_;
  const WeightMixer<T> mixer_;
  const Index channels_, padded_outs_, partial_row_;
  const PerThread<T> roi_scratch_;
};

}  // namespace fastheads::cpu::FH_ISA
