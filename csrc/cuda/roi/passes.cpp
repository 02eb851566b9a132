// RoIAlign over a pyramid, then the gate, then SR's convolution along the flattened bins.
//
// The kernels pool and cuDNN convolves. The RoIs are cut into pieces whose scratch fits the limit.
// Channels-last copies of NCHW maps, and of their gradients, come on top of that.
#include <optional>

#include "cuda/roi/launchers.h"

namespace fastheads::cuda {
namespace {

// cuDNN plans, and may autotune, for each batch size that it meets. So it gets one of four sizes
// between each power of two and the next.
Index batch_step(Index count) {
  Index step = 16;
  while (8 * step <= count) step *= 2;
  return step;
}

Index padded_batch(Index count) { return round_up(count, batch_step(count)); }

class Pass {
 public:
  // In a forward pass, `grads` is empty and `output` is written. Otherwise it is a gradient.
  Pass(const RoiCall& call, const Tensor& output, const RoiCall* grads, Torch& torch)
      : call_(call),
        output_(call.weight ? with_unit_height(output) : output),
        grads_(grads ? *grads : RoiCall{}),
        is_backward_(grads),
        torch_(torch),
        dtype_(call.features[0].dtype),
        count_(call.rois.size[0]),
        channels_(call.features[0].size[1]),
        bins_(Index(call.output_size[0]) * call.output_size[1]),
        // A longer stride gives the same single output, and cuDNN may refuse it.
        stride_(int(lesser(Index(call.stride), bins_ + 2 * call.padding))) {
    for (const Tensor& grad : grads_.features) unpools_ |= grad && element_count(grad) > 0;
    reserve();
  }

  void run() {
    if (grads_.bias) torch_.sum_bias_grad(output_, grads_.bias, false);
    if (is_backward_ && !unpools_ && !pools()) return;
    for (first_ = 0; first_ < count_; first_ += most_) {
      piece_ = call_;
      piece_.rois = of_piece(call_.rois), piece_.levels = of_piece(call_.levels);
      is_backward_ ? backward_piece() : forward_piece();
      torch_.release();
    }
    if (grads_.gate) sum_gate_grad(gate_shares(), images_, grads_.gate, torch_.stream);
  }

 private:
  static Tensor with_unit_height(const Tensor& t) {
    return strided(t, {t.size[0], t.size[1], 1, t.size[2]},
                   {t.stride[0], t.stride[1], 0, t.stride[2]});
  }

  bool pools() const { return !is_backward_ || grads_.gate || grads_.weight; }
  Index rois() const { return lesser(most_, count_ - first_); }
  Index rows() const { return pads_ ? padded_batch(rois()) : rois(); }
  bool is_last() const { return first_ + rois() == count_; }
  Tensor of_piece(const Tensor& tensor) const { return narrowed(tensor, 0, first_, rois()); }
  Tensor gate_shares() const { return strided(gate_shares_, {count_, channels_}, {channels_, 1}); }

  void reserve() {
    if (call_.weight) workspace_.reserve(weight_, dtype_, element_count(call_.weight));
    if (!is_backward_ && call_.bias && !is_plain_vector(call_.bias, dtype_)) {
      workspace_.reserve(bias_, dtype_, call_.bias.size[0]);
    }
    if (grads_.gate) {
      workspace_.reserve(gate_shares_, wide(dtype_), count_ * channels_);
      workspace_.reserve(images_, DType::kInt32, count_);
    }
    weight_sum_.emplace(with_unit_height(grads_.weight), workspace_);

    // In elements for each RoI. cuDNN's results count too, though torch allocates them.
    const Index pooled = channels_ * bins_, output = element_count(output_) / count_;
    const bool keeps_pooled = call_.weight || grads_.gate;
    const bool copies_output =
        is_backward_ && (call_.weight || (channels_ >= kFewChannels && !is_pixels(output_)));
    const Index results = !call_.weight ? 0 : is_backward_ ? pooled : output;
    const Index elements = (keeps_pooled ? pooled : 0) + (copies_output ? output : 0) + results;
    const Index bytes =
        elements * item_bytes(dtype_) + (unpools_ ? RoiLists::bytes_per_roi(call_) : 0);
    most_ = bytes ? greater(workspace_.room(torch_) / bytes, Index(1)) : count_;
    if (call_.weight && most_ >= batch_step(most_)) most_ -= most_ % batch_step(most_);
    most_ = call_.weight ? lesser(most_, count_) : even_share(count_, most_);
    pads_ = call_.weight && padded_batch(most_) * bytes <= torch_.scratch_bytes;

    first_ = 0;
    if (keeps_pooled) workspace_.reserve(pooled_, dtype_, rows() * pooled);
    if (copies_output) workspace_.reserve(grad_output_, dtype_, rows() * output);
    if (unpools_) lists_.reserve(workspace_, call_, most_, grads_);
    const bool copies_maps = pools() && pools_from_pixels(call_);
    for (int level = 0; level < call_.level_count; ++level) {
      const Tensor &map = call_.features[level], &grad = grads_.features[level];
      if (copies_maps && !is_pixels(map))
        workspace_.reserve(maps_[level], dtype_, element_count(map));
      if (grad && channels_ >= kFewChannels && !is_pixels(grad)) {
        workspace_.reserve(grad_maps_[level], dtype_, element_count(grad));
      }
    }
    workspace_.allocate(torch_, dtype_);
  }

