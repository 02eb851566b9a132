#include "cuda/transpose.cuh"

namespace fastheads::cuda {
namespace {

// A copy wants as many threads as a multiprocessor holds.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int kResidentThreads = 2048;
#else
constexpr int kResidentThreads = 1024;
#endif

template <typename T, bool ToPixels>
__global__ void __launch_bounds__(kBlockThreads, kResidentThreads / kBlockThreads)
    transpose_kernel(const __grid_constant__ Transposes a) {
  transpose_block<T, ToPixels>(a, blockIdx.x);
}

template <bool ToPixels>
void run(const Transposes& a, Stream stream) {
  with_dtype(a.dtype, [&](auto zero) {
    launch(transpose_kernel<decltype(zero), ToPixels>, {a.blocks()}, stream, a);
  });
}

}  // namespace

void Transposes::add(const Tensor& planes, const Tensor& pixels, const Tensor& addend) {
  const Index height = planes.size[2], width = planes.size[3], vector = 16 / item_bytes(dtype);
  const bool is_even = height == 1 || width == 1 || planes.stride[2] == width * planes.stride[3];
  const Index lines = is_even && height * width < (1 << 30) ? 1 : height,
              cells = height * width / lines;
  const Index end =
      (count ? jobs[count - 1].end_block : 0) + planes.size[0] * lines * ceil_div(cells, kCells) *
                                                    ceil_div(planes.size[1], kVectors * vector);
  if (count == kMost || end > 0x7fffffff)
    throw std::length_error("fastheads: too much to transpose");
  Transpose& job = jobs[count++];
  job = {planes.data,
         pixels.data,
         addend.data,
         {planes.stride[0], planes.stride[1], planes.stride[2], planes.stride[width == 1 ? 2 : 3]},
         pixels.stride[0],
         pixels.stride[3],
         int(planes.size[1]),
         int(lines),
         int(cells),
         unsigned(end),
         planes.dtype != dtype,
         false};
  job.has_whole_vectors = job.channels % vector == 0 && job.image_stride % vector == 0 &&
                          job.cell_stride % vector == 0 &&
                          reinterpret_cast<std::uintptr_t>(job.pixels) % 16 == 0;
}

void Transposes::to_pixels(Stream stream) const { run<true>(*this, stream); }
void Transposes::to_planes(Stream stream) const { run<false>(*this, stream); }

}  // namespace fastheads::cuda
