// The gradients of deformable convolution, for one task or two. With G the output's gradient:
//   sample gradients = W^T G, which are scattered to the input with the bilinear weights, and
//   dotted with the corners for the offsets and masks; the weight's gradient = G samples^T.
//
// The input channels go a slice at a time, and the positions a chunk at a time. Each chunk has two
// phases: one split by position, then one split by what it adds into, so that every sum has one
// owner and one order.
#pragma once

#include "cpu/deform/sampling.h"

namespace fastheads::cpu::FH_ISA {

// The weight and its gradient are contiguous.
template <typename T>
class DeformBackward {
 public:
  DeformBackward(const DeformCall& call, const Tensors& grad_outputs, const DeformCall& grads,
                 Context& context)
      : call_(call), grad_outputs_(grad_outputs), grads_(grads), context_(context), shape_(call) {
    context.limit_threads(multiply_adds(call, shape_));
    for (int task = 0; task < call.tasks; ++task) {
      for (const Tensor* grad : {&grads.offsets[task], &grads.masks[task]}) {
        if (*grad) fill_zero<T>(*grad, context), need_coordinates_ = true;
      }
    }
    need_column_grads_ = need_coordinates_ || grads.input;
    slice_size_ = slice_channels<T>(shape_, kSliceDepth);
    chunk_size_ = lesser(round_up(shape_.positions(), kPanel<T>),
                         kSumLength * greater(4, context.threads() / 2));
    tile_size_ = context.even_piece(chunk_size_, kPanel<T>, tile_positions(context));
    column_stride_ = chunk_size_ + kPanel<T>;  // off a power of two, which would alias in the cache
    padded_outs_ = round_up(shape_.group_out_channels, kPanel<T>);
    allocate();
  }

  void run() {
    if (grads_.bias) sum_bias_grad();
    if (!need_column_grads_ && !grads_.weight) return;
    for_groups({0, shape_.channels}, slice_size_, [&](Index, Range slice) {
      start_slice(slice);
      for (task_ = 0; task_ < call_.tasks; ++task_) {
        for_groups({0, shape_.positions()}, chunk_size_, [&](Index, Range chunk) {
          chunk_ = chunk;
          context_.parallel_ranges(
              chunk.size(), tile_size_,
              [&](Index begin, Index end, int thread) { run_tile(begin, end, thread); });
          accumulate_chunk();
        });
      }
      if (grads_.weight) finish_weight_grad();
    });
    if (grads_.input) from_channels_last<T>(grad_input_, grads_.input, context_);
  }

 private:
  static constexpr Index kSliceDepth = 1152;
  static constexpr Index kSumLength = 192;  // positions in one partial sum of the weight gradient
  static constexpr Index kScatterPositions = 96;

  void allocate() {
    const Index depth = slice_size_ * shape_.taps;
    const Index groups = lesser<Index>(shape_.groups, slice_size_ / shape_.group_channels + 2);
    row_scratch_ = context_.take_per_thread<T>(tile_size_ * slice_size_);
    if (need_coordinates_ || grads_.weight) {
      const Tensor input = to_channels_last<T>(call_.input, context_);
      source_ = corner_source<T>(input, shape_, context_);
    }
    if (need_column_grads_) {
      weight_ = {context_.take<T>(depth * shape_.group_out_channels), shape_.group_out_channels};
      grad_scratch_ = context_.take_per_thread<T>(tile_size_ * shape_.group_out_channels);
      product_scratch_ = context_.take_per_thread<T>(tile_size_ * depth);
      sample_grads_ = context_.take<T>(chunk_size_ * depth);
    }
    if (grads_.input) {
      grad_input_ = channels_last_like<T>(grads_.input, context_);
      fill_zero<T>(grad_input_, context_);
      discarded_ = corner_source<T>(grad_input_, shape_, context_).outside;
    }
    if (grads_.weight) {
      columns_ = context_.take<T>(depth * column_stride_);
      chunk_grads_ = context_.take<T>(groups * chunk_size_ * padded_outs_);
      grad_weight_ = context_.take<T>(depth * padded_outs_);
    }
  }