  // Points the piece at the copies of the maps. The first piece makes those, and the parameters'.
  Transposes operands_to_prepare() {
    Transposes transposes(dtype_);
    for (int level = 0; level < call_.level_count; ++level) {
      if (!maps_[level]) continue;
      piece_.features[level] = as_pixels(maps_[level], call_.features[level]);
      if (first_ == 0) transposes.add(call_.features[level], piece_.features[level]);
    }
    if (first_ > 0 || !call_.weight) return transposes;
    transposes.add(with_unit_height(call_.weight), weight());
    transposes.add_vector(call_.bias, bias_);
    return transposes;
  }

  Tensor weight() const { return as_pixels(weight_, with_unit_height(call_.weight)); }
  Tensor as_bins(const Tensor& memory) const {
    return as_pixels(memory, rows(), channels_, call_.output_size[0], call_.output_size[1]);
  }
  Tensor flat_pooled() const { return as_pixels(pooled_, rows(), channels_, 1, bins_); }

  void forward_piece() {
    operands_to_prepare().to_pixels(torch_.stream);
    if (!call_.weight) return pool(piece_, output_, false, torch_.stream);
    pool(piece_, as_bins(pooled_), false, torch_.stream);
    const Tensor reduced = torch_.convolve(flat_pooled(), weight(), bias_ ? bias_ : call_.bias,
                                           stride_, call_.padding);
    Transposes results(dtype_);
    results.add(of_piece(output_), as_pixels(reduced, reduced));
    results.to_planes(torch_.stream);
  }

  void backward_piece() {
    const Stream stream = torch_.stream;
    Transposes operands = operands_to_prepare();
    Tensor grad = of_piece(output_);
    if (grad_output_) {
      operands.add(grad, as_pixels(grad_output_, grad));
      grad = as_pixels(grad_output_, rows(), grad.size[1], grad.size[2], grad.size[3]);
      const Tensor padding = narrowed(grad, 0, rois(), rows() - rois());
      operands.clear(padding.data, element_count(padding) * item_bytes(dtype_));
    } else if (is_pixels(grad)) {
      grad = as_pixels(grad, grad);
    }
    unpools_ ? list_rois(piece_, lists_, operands, stream) : operands.to_pixels(stream);

    const auto through_convolution = [&](Torch::Of which) {
      return torch_.convolution_grad(which, grad, flat_pooled(), weight(), stride_, call_.padding);
    };
    Tensor pooled_grads = grad;
    if (call_.weight && (unpools_ || grads_.gate)) {
      pooled_grads = as_bins(through_convolution(Torch::Of::kInput));
    }
    if (pools()) pool_again(pooled_grads);
    Transposes results(dtype_);
    if (grads_.weight) {
      const Tensor term = through_convolution(Torch::Of::kWeight);
      const auto [target, addend] = weight_sum_->next(is_last());
      results.add(target, as_pixels(term, term), addend);
    }
    if (unpools_) {
      RoiCall targets = grads_;
      for (int level = 0; level < call_.level_count; ++level) {
        Tensor& target = targets.features[level];
        if (target && channels_ >= kFewChannels) target = staged(target, grad_maps_[level]);
        if (is_last()) results.pair(grads_.features[level], target);
      }
      unpool(piece_, lists_, pooled_grads, targets, first_ > 0, stream);
    }
    results.to_planes(stream);
  }

  // The gate's gradient needs the pooled values without the gate, and the weight's with it.
  void pool_again(const Tensor& pooled_grads) const {
    RoiCall pooling = piece_;
    if (grads_.gate) pooling.gate = {};
    pool(pooling, as_bins(pooled_), true, torch_.stream);
    if (!grads_.gate) return;
    share_gate_grad(piece_, as_bins(pooled_), pooled_grads, bool(grads_.weight),
                    of_piece(gate_shares()), of_piece(images_), torch_.stream);
  }

  const RoiCall& call_;
  const Tensor output_;
  const RoiCall grads_;
  const bool is_backward_;
  Torch& torch_;
  const DType dtype_;
  const Index count_, channels_, bins_;
  const int stride_;
  bool unpools_ = false, pads_ = false;
  Index most_ = 0, first_ = 0;
  RoiCall piece_;

  // Scratch. The copies of operands are defined only where those cannot be used as they lie.
  Workspace workspace_;
  Tensor pooled_, grad_output_, weight_, bias_, gate_shares_, images_;
  Tensor maps_[kMaxLevels], grad_maps_[kMaxLevels];
  RoiLists lists_;
  std::optional<GradientSum> weight_sum_;
};

}  // namespace

void forward(const RoiCall& call, const Tensors& outputs, Torch& torch) {
  Pass(call, outputs[0], nullptr, torch).run();
}

void backward(const RoiCall& call, const Tensors& grad_outputs, const RoiCall& grads,
              Torch& torch) {
  Pass(call, grad_outputs[0], &grads, torch).run();
}

}  // namespace fastheads::cuda
