// RoIAlign and its gradients. One kernel plans every RoI's separable weights. The others give a
// block one RoI and a slab of channels, and pass it through shared memory, so that both the maps
// and the [RoI, channel, bin] tensors are accessed in order.
#include "common/roi_geometry.h"
#include "cuda/launch.cuh"

namespace fastheads::cuda {
namespace {

constexpr int kSlab = 64, kTileBins = 64;

struct PlanArguments {
  RoiCall call;
  RoiPlan plan;
  Index sources[kMaxLevels], targets[kMaxLevels];
  bool scatters[kMaxLevels];
  int row_capacity;
};

// A thread plans one axis of one RoI.
template <typename A>
__global__ void __launch_bounds__(kBlockThreads)
    plan_kernel(const __grid_constant__ PlanArguments a) {
  const Index item = Index(blockIdx.x) * blockDim.x + threadIdx.x, index = item / 2;
  if (index >= a.call.rois.size[0]) return;
  const bool columns = item % 2;
  const Roi roi = read_roi(a.call, index);
  const Tensor& map = a.call.features[roi.level];
  const int bins = a.call.output_size[columns], first = columns ? a.row_capacity : 0;
  int* starts = a.plan.starts.at<int>(index, columns ? a.call.output_size[0] + 1 : 0);
  weigh_axis<A>(columns ? roi.axes[1] : roi.axes[0], bins, int(map.size[2 + columns]),
                {starts, a.plan.cells.at<int>(index, first), a.plan.weights.at<A>(index, first)});
  if (columns) {
    for (int bin = 0; bin <= bins; ++bin) starts[bin] += first;
    return;
  }
  const Index image_offset = roi.image * map.size[1] * map.size[2] * map.size[3];
  Index* header = a.plan.headers.at<Index>(index);
  header[kValid] = roi.status == RoiStatus::kValid;
  header[kImage] = roi.image;
  header[kWidth] = map.size[3];
  header[kSource] = a.sources[roi.level] + image_offset;
  header[kTarget] = a.targets[roi.level] + image_offset;
  header[kScatters] = a.scatters[roi.level];
}

struct Arguments {
  RoiPlan plan;
  const void* features;
  Tensor gate;
  Index first;
  int channels, height, width;  // the last two in bins
  Tensor pooled = {}, pooled_grads = {}, gate_rows = {};
  Sums sums = {};

  Arguments(const RoiCall& call, const RoiPlan& plan, Index first)
      : plan(plan),
        features(call.features[0].data),
        gate(call.gate),
        first(first),
        channels(int(call.features[0].size[1])),
        height(call.output_size[0]),
        width(call.output_size[1]) {}
};

// A block's share of the work, and of the plan.
template <typename T>
struct Slab {
  using A = Wide<T>;
  using Tile = A[kTileBins][kSlab + 1];  // the extra column spreads a channel over the banks

  const Arguments& a;
  Index row;  // of the RoI in the pooled tensors
  const Index* header;
  int first_channel, channels, bins;

  __device__ explicit Slab(const Arguments& a) : a(a), bins(a.height * a.width) {
    const unsigned slabs = (a.channels + kSlab - 1) / kSlab;
    row = blockIdx.x / slabs;
    header = a.plan.headers.at<Index>(a.first + row);
    first_channel = blockIdx.x % slabs * kSlab;
    channels = lesser(int(kSlab), a.channels - first_channel);
  }

  __device__ A gate(int c) const {
    return a.gate && header[kValid] ? read_any<A>(a.gate, header[kImage], first_channel + c) : A(1);
  }

  // Calls body(element offset in the RoI's map, weight) for the cells under a bin.
  template <typename Body>
  __device__ __forceinline__ void for_cells(int bin, int c, Body&& body) const {
    const int* starts = a.plan.starts.at<int>(a.first + row);
    const int* cells = a.plan.cells.at<int>(a.first + row);
    const A* weights = a.plan.weights.at<A>(a.first + row);
    const int *rows = starts + bin / a.width, *columns = starts + a.height + 1 + bin % a.width;
    const int last_row = rows[1], first_column = columns[0], last_column = columns[1];
    const Index map_width = header[kWidth];
    for (int i = rows[0]; i < last_row; ++i) {
      const Index line = cells[i] * map_width;
      const A row_weight = weights[i];
#pragma unroll 4
      for (int j = first_column; j < last_column; ++j) {
        body((line + cells[j]) * a.channels + first_channel + c, row_weight * weights[j]);
      }
    }
  }

