// Reading, writing and transposing [N, C, H, W] maps of any strides.
#pragma once

#include "cpu/context.h"
#include "cpu/product/matrix.h"

namespace fastheads::cpu::FH_ISA {

// Splits pixels [begin, end), counted through the batch, into runs that each form a [pixel,
// channel] matrix, and calls body(run's first pixel - begin, length, matrix).
template <typename T, typename Body>
void for_pixel_runs(const Tensor& map, Index begin, Index end, Body&& body) {
  const Index height = map.size[2], width = map.size[3], cells = height * width;
  const Index pixel_stride = map.stride[width == 1 ? 2 : 3];
  const Index run =
      width == 1 || height == 1 || map.stride[2] == width * pixel_stride ? cells : width;
  for (Index pixel = begin; pixel < end;) {
    const Index cell = pixel % cells, length = lesser(end - pixel, run - cell % run);
    T* first = map.at<T>(pixel / cells, 0, cell / width, cell % width);
    body(pixel - begin, length, Matrix<T>{first, pixel_stride, map.stride[1]});
    pixel += length;
  }
}

// The matrix is [pixel, channel].
template <typename T>
void read_pixels(const Tensor& map, Index begin, Index end, Matrix<T> target) {
  for_pixel_runs<T>(map, begin, end, [&](Index done, Index length, Matrix<T> run) {
    copy_matrix(length, map.size[1], run, target.from(done));
  });
}

template <typename T>
void write_pixels(const Tensor& map, Index begin, Index end, Matrix<T> source) {
  for_pixel_runs<T>(map, begin, end, [&](Index done, Index length, Matrix<T> run) {
    copy_matrix(length, map.size[1], source.from(done), run);
  });
}

template <typename T>
Tensor narrow_channels(Tensor map, Index begin, Index count) {
  map.data = map.at<T>(0, begin);
  map.size[1] = count;
  return map;
}

inline Index pixel_count(const Tensor& map) { return map.size[0] * map.size[2] * map.size[3]; }

inline bool is_channels_last(const Tensor& map) {
  Index expected = 1;
  for (int dim : {1, 3, 2, 0}) {
    if (map.size[dim] > 1 && map.stride[dim] != expected) return false;
    expected *= map.size[dim];
  }
  return true;
}

// `map` itself if it is dense and channels-last, and otherwise uninitialised scratch that is.
template <typename T>
Tensor channels_last_like(Tensor map, Context& context) {
  if (!is_channels_last(map)) map.data = context.take<T>(element_count(map));
  Index stride = 1;
  for (int dim : {1, 3, 2, 0}) stride = (map.stride[dim] = stride) * map.size[dim];
  return map;
}

// Long enough to stream each plane, short enough for the transposed side to stay in L2.
inline Index relayout_pixels(const Tensor& map) { return greater<Index>(256, 16384 / map.size[1]); }

template <typename T>
Tensor to_channels_last(const Tensor& map, Context& context) {
  const Tensor packed = channels_last_like<T>(map, context);
  if (packed.data == map.data) return packed;
  const Matrix<T> pixels{packed.at<T>(), map.size[1]};
  context.parallel_ranges(pixel_count(map), relayout_pixels(map), [&](Index begin, Index end, int) {
    read_pixels(map, begin, end, pixels.from(begin));
  });
  return packed;
}

// Copies what channels_last_like(map) returned back into `map`.
template <typename T>
void from_channels_last(const Tensor& packed, const Tensor& map, Context& context) {
  if (packed.data == map.data) return;
  const Matrix<T> pixels{packed.at<T>(), map.size[1]};
  context.parallel_ranges(pixel_count(map), relayout_pixels(map), [&](Index begin, Index end, int) {
    write_pixels(map, begin, end, pixels.from(begin));
  });
}

template <typename T>
void fill_zero(T* data, Index count, Context& context) {
  // Several huge pages, so that threads seldom wait on each other's page faults.
  const Index piece = context.even_piece(count, 1 << 16, 1 << 21);
  context.parallel_ranges(count, piece, [&](Index begin, Index end, int) {
    std::fill(data + begin, data + end, T(0));
  });
}

// For a dense tensor in any memory format.
template <typename T>
void fill_zero(const Tensor& dense, Context& context) {
  fill_zero(dense.at<T>(), element_count(dense), context);
}

}  // namespace fastheads::cpu::FH_ISA