  // Calls body(group, first row, rows, matrix) for each weight group in the slice. The rows are the
  // slice's, (channel, tap), and the matrix is their [row, output channel] part of `weight`.
  template <typename Body>
  void for_weight_groups(const Tensor& weight, Body&& body) const {
    for_groups(slice_, shape_.group_channels, [&](Index group, Range channels) {
      T* first = weight.at<T>(group * shape_.group_out_channels) +
                 (channels.begin - group * shape_.group_channels) * shape_.taps;
      body(group, (channels.begin - slice_.begin) * shape_.taps, channels.size() * shape_.taps,
           Matrix<T>{first, 1, shape_.group_channels * shape_.taps});
    });
  }

  void start_slice(Range slice) {
    slice_ = slice;
    if (grads_.weight) fill_zero(grad_weight_, slice.size() * shape_.taps * padded_outs_, context_);
    if (!need_column_grads_) return;
    for_weight_groups(call_.weight, [&](Index, Index row, Index rows, Matrix<T> weight) {
      copy_matrix(rows, shape_.group_out_channels, weight, weight_.from(row));
    });
  }

  void finish_weight_grad() const {
    for_weight_groups(grads_.weight, [&](Index, Index row, Index rows, Matrix<T> grad) {
      copy_matrix(rows, shape_.group_out_channels,
                  Matrix<T>{grad_weight_ + row * padded_outs_, padded_outs_}, grad);
    });
  }

  // The chunk's output gradients for one group, as [position, output channel].
  Panels<T> chunk_grads(Index group) const {
    const Index place = group - slice_.begin / shape_.group_channels;
    return Panels<T>::packed(chunk_grads_ + place * chunk_size_ * padded_outs_, chunk_size_);
  }

  // The gradients of one tap's samples in the chunk, as [position, channel of the slice].
  Matrix<T> sample_grads(int tap) const {
    return {sample_grads_ + tap * chunk_size_ * slice_size_, slice_size_};
  }

  // `begin` and `end` count from the start of the chunk.
  void run_tile(Index begin, Index end, int thread) const {
    const Index count = end - begin, outs = shape_.group_out_channels;
    const Index first = chunk_.begin + begin, last = chunk_.begin + end;
    const auto products = Panels<T>::packed(product_scratch_[thread], slice_size_ * shape_.taps);
    for_weight_groups(call_.weight, [&](Index group, Index row, Index rows, Matrix<T>) {
      const Tensor grad = narrow_channels<T>(grad_outputs_[task_], group * outs, outs);
      if (grads_.weight) {
        for_pixel_runs<T>(grad, first, last, [&](Index done, Index length, Matrix<T> run) {
          copy_to_panels(length, outs, run, chunk_grads(group).from(begin + done));
        });
      }
      if (!need_column_grads_) return;
      const auto grads = Panels<T>::packed(grad_scratch_[thread], outs);
      for (Index i = 0; i < count; i += kPanel<T>) {
        if (count - i < kPanel<T>) fill_matrix(outs, kPanel<T>, T(0), grads.panel(i));
        read_pixels(grad, first + i, lesser(first + i + kPanel<T>, last),
                    grads.panel(i).transposed());
      }
      multiply(context_, rows, count, outs, weight_.from(row), grads, products.from(row), false);
    });

    PositionRun<T> run(call_, shape_, task_, first, last);
    const Matrix<T> samples{row_scratch_[thread], slice_size_};
    for (int tap = 0; tap < shape_.taps; ++tap) {
      for (Index i = 0; need_column_grads_ && i < count; i += kPanel<T>) {
        copy_matrix(kPanel<T>, slice_.size(),
                    Matrix<T>{products.from(tap, i).data, 1, shape_.taps * kPanel<T>},
                    sample_grads(tap).from(begin + i));
      }
      if (!need_coordinates_ && !grads_.weight) continue;
      for_groups(slice_, shape_.offset_group_channels, [&](Index group, Range channels) {
        run.locate(group, tap, source_);
        const Index column = channels.begin - slice_.begin;
        source_.with_element([&](auto element) {
          using Element = decltype(element);
          if (need_coordinates_) {
            revisit_samples<Element>(run, group * shape_.taps + tap, channels,
                                     sample_grads(tap).from(begin, column),
                                     samples.from(0, column));
          } else {
            blend_samples<true, Element>(run, channels, samples.from(0, column));
          }
        });
      });
      if (!grads_.weight) continue;
      copy_matrix(
          count, slice_.size(), samples,
          Matrix<T>{columns_ + tap * column_stride_ + begin, 1, shape_.taps * column_stride_});
    }
  }