  // Calls body(bin of the tile, channel of the slab) for this thread's runs of N channels.
  template <int N, typename Body>
  __device__ __forceinline__ void for_vectors(int first_bin, Body&& body) const {
    const int vectors = channels / N, count = lesser(int(kTileBins), bins - first_bin) * vectors;
    for (int i = threadIdx.x; i < count; i += kBlockThreads) body(i / vectors, i % vectors * N);
  }

  // Calls body(bin of the tile, channel of the slab, element), in the tensor's memory order.
  template <typename Body>
  __device__ __forceinline__ void for_elements(const Tensor& tensor, int first_bin,
                                               Body&& body) const {
    const int count = lesser(int(kTileBins), bins - first_bin);
    const bool channels_last = tensor.stride[1] == 1;
    for (int i = threadIdx.x; i < count * channels; i += kBlockThreads) {
      const int bin = channels_last ? i / channels : i % count;
      const int c = channels_last ? i % channels : i / count;
      body(bin, c, *tensor.at<T>(row, first_channel + c, first_bin + bin));
    }
  }

  template <int N>
  __device__ __forceinline__ void pool(int bin, int c, A (&sums)[N]) const {
    const T* map = static_cast<const T*>(a.features) + header[kSource];
    for_cells(bin, c, [&](Index offset, A weight) {
      A values[N];
      load_channels(map + offset, values);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
    });
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads) pool_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  __shared__ typename Slab<T>::Tile tile;
  __shared__ A gate[kSlab];
  const Slab<T> slab(a);
  if (int(threadIdx.x) < slab.channels) {
    gate[threadIdx.x] = slab.header[kValid] ? slab.gate(threadIdx.x) : not_a_number<A>();
  }
  for (int first_bin = 0; first_bin < slab.bins; first_bin += kTileBins) {
    slab.template for_vectors<N>(first_bin, [&](int bin, int c) {
      A sums[N] = {};
      slab.pool(first_bin + bin, c, sums);
#pragma unroll
      for (int i = 0; i < N; ++i) tile[bin][c + i] = sums[i];
    });
    __syncthreads();
    slab.for_elements(a.pooled, first_bin,
                      [&](int bin, int c, T& value) { value = T(tile[bin][c] * gate[c]); });
    __syncthreads();
  }
}

// N channels are pooled at a time, and M scattered.
template <typename T, int N, int M>
__global__ void __launch_bounds__(kBlockThreads, 3)
    backward_kernel(const __grid_constant__ Arguments a) {
  using A = Wide<T>;
  __shared__ typename Slab<T>::Tile tile;
  __shared__ A gate[kSlab];
  const Slab<T> slab(a);
  const bool owns_channel = int(threadIdx.x) < slab.channels;
  if (owns_channel) gate[threadIdx.x] = slab.gate(threadIdx.x);
  A gate_grad = 0;
  for (int first_bin = 0; first_bin < slab.bins; first_bin += kTileBins) {
    if (a.pooled_grads) {
      slab.for_elements(a.pooled_grads, first_bin,
                        [&](int bin, int c, T& grad) { tile[bin][c] = A(grad); });
    }
    __syncthreads();
    if (a.sums.values && slab.header[kScatters]) {
      const Index target = slab.header[kTarget];
      slab.template for_vectors<M>(first_bin, [&](int bin, int c) {
        A grads[M];
#pragma unroll
        for (int i = 0; i < M; ++i) grads[i] = tile[bin][c + i] * gate[c + i];
        slab.for_cells(first_bin + bin, c, [&](Index offset, A weight) {
          add_to_sums(a.sums, target + offset, weight, grads);
        });
      });
    }
    __syncthreads();
    if (!a.gate_rows && !a.pooled) continue;
    slab.template for_vectors<N>(first_bin, [&](int bin, int c) {
      A sums[N] = {};
      slab.pool(first_bin + bin, c, sums);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (a.gate_rows) tile[bin][c + i] *= sums[i];
        sums[i] *= gate[c + i];
      }
      if (!a.pooled) return;
      store_channels(a.pooled.at<T>(slab.row, slab.first_channel + c, first_bin + bin), sums);
    });
    __syncthreads();
    if (a.gate_rows && owns_channel) {
      const int count = lesser(int(kTileBins), slab.bins - first_bin);
      for (int bin = 0; bin < count; ++bin) gate_grad += tile[bin][threadIdx.x];
    }
    __syncthreads();
  }
  if (a.gate_rows && owns_channel) {
    *a.gate_rows.at<A>(a.first + slab.row, slab.first_channel + threadIdx.x) = gate_grad;
  }
}

struct GateArguments {
  Tensor headers, gate_rows, grad_gate;
};

constexpr int kGateLanes = 8, kGateParts = kBlockThreads / kGateLanes;

// A block sums a few channels of one image's RoIs, in a fixed order.
template <typename A>
__global__ void __launch_bounds__(kBlockThreads)
    gate_kernel(const __grid_constant__ GateArguments a) {
  __shared__ A parts[kGateParts][kGateLanes];
  const Index channels = a.gate_rows.size[1], groups = ceil_div(channels, kGateLanes);
  const Index image = blockIdx.x / groups, channel = blockIdx.x % groups * kGateLanes + threadIdx.x;
  A sum = 0;
  for (Index i = threadIdx.y; channel < channels && i < a.gate_rows.size[0]; i += kGateParts) {
    const Index* header = a.headers.at<Index>(i);
    if (header[kValid] && header[kImage] == image) sum += *a.gate_rows.at<A>(i, channel);
  }
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || channel >= channels) return;
  for (int part = 1; part < kGateParts; ++part) sum += parts[part][threadIdx.x];
  write_any(sum, a.grad_gate, image, channel);
}

