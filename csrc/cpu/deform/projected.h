// TaConv, projecting first: out_t[p] = bias + sum over taps k of mask_t[k, p] * bilinear(W_k input,
// ..).
//
// Sampling commutes with mixing channels, so each tap's weight is applied to the map once and both
// tasks sample the result: half the products of sampling first. The result is nine times the map,
// so it exists for one "band" of the input's rows at a time. A thread owns some output channels.
#pragma once

#include "cpu/deform/bands.h"

namespace fastheads::cpu::FH_ISA {

inline bool projecting_pays(const DeformCall& call) {
  const DeformShape shape(call);
  // Below these sizes, the products saved cost less than sorting and repacking the weight.
  const bool saves_work = call.tasks == 2 && 2 * shape.cells() <= 3 * shape.out_cells() &&
                          shape.channels >= 32 && shape.out_channels >= 16 &&
                          shape.positions() >= 32;
  const bool fits_bands = shape.groups == 1 && shape.offset_groups == 1 &&
                          shape.width <= Bands<float>::kMostWidth && shape.out_cells() < (1 << 28);
  return saves_work && fits_bands;
}

// The contiguous weight as panels [(tap, channel), output channel].
template <typename T>
Panels<T> pack_by_tap(const Tensor& weight, const DeformShape& shape, Context& context) {
  const Index depth = shape.channels * shape.taps;
  const auto packed =
      Panels<T>::packed(context.take<T>(round_up(shape.out_channels, kPanel<T>) * depth), depth);
  const auto scratch = context.take_per_thread<T>(depth * kPanel<T>);
  context.parallel_ranges(shape.out_channels, kPanel<T>, [&](Index begin, Index end, int thread) {
    const auto by_channel = Panels<T>::packed(scratch[thread], depth);
    copy_to_panels(depth, end - begin, Matrix<T>{weight.at<T>(begin), 1, depth}, by_channel);
    for (int tap = 0; tap < shape.taps; ++tap) {
      copy_matrix(shape.channels, kPanel<T>,
                  Matrix<T>{by_channel.from(tap).data, shape.taps * kPanel<T>},
                  packed.from(tap * shape.channels).panel(begin));
    }
  });
  return for_many_products(context, packed, depth, shape.out_channels, shape.channels);
}

template <typename T>
void add_band_samples(const BandSample<T>* samples, Index count, Index channels,
                      Matrix<T> projected, Matrix<T> sums) {
  constexpr Index kAhead = 6;  // the sums come from L3, in an order no prefetcher can guess
  for (Index i = 0; i < count; ++i) {
    const BandSample<T> sample = samples[i];
    const T* ahead = sums.at(samples[lesser(i + kAhead, count - 1)].target);
    T* row = sums.at(sample.target);
    for_packs<T, 8>(0, channels, [&](auto sum, Index c) FH_INLINE_LAMBDA {
      FH_UNROLL for (int line = 0; line < sum.kWidth; line += 64 / sizeof(T)) {
        __builtin_prefetch(ahead + c + line, 1);
      }
      sum.read(row + c);
      FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
        sum.add(sample.weights[corner], projected.at(sample.corners[corner]) + c);
      }
      sum.write(row + c);
    });
  }
}

template <typename T>
void deform_project_first(const DeformCall& call, const Tensors& outputs, Context& context) {
  const DeformShape shape(call);
  const Tensor input = to_channels_last<T>(call.input, context);
  const Panels<T> weight = pack_by_tap<T>(call.weight, shape, context);

  constexpr Index kLeastCells = 4096;  // small images go several at a time
  const Index images = std::clamp<Index>(kLeastCells / shape.cells(), 1, shape.batch);
  Bands<T> bands(call, shape, images, context);
  // An item owns some output channels, few enough for a projected band to stay in L2.
  const Index width = context.even_piece(shape.out_channels, kPanel<T>, 256 / sizeof(T));
  const auto band_scratch = context.take_per_thread<T>((bands.cells() + 1) * width);
  const auto sum_scratch = context.take_per_thread<T>(call.tasks * bands.positions() * width);

  for_groups({0, shape.batch}, images, [&](Index, Range batch) {
    bands.sort(batch);
    const Matrix<T> pixels{input.at<T>(batch.begin), shape.channels};
    context.parallel_ranges(shape.out_channels, width, [&](Index begin, Index end, int thread) {
      const Matrix<T> projected{band_scratch[thread], width}, sums{sum_scratch[thread], width};
      T* zeros = projected.at(bands.cells());
      std::fill_n(zeros, width, T(0));
      copy_matrix(call.tasks * bands.positions(), end - begin,
                  call.bias ? Matrix<T>{call.bias.at<T>(begin), 0, call.bias.stride[0]}
                            : Matrix<T>{zeros, 0},
                  sums);
      for_groups({0, batch.size() * shape.cells()}, bands.cells(), [&](Index band, Range cells) {
        for (int tap = 0; tap < shape.taps; ++tap) {
          multiply(context, cells.size(), end - begin, shape.channels, pixels.from(cells.begin),
                   weight.from(tap * shape.channels, begin),
                   Panels<T>::row_major(projected.data, width), false);
          const auto [samples, count] = bands.samples(band, tap);
          add_band_samples(samples, count, end - begin, projected, sums);
        }
      });
      for (int task = 0; task < call.tasks; ++task) {
        write_output(outputs[task],
                     {batch.begin * shape.out_cells(), batch.end * shape.out_cells()}, {begin, end},
                     sums.from(task * bands.positions()));
      }
    });
  });
}

}  // namespace fastheads::cpu::FH_ISA
