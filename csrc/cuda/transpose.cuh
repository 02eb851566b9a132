// pixels[n, cell, c] = planes[n, c, cell], or the reverse. A block moves 64 cells by 8 vectors of
// channels through shared memory, so that it reads and writes both sides in order.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/transpose.h"

namespace fastheads::cuda {

template <typename T>
struct TransposeTile {
  static constexpr int N = kVectorWidth<T>, kCells = Transposes::kCells;
  static constexpr int kVectors = Transposes::kVectors;
  using Words = uint4[kCells][kVectors + 1];  // the extra word spreads a channel over the banks

  const Transpose& job;
  Words& words;
  Index first_plane, first_pixel;  // the offsets of the tile's first element
  int cells, channels;

  FH_DEVICE TransposeTile(const Transpose& job, Words& words, unsigned block)
      : job(job), words(words) {
    const unsigned across = parts_of(job.channels, kVectors * N),
                   along = parts_of(job.cells, kCells);
    const int channel = block % across * kVectors * N, cell = block / across % along * kCells;
    const unsigned line = block / across / along % job.lines,
                   image = block / across / along / job.lines;
    const Index* strides = job.plane_strides;
    first_plane = image * strides[0] + channel * strides[1] + line * strides[2] + cell * strides[3];
    first_pixel =
        image * job.image_stride + (Index(line) * job.cells + cell) * job.cell_stride + channel;
    cells = lesser(int(kCells), job.cells - cell);
    channels = lesser(kVectors * N, job.channels - channel);
  }

  FH_DEVICE Index place_in_planes(int cell, int channel) const {
    return first_plane + channel * job.plane_strides[1] + cell * job.plane_strides[3];
  }

  FH_DEVICE T& element(int cell, int channel) const {
    return reinterpret_cast<T*>(words[cell])[channel];
  }

  // The usual case: whole vectors, moved as they are.
  template <bool ToPixels>
  FH_DEVICE void move_plane_vectors() const {
    const int cell = threadIdx.x % kCells;
    if (cell >= cells) return;
    const Index step = job.plane_strides[1];
    T* planes = static_cast<T*>(job.planes) + place_in_planes(cell, 0);
#pragma unroll
    for (int round = 0; round < kCells * kVectors / kBlockThreads; ++round) {
      const int vector = round * (kBlockThreads / kCells) + threadIdx.x / kCells;
      if (vector * N >= channels) continue;
      T* plane = planes + vector * N * step;
      uint4 bits = ToPixels ? uint4{} : words[cell][vector];
      T values[N];
      memcpy(static_cast<void*>(values), &bits, 16);
#pragma unroll
      for (int c = 0; c < N; ++c, plane += step)
        ToPixels ? values[c] = *plane : * plane = values[c];
      memcpy(&bits, values, 16);
      if (ToPixels) words[cell][vector] = bits;
    }
  }

  // P is the planes' type.
  template <typename P, bool ToPixels>
  FH_DEVICE void move_plane_elements() const {
    P* planes = static_cast<P*>(job.planes);
    const auto* addend = static_cast<const Wide<T>*>(job.addend);
#pragma unroll 1
    for (int i = threadIdx.x; i < cells * channels; i += kBlockThreads) {
      const Index place = place_in_planes(i % cells, i / cells);
      T& own = element(i % cells, i / cells);
      if (ToPixels) own = T(planes[place]);
      if (!ToPixels) planes[place] = addend ? P(Wide<T>(own) + addend[place]) : P(own);
    }
  }

  template <bool ToPixels>
  FH_DEVICE void move_pixels() const {
    T* pixels = static_cast<T*>(job.pixels) + first_pixel;
    if (job.has_whole_vectors) {
#pragma unroll
      for (int round = 0; round < kCells * kVectors / kBlockThreads; ++round) {
        const int i = round * kBlockThreads + threadIdx.x, cell = i / kVectors,
                  vector = i % kVectors;
        if (cell >= cells || vector * N >= channels) continue;
        uint4& word = reinterpret_cast<uint4*>(pixels + cell * job.cell_stride)[vector];
        ToPixels ? word = words[cell][vector] : words[cell][vector] = word;
      }
      return;
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < cells * channels; i += kBlockThreads) {
      T& shared = element(i / channels, i % channels);
      T& global = pixels[i / channels * job.cell_stride + i % channels];
      ToPixels ? global = shared : shared = global;
    }
  }
};

FH_DEVICE void clear_block(const Transposes& a, unsigned block) {
  constexpr Index kBytes = 16 * Transposes::kZeroWords;
  char* memory = static_cast<char*>(a.zeros) + block * kBytes;
  const int bytes = int(lesser(kBytes, a.zero_bytes - block * kBytes));
  const int words = reinterpret_cast<std::uintptr_t>(memory) % 16 == 0 ? bytes / 16 : 0;
  for (int i = threadIdx.x; i < words; i += kBlockThreads) {
    reinterpret_cast<uint4*>(memory)[i] = uint4{};
  }
  for (int i = 8 * words + threadIdx.x; i < bytes / 2; i += kBlockThreads) {
    reinterpret_cast<unsigned short*>(memory)[i] = 0;
  }
}

// The work of one of `a.blocks()` blocks.
template <typename T, bool ToPixels>
FH_DEVICE void transpose_block(const Transposes& a, unsigned block) {
  __shared__ typename TransposeTile<T>::Words words;
  int index = 0;
  unsigned first_block = 0;
  for (; index < a.count && block >= a.jobs[index].end_block; ++index) {
    first_block = a.jobs[index].end_block;
  }
  if (index == a.count) return clear_block(a, block - first_block);
  const TransposeTile<T> tile(a.jobs[index], words, block - first_block);
  if (!ToPixels) tile.template move_pixels<false>(), __syncthreads();
  if (sizeof(T) == 2 && tile.job.has_wide_planes) {
    tile.template move_plane_elements<Wide<T>, ToPixels>();
  } else if (tile.job.addend || tile.channels % tile.N != 0) {
    tile.template move_plane_elements<T, ToPixels>();
  } else {
    tile.template move_plane_vectors<ToPixels>();
  }
  if (ToPixels) __syncthreads(), tile.template move_pixels<true>();
}

}  // namespace fastheads::cuda