  // One read of the corners gives both the coordinate gradients and the samples themselves.
  template <typename Element>
  void revisit_samples(const PositionRun<T>& run, Index mask_channel, Range channels,
                       Matrix<T> sample_grads, Matrix<T> samples) const {
    const int count = run.count();
    T dots[4][PositionRun<T>::kMost];
    for (int i = 0; i < count; ++i) {
      const Element* corners[4];
      FH_UNROLL for (int k = 0; k < 4; ++k) corners[k] = run.template corner<Element>(i, k);
      const T weights[4] = {run.weight(i, 0), run.weight(i, 1), run.weight(i, 2), run.weight(i, 3)};
      Vec<T> wide_dots[4] = {};
      T narrow_dots[4] = {};
      for_packs<T>(0, channels.size(), [&](auto pack, Index c) FH_INLINE_LAMBDA {
        using V = typename decltype(pack)::Part;
        const V grad = load<V>(sample_grads.at(i) + c);
        FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
          const V value = load<V>(corners[corner] + channels.begin + c);
          pack.parts[0] += weights[corner] * value;
          if constexpr (std::is_same_v<V, T>) {
            narrow_dots[corner] += grad * value;
          } else {
            wide_dots[corner] += grad * value;
          }
        }
        pack.write(samples.at(i) + c);
      });
      FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
        if (channels.size() >= kLanes<T>) narrow_dots[corner] += sum_lanes<T>(wide_dots[corner]);
        dots[corner][i] = narrow_dots[corner];
      }
    }
    T *const dy = dots[0], *const dx = dots[1], *const mask = dots[2];
    for (int i = 0; i < count; ++i) {
      const auto grad =
          sample_gradient(run.sample(i), {dots[0][i], dots[1][i], dots[2][i], dots[3][i]});
      dy[i] = grad.dy, dx[i] = grad.dx, mask[i] = grad.mask;
    }
    for (int i = 0; call_.flat_at_minus_one && i < count; ++i) {
      const Sample<T> sample = run.sample(i);
      if (is_at_minus_one(sample.top, sample.down)) dy[i] = 0;
      if (is_at_minus_one(sample.left, sample.right)) dx[i] = 0;
    }
    if (grads_.masks[task_]) run.add_to_channel(grads_.masks[task_], mask_channel, mask);
    if (!grads_.offsets[task_]) return;
    run.add_to_channel(grads_.offsets[task_], 2 * mask_channel, dy);
    run.add_to_channel(grads_.offsets[task_], 2 * mask_channel + 1, dx);
  }

  void accumulate_chunk() const {
    const Index channels = context_.even_piece(slice_.size(), kPanel<T>, slice_.size());
    const Index scatters = grads_.input ? ceil_div(slice_.size(), channels) : 0;
    const Index rows = slice_.size() * shape_.taps;
    const Index item_rows = context_.multiplies_in_bfloat16() ? 288 : 96;  // to repay rounding G
    const Index products = grads_.weight ? ceil_div(rows, item_rows) : 0;
    context_.parallel_for(scatters + products, [&](Index item, int) {
      if (item < scatters) {
        const Index begin = slice_.begin + item * channels;
        scatter({begin, lesser(begin + channels, slice_.end)});
      } else {
        const Index begin = (item - scatters) * item_rows;
        add_weight_grad({begin, lesser(begin + item_rows, rows)});
      }
    });
  }

  void scatter(Range owned) const {
    const CornerSource<T> target{grad_input_.at<T>(), discarded_};
    for_groups(chunk_, kScatterPositions, [&](Index, Range positions) {
      PositionRun<T> run(call_, shape_, task_, positions.begin, positions.end);
      for_groups(owned, shape_.offset_group_channels, [&](Index group, Range channels) {
        for (int tap = 0; tap < shape_.taps; ++tap) {
          run.locate(group, tap, target);
          const Matrix<T> grads = sample_grads(tap).from(positions.begin - chunk_.begin);
          for (int i = 0; i < run.count(); ++i) {
            T* corners[4] = {run.corner(i, 0), run.corner(i, 1), run.corner(i, 2),
                             run.corner(i, 3)};
            const T weights[4] = {run.weight(i, 0), run.weight(i, 1), run.weight(i, 2),
                                  run.weight(i, 3)};
            for_halving_packs<T, 4>(channels.begin, channels.end,
                                    [&](auto grad, Index c) FH_INLINE_LAMBDA {
                                      grad.read(grads.at(i) + (c - slice_.begin));
                                      FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
                                        grad.add_to(corners[corner] + c, weights[corner]);
                                      }
                                    });
          }
        }
      });
    });
  }

  void add_weight_grad(Range owned) const {
    const Index first = slice_.begin * shape_.taps;
    for_groups({first + owned.begin, first + owned.end}, shape_.group_channels * shape_.taps,
               [&](Index group, Range rows) {
                 const Index row = rows.begin - first;
                 for_groups({0, chunk_.size()}, kSumLength, [&](Index, Range positions) {
                   multiply(context_, rows.size(), shape_.group_out_channels, positions.size(),
                            Matrix<T>{columns_, column_stride_}.from(row, positions.begin),
                            chunk_grads(group).from(positions.begin),
                            Panels<T>::row_major(grad_weight_, padded_outs_).from(row), true);
                 });
               });
  }

  void sum_bias_grad() const {
    constexpr Index kWidth = kPanel<T>;
    context_.parallel_ranges(shape_.out_channels, kWidth, [&](Index begin, Index end, int) {
      double totals[kWidth] = {};
      T block[kSumLength * kWidth] = {};
      for (const Tensor& grad : grad_outputs_) {
        for_groups({0, shape_.positions()}, kSumLength, [&](Index, Range positions) {
          read_pixels(narrow_channels<T>(grad, begin, end - begin), positions.begin, positions.end,
                      Matrix<T>{block, kWidth});
          Pack<T, Vec<T>, 2> sum{};
          for (Index i = 0; i < positions.size(); ++i) sum.add(1, block + i * kWidth);
          for (Index c = 0; c < kWidth; ++c) totals[c] += sum.parts[c / kLanes<T>][c % kLanes<T>];
        });
      }
      for (Index c = begin; c < end; ++c) *grads_.bias.at<T>(c) = T(totals[c - begin]);
    });
  }

  const DeformCall& call_;
  const Tensors& grad_outputs_;
  const DeformCall& grads_;
  Context& context_;
  const DeformShape shape_;
  bool need_coordinates_ = false, need_column_grads_;
  Index slice_size_, chunk_size_, tile_size_, column_stride_, padded_outs_;

  Range slice_{}, chunk_{};
  int task_ = 0;

  CornerSource<T> source_{};
  Tensor grad_input_;
  T* discarded_ = nullptr;  // a cell that takes the gradients of corners off the map
  Matrix<T> weight_{};      // the slice's, as [(channel, tap), output channel]
  T *sample_grads_ = nullptr, *columns_ = nullptr, *chunk_grads_ = nullptr, *grad_weight_ = nullptr;
  PerThread<T> row_scratch_{}, grad_scratch_{}, product_scratch_{};
};

}  // namespace fastheads::cpu::FH_ISA