Index element_distance(const Tensor& from, const Tensor& to) {
  Index bytes = 8;
  if (to.dtype != DType::kInt64) with_dtype(to.dtype, [&](auto zero) { bytes = sizeof(zero); });
  return (reinterpret_cast<std::intptr_t>(to.data) - reinterpret_cast<std::intptr_t>(from.data)) /
         bytes;
}

}  // namespace

void roi_plan(const RoiCall& call, const RoiCall& targets, const RoiPlan& plan, Stream stream) {
  PlanArguments a{call, plan, {}, {}, {}, 0};
  const Tensor* first_target = nullptr;
  for (int level = 0; level < call.level_count; ++level) {
    const Tensor &map = call.features[level], &target = targets.features[level];
    a.sources[level] = element_distance(call.features[0], map);
    a.row_capacity = greater(a.row_capacity, int(axis_capacity(map.size[2], call.output_size[0])));
    if (!target) continue;
    if (!first_target) first_target = &target;
    a.targets[level] = element_distance(*first_target, target);
    a.scatters[level] = true;
  }
  constexpr int kThreads = 32;  // small blocks spread this serial work over the whole GPU
  launch(plan.weights.dtype == DType::kFloat64 ? plan_kernel<double> : plan_kernel<float>,
         ceil_div(2 * call.rois.size[0], kThreads), dim3(kThreads), stream, a);
}

void roi_pool(const RoiCall& call, const RoiPlan& plan, Index first, const Tensor& pooled,
              Stream stream) {
  Arguments a(call, plan, first);
  a.pooled = pooled;
  with_dtype(pooled.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_width<kVectorWidth<T>>(a.channels % kVectorWidth<T> == 0, [&](auto width) {
      launch(pool_kernel<T, decltype(width)::value>, pooled.size[0] * ceil_div(a.channels, kSlab),
             dim3(kBlockThreads), stream, a);
    });
  });
}

void roi_backward(const RoiCall& call, const RoiPlan& plan, Index first, const Tensor& pooled_grads,
                  const Sums& sums, const Tensor& gate_rows, const Tensor& pooled, Stream stream) {
  Arguments a(call, plan, first);
  a.pooled_grads = pooled_grads, a.sums = sums, a.gate_rows = gate_rows, a.pooled = pooled;
  const Index rois = (pooled_grads ? pooled_grads : pooled).size[0];
  with_dtype(call.features[0].dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = kVectorWidth<T>;
    const auto kernel = a.channels % kWide != 0 ? backward_kernel<T, 1, 1>
                        : has_wide_atomics(sums, stream)
                            ? backward_kernel<T, kWide, kAtomicWidth<T>>
                            : backward_kernel<T, kWide, 1>;
    launch(kernel, rois * ceil_div(a.channels, kSlab), dim3(kBlockThreads), stream, a);
  });
}

void roi_sum_gate_rows(const RoiPlan& plan, const Tensor& gate_rows, const Tensor& grad_gate,
                       Stream stream) {
  launch(gate_rows.dtype == DType::kFloat64 ? gate_kernel<double> : gate_kernel<float>,
         grad_gate.size[0] * ceil_div(grad_gate.size[1], kGateLanes), dim3(kGateLanes, kGateParts),
         stream, GateArguments{plan.headers, gate_rows, grad_gate});
}

}  // namespace fastheads::cuda
