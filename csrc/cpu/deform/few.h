// Deformable convolution at too few positions to fill a vector. Reading the weight is then all of
// the work, so each of its rows streams past once, in dot products with the columns.
#pragma once

#include "cpu/deform/sampling.h"

namespace fastheads::cpu::FH_ISA {

inline bool has_few_positions(const DeformCall& call) {
  const DeformShape shape(call);
  return call.tasks * shape.positions() <= 24 && shape.group_out_channels >= 8 &&
         shape.group_channels * shape.taps >= 128;
}

// The weight is contiguous.
template <typename T>
void deform_few_positions(const DeformCall& call, const Tensors& outputs, Context& context) {
  const DeformShape shape(call);
  context.limit_threads(multiply_adds(call, shape));
  const Index positions = shape.positions(), count = call.tasks * positions;
  const Tensor input = to_channels_last<T>(call.input, context);
  const auto source = corner_source<T>(input, shape, context);
  const Index depth = shape.group_channels * shape.taps, outs = shape.out_channels;
  const Matrix<T> columns{context.take<T>(count * shape.groups * depth), shape.groups * depth};
  const Matrix<T> sums{context.take<T>(count * outs), outs};

  constexpr Index kSlice = 256;
  const auto row_scratch = context.take_per_thread<T>(positions * kSlice);
  context.parallel_ranges(shape.channels, kSlice, [&](Index begin, Index end, int thread) {
    const Matrix<T> rows{row_scratch[thread], kSlice};
    for (int task = 0; task < call.tasks; ++task) {
      PositionRun<T> run(call, shape, task, 0, positions);
      for (int tap = 0; tap < shape.taps; ++tap) {
        sample_tap(run, shape, source, {begin, end}, tap, rows);
        T* first = columns.at(task * positions, begin * shape.taps + tap);
        copy_matrix(positions, end - begin, rows, Matrix<T>{first, columns.row_stride, shape.taps});
      }
    }
  });

  const Matrix<T> weight{call.weight.at<T>(), depth};
  T zero = 0;
  copy_matrix(
      count, outs,
      call.bias ? Matrix<T>{call.bias.at<T>(), 0, call.bias.stride[0]} : Matrix<T>{&zero, 0, 0},
      sums);
  context.parallel_ranges(
      outs, context.even_piece(outs, kDotRows, 96), [&](Index begin, Index end, int) {
        for_groups({begin, end}, shape.group_out_channels, [&](Index group, Range rows) {
          add_dot_products(rows.size(), count, depth, weight.from(rows.begin),
                           columns.from(0, group * depth), sums.from(0, rows.begin).transposed());
        });
      });
  for (int task = 0; task < call.tasks; ++task) {
    write_output(outputs[task], {0, positions}, {0, outs}, sums.from(task * positions));
  }
}

}  // namespace fastheads::cpu::FH_ISA
