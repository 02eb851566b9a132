// Sorts samples by the band of input rows that they read, for the kernels that project first.
#pragma once

#include <cstdint>

#include "cpu/deform/sampling.h"

namespace fastheads::cpu::FH_ISA {

// A sample's corners in one band. One that straddles two bands is listed in both.
template <typename T>
struct BandSample {
  std::int32_t target;       // task * Bands::positions() + position
  std::uint16_t corners[4];  // cells of the band; Bands::cells() stands for any other
  T weights[4];
};

// The bands of a few consecutive images, which have one offset group.
template <typename T>
class Bands {
 public:
  static constexpr Index kMostWidth = 4096;

  Bands(const DeformCall& call, const DeformShape& shape, Index images, Context& context)
      : call_(call),
        shape_(shape),
        context_(context),
        band_shift_(std::ilogb(greater<Index>(kBandCells / shape.width, 1))),
        most_bands_(ceil_div(images * shape.height, 1 << band_shift_)),
        positions_(images * shape.out_cells()),
        starts_(context.take<Index>(shape.taps * (most_bands_ + 3))),
        // Room for the worst case. The half that is seldom needed is seldom touched.
        samples_(context.take<BandSample<T>>(shape.taps * tap_capacity())) {}

  Index cells() const { return Index(shape_.width) << band_shift_; }
  Index positions() const { return positions_; }

  // A counting sort for each tap.
  void sort(Range images) {
    context_.parallel_for(shape_.taps, [&](Index tap, int) {
      Index* starts = starts_ + tap * (most_bands_ + 3);
      BandSample<T>* samples = samples_ + tap * tap_capacity();
      std::fill_n(starts, most_bands_ + 3, 0);
      for_runs(images, int(tap), [&](const PositionRun<T>& run, const Placed& placed, Index) {
        for (int i = 0; i < run.count(); ++i) {
          starts[placed.bands[i] + 2] += placed.listings[i] > 0;
          starts[placed.bands[i] + 3] += placed.listings[i] > 1;
        }
      });
      for (Index band = 0; band < most_bands_; ++band) starts[band + 2] += starts[band + 1];
      const unsigned band_cells = unsigned(cells());
      for_runs(
          images, int(tap), [&](const PositionRun<T>& run, const Placed& placed, Index target) {
            for (int i = 0; i < run.count(); ++i) {
              for (int band = placed.bands[i]; band < placed.bands[i] + placed.listings[i];
                   ++band) {
                BandSample<T>& entry = samples[starts[band + 1]++];
                entry.target = std::int32_t(target + i);
                FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
                  const unsigned cell = placed.cells[corner][i] - band * band_cells;
                  entry.corners[corner] = std::uint16_t(lesser(cell, band_cells));
                  entry.weights[corner] = run.weight(i, corner) + (corner ? 0 : run.nan_or_zero(i));
                }
              }
            }
          });
    });
  }

  std::pair<const BandSample<T>*, Index> samples(Index band, int tap) const {
    const Index* starts = starts_ + tap * (most_bands_ + 3) + band;
    return {samples_ + tap * tap_capacity() + starts[0], starts[1] - starts[0]};
  }

 private:
  static constexpr Index kBandCells = 1536;

  Index tap_capacity() const { return 2 * call_.tasks * positions_; }

  // Each sample of a run is listed in 0, 1 or 2 consecutive bands.
  struct Placed {
    int bands[PositionRun<T>::kMost], listings[PositionRun<T>::kMost];
    unsigned cells[4][PositionRun<T>::kMost];  // counted through the images; huge if off the map
  };

  // Calls body(run, placed, the first target) for all the located samples of a tap.
  template <typename Body>
  void for_runs(Range images, int tap, Body&& body) const {
    const Index first = images.begin * shape_.out_cells(), last = images.end * shape_.out_cells();
    const int height = shape_.height, width = shape_.width, shift = band_shift_;
    for (Index begin = first; begin < last; begin += PositionRun<T>::kMost) {
      for (int task = 0; task < call_.tasks; ++task) {
        PositionRun<T> run(call_, shape_, task, begin, lesser(begin + PositionRun<T>::kMost, last));
        run.locate(0, tap);
        Placed placed;
        for (int i = 0; i < run.count(); ++i) {
          const Sample<T> s = run.sample(i);
          const int first_row = int(run.image(i) - images.begin) * height;
          const int upper = (first_row + lesser(greater(s.top, 0), height - 1)) >> shift;
          const int lower = (first_row + lesser(greater(s.top + 1, 0), height - 1)) >> shift;
          // Off the map, a sample still has to carry a NaN to the output.
          const bool matters =
              (unsigned(s.top + 1) <= unsigned(height)) | (0 * s.mask + run.nan_or_zero(i) != 0);
          placed.bands[i] = upper;
          placed.listings[i] = matters ? 1 + lower - upper : 0;
          FH_UNROLL for (int corner = 0; corner < 4; ++corner) {
            const unsigned cell = unsigned(first_row + s.row(corner)) * width + s.column(corner);
            placed.cells[corner][i] = s.on_map(corner, height, width) ? cell : ~0u;
          }
        }
        body(run, placed, task * positions_ + begin - first);
      }
    }
  }

  const DeformCall& call_;
  const DeformShape& shape_;
  Context& context_;
  const int band_shift_;  // a band has 1 << band_shift_ rows
  const Index most_bands_, positions_;
  Index* const starts_;
  BandSample<T>* const samples_;
};

}  // namespace fastheads::cpu::FH_ISA
