// out[p] = bias + sum over taps k of W_k . (mask[k, p] * bilinear(input, p + tap k + offset[k, p]))
//
// This kernel samples first. A thread takes a tile of positions, samples a slice of the channels
// into columns, and multiplies those by the weight while they are in L2. Columns have positions
// across the vector lanes, so the weight is used as it stands and groups of any width fill the
// vectors.
#pragma once

#include "cpu/deform/sampling.h"

namespace fastheads::cpu::FH_ISA {

// Fills columns[(channel - slice.begin) * taps + tap][position].
template <typename T>
void sample_columns(PositionRun<T>& run, const DeformShape& shape, const CornerSource<T>& source,
                    Range slice, Matrix<T> rows, Panels<T> columns) {
  const Index padded = round_up(run.count(), kPanel<T>);
  fill_matrix(padded - run.count(), slice.size(), T(0), rows.from(run.count()));
  for (int tap = 0; tap < shape.taps; ++tap) {
    sample_tap(run, shape, source, slice, tap, rows);
    Panels<T> tap_rows = columns.from(tap);
    tap_rows.row_stride *= shape.taps;
    copy_to_panels(slice.size(), padded, rows.transposed(), tap_rows);
  }
}

// The weight is contiguous.
template <typename T>
void deform_sample_first(const DeformCall& call, const Tensors& outputs, Context& context) {
  const DeformShape shape(call);
  context.limit_threads(multiply_adds(call, shape));
  const Tensor input = to_channels_last<T>(call.input, context);
  const auto source = corner_source<T>(input, shape, context);
  const Matrix<T> weight{call.weight.at<T>(), shape.group_channels * shape.taps};

  constexpr Index kDepth = 576;  // with a full tile, the columns take under half of a 512 KB L2
  const Index slice_size = slice_channels<T>(shape, kDepth);
  const Index tile = context.even_piece(shape.positions(), kPanel<T>, tile_positions(context));
  const Index tiles = ceil_div(shape.positions(), tile);
  const auto row_scratch = context.take_per_thread<T>(tile * slice_size);
  const auto column_scratch = context.take_per_thread<T>(tile * slice_size * shape.taps);
  const auto sum_scratch = context.take_per_thread<T>(tile * shape.out_channels);

  context.parallel_for(tiles * call.tasks, [&](Index item, int thread) {
    const int task = int(item % call.tasks);
    const Index begin = item / call.tasks * tile, end = lesser(begin + tile, shape.positions());
    PositionRun<T> run(call, shape, task, begin, end);
    const auto columns = Panels<T>::packed(column_scratch[thread], slice_size * shape.taps);
    const auto sums = Panels<T>::row_major(sum_scratch[thread], tile);
    for (Index out = 0; call.bias && out < shape.out_channels; ++out) {
      std::fill_n(sums.from(out).data, tile, *call.bias.at<T>(out));
    }
    for_groups({0, shape.channels}, slice_size, [&](Index, Range slice) {
      sample_columns(run, shape, source, slice, {row_scratch[thread], slice_size}, columns);
      for_groups(slice, shape.group_channels, [&](Index group, Range channels) {
        const Index out = group * shape.group_out_channels;
        const Index done = channels.begin - group * shape.group_channels;
        multiply(context, shape.group_out_channels, end - begin, channels.size() * shape.taps,
                 weight.from(out, done * shape.taps),
                 columns.from((channels.begin - slice.begin) * shape.taps), sums.from(out),
                 call.bias || done > 0);
      });
    });
    write_output(outputs[task], {begin, end}, {0, shape.out_channels},
                 Matrix<T>{sums.data, 1, tile});
  });
}

}  // namespace fastheads::cpu::FH_ISA
