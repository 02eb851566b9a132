// The gradients of SR. The output's gradient goes back through the plan of conv1d_plan.h,
// transposed, to that of the pooled values, which is gated and scattered into the maps. The
// weight's and the gate's gradients need the pooled values, which are pooled again.
#pragma once

#include "cpu/roi/sr_weight.h"

namespace fastheads::cpu::FH_ISA {

// Each chunk of RoIs goes through two phases: one split by RoI, then one split by what it adds
// into, so that every sum has one owner and one order.
template <typename T>
class RoiSrBackward {
 public:
  RoiSrBackward(const RoiCall& call, const Tensor& grad_output, const RoiCall& grads,
                Context& context)
      : grad_output_(grad_output),
        grads_(grads),
        context_(context),
        outs_(grad_output.size[1]),
        length_(grad_output.size[2]),
        plan_(plan_sr<T>(call, length_, context)),
        pyramid_(call, context, grads.gate || grads.weight),
        gradients_(pyramid_, grads, context),
        channels_(pyramid_.channels),
        padded_outs_(round_up(outs_, kPanel<T>)),
        padded_channels_(round_up(channels_, kPanel<T>)),
        input_row_(plan_.products * channels_),
        partial_row_(plan_.partial_count() * outs_),
        piece_(rois_per_product(plan_, call)),
        sum_rois_(4 * piece_),
        need_pooled_grads_(gradients_.wants_maps() || grads.gate),
        unmix_outputs_(plan_.outputs.transposed(plan_.tiles * plan_.partial_count())),
        unmix_inputs_(plan_.inputs.transposed(pyramid_.bins)) {
    chunk_size_ = lesser(pyramid_.count, sum_rois_ * ceil_div(context.threads(), 4));
    allocate(call.weight);
  }

  void run() {
    for_groups({0, pyramid_.count}, chunk_size_, [&](Index, Range chunk) {
      chunk_ = chunk;
      context_.parallel_ranges(
          chunk.size(), context_.even_piece(chunk.size(), 1, piece_),
          [&](Index begin, Index end, int thread) { run_piece(begin, end, thread); });
      accumulate_chunk();
    });
    gradients_.finish();
    if (grads_.weight) finish_weight_grad();
    for (Index out = 0; grads_.bias && out < outs_; ++out) {
      *grads_.bias.at<T>(out) = T(bias_totals_[out]);
    }
  }

 private:
  void allocate(const Tensor& weight) {
    const Index rows = chunk_size_ * plan_.tiles;
    partial_grads_ = {context_.take<T>(rows * partial_row_), partial_row_};
    roi_scratch_ = context_.take_per_thread<T>(greater(pyramid_.bins * channels_, length_ * outs_));
    Index scratch_size = 0;
    if (need_pooled_grads_) {
      weight_ = WeightMixer<T>(weight, 1, plan_, context_).mix_all(context_);
      pooled_grads_ = context_.take<T>(chunk_size_ * pyramid_.bins * channels_);
      scratch_size = lesser(piece_, chunk_size_) * plan_.tiles * plan_.products * padded_channels_;
    }
    if (grads_.weight) {
      inputs_ = {context_.take<T>(rows * input_row_), input_row_};
      mixed_grad_ = context_.take<T>(input_row_ * padded_outs_);
      fill_zero(mixed_grad_, input_row_ * padded_outs_, context_);
      const Index sum_rows = lesser(sum_rois_, chunk_size_) * plan_.tiles;
      scratch_size = greater(scratch_size, greater(sum_rows * (channels_ + padded_outs_),
                                                   lesser(kFinishChannels, channels_) *
                                                       weight.size[2] * padded_outs_));
    }
    scratch_ = context_.take_per_thread<T>(scratch_size);
    if (grads_.bias) {
      bias_rows_ = {context_.take<T>(chunk_size_ * outs_), outs_};
      bias_totals_ = context_.take<double>(outs_);
      std::fill_n(bias_totals_, outs_, 0.0);
    }
  }

  Matrix<T> pooled_grads(Index roi) const {
    return {pooled_grads_ + roi * pyramid_.bins * channels_, channels_};
  }

  // `begin` and `end` count from the start of the chunk.
  void run_piece(Index begin, Index end, int thread) const {
    const Matrix<T> grad{roi_scratch_[thread], outs_}, pooled{roi_scratch_[thread], channels_};
    for (Index roi = begin; roi < end; ++roi) {
      const Index index = pyramid_.index(chunk_.begin + roi);
      read_pixels(grad_output_, index * length_, (index + 1) * length_, grad);
      unmix_outputs_.apply(outs_, grad, {partial_grads_.at(roi * plan_.tiles), outs_});
      if (!grads_.bias) continue;
      for_packs<T, 4>(0, outs_, [&](auto sum, Index out) FH_INLINE_LAMBDA {
        for (Index i = 0; i < length_; ++i) sum.add(1, grad.at(i) + out);
        sum.write(bias_rows_.at(roi) + out);
      });
    }
    const Matrix<T> input_grads{scratch_[thread], plan_.products * padded_channels_};
    for (Index partial = 0; need_pooled_grads_ && partial < plan_.partial_count(); ++partial) {
      for (Index q = plan_.partials[partial].begin; q < plan_.partials[partial].end; ++q) {
        multiply(
            context_, (end - begin) * plan_.tiles, channels_, outs_,
            partial_grads_.from(begin * plan_.tiles, partial * outs_), weight_.from(q * outs_),
            Panels<T>::row_major(input_grads.at(0, q * padded_channels_), input_grads.row_stride),
            false);
      }
    }
    const Range all{0, channels_};
    for (Index roi = begin; roi < end; ++roi) {
      const Footprint<T> f = pyramid_.trace(chunk_.begin + roi, thread);
      if (grads_.gate || grads_.weight) pyramid_.pool(f, all, pooled, thread);
      if (need_pooled_grads_) {
        unmix_inputs_.apply(channels_,
                            {input_grads.at((roi - begin) * plan_.tiles), padded_channels_},
                            pooled_grads(roi));
        if (grads_.gate) gradients_.record_gate_grad(f, all, pooled, pooled_grads(roi));
        pyramid_.apply_gate(f, all, pooled_grads(roi));
      }
      if (!grads_.weight) continue;
      pyramid_.apply_gate(f, all, pooled);
      plan_.inputs.apply(channels_, pooled, {inputs_.at(roi * plan_.tiles), channels_});
    }
  }

  void accumulate_chunk() const {
    const Index block = context_.even_piece(channels_, kPanel<T>, channels_);
    const Index scatters = gradients_.wants_maps() ? ceil_div(channels_, block) : 0;
    const Index products = grads_.weight ? plan_.products : 0;
    context_.parallel_for(scatters + products, [&](Index item, int thread) {
      if (item >= scatters) return add_weight_grad(item - scatters, thread);
      const Range owned{item * block, lesser((item + 1) * block, channels_)};
      for (Index roi = 0; roi < chunk_.size(); ++roi) {
        gradients_.scatter(pyramid_.trace(chunk_.begin + roi, thread), owned,
                           pooled_grads(roi).from(0, owned.begin), thread);
      }
    });
    for (Index roi = 0; grads_.bias && roi < chunk_.size(); ++roi) {
      for (Index out = 0; out < outs_; ++out) bias_totals_[out] += bias_rows_.at(roi)[out];
    }
  }

  void add_weight_grad(Index product, int thread) const {
    Index partial = 0;
    while (plan_.partials[partial].end <= product) ++partial;
    for_groups({0, chunk_.size()}, sum_rois_, [&](Index, Range rois) {
      const Index first = rois.begin * plan_.tiles, rows = rois.size() * plan_.tiles;
      const auto grads = Panels<T>::packed(scratch_[thread], rows);
      const Matrix<T> inputs{scratch_[thread] + rows * padded_outs_, rows};
      copy_to_panels(rows, outs_, partial_grads_.from(first, partial * outs_), grads);
      copy_matrix(rows, channels_, inputs_.from(first, product * channels_), inputs.transposed());
      multiply(context_, channels_, outs_, rows, inputs, grads,
               Panels<T>::row_major(mixed_grad_, padded_outs_).from(product * channels_), true);
    });
  }

  // The weight's gradient is contiguous.
  void finish_weight_grad() const {
    const Tensor& grad = grads_.weight;
    const Index taps = grad.size[2];
    const Mixer<T> unmix_taps = plan_.taps.transposed(taps);
    context_.parallel_ranges(channels_, kFinishChannels, [&](Index begin, Index end, int thread) {
      const Matrix<T> by_tap{scratch_[thread], padded_outs_};  // [(channel, tap), out]
      for (Index c = begin; c < end; ++c) {
        unmix_taps.apply(padded_outs_, {mixed_grad_ + c * padded_outs_, channels_ * padded_outs_},
                         by_tap.from((c - begin) * taps));
      }
      copy_matrix(outs_, (end - begin) * taps, by_tap.transposed(),
                  Matrix<T>{grad.at<T>(0, begin), grad.stride[0]});
    });
  }

  static constexpr Index kFinishChannels = 32;  // enough to write whole cache lines

  const Tensor& grad_output_;
  const RoiCall& grads_;
  Context& context_;
  const Index outs_, length_;
  const Conv1dPlan<T> plan_;
  const Pyramid<T> pyramid_;
  const PyramidGradients<T> gradients_;
  const Index channels_, padded_outs_, padded_channels_, input_row_, partial_row_;
  const Index piece_, sum_rois_;  // RoIs in one item, and in one partial sum of the weight gradient
  const bool need_pooled_grads_;
  const Mixer<T> unmix_outputs_, unmix_inputs_;

  Index chunk_size_;
  Range chunk_{};
  Panels<T> weight_{};
  Matrix<T> inputs_{}, partial_grads_{}, bias_rows_{};
  T *pooled_grads_ = nullptr, *mixed_grad_ = nullptr;
  double* bias_totals_ = nullptr;
  PerThread<T> roi_scratch_{}, scratch_{};
};

}  // namespace fastheads::cpu::FH_ISA
