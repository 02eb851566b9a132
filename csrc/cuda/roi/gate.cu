// grad gate[image, c] = sum over the image's RoIs and their bins of ungated pooled * pooled grad.
// One kernel sums each RoI's bins, and another each image's RoIs, both in a fixed order.
#include "cuda/roi/bins.cuh"

namespace fastheads::cuda {
namespace {

struct ShareArguments {
  RoiCall call;
  Tensor pooled, pooled_grads, shares, images;
  bool apply_gate;
};

// A thread is a vector of one RoI's channels.
template <typename T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    gate_share_kernel(const __grid_constant__ ShareArguments a) {
  using A = Wide<T>;
  const Index channels = a.pooled.size[1];
  const Index element = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  const Index index = element / channels, channel = element % channels;
  if (index >= a.call.rois.size[0]) return;
  const Roi roi = read_roi(a.call, index);
  const bool is_valid = roi.status == RoiStatus::kValid;
  if (channel == 0) *a.images.at<int>(index) = is_valid ? int(roi.image) : -1;
  if (!is_valid) return;
  A gates[N], sums[N] = {};
#pragma unroll
  for (int c = 0; c < N; ++c) gates[c] = read_any<A>(a.call.gate, roi.image, channel + c);
  for (int i = 0; i < a.call.output_size[0]; ++i) {
    T* pooled = a.pooled.at<T>(index, channel, i);
    const T* grads = a.pooled_grads.at<T>(index, channel, i);
    // A row's loads come before its stores, so that they are all in flight together.
    for (int first = 0; first < a.call.output_size[1]; first += 7) {
      Packed<T, N> values[7], incoming[7];
#pragma unroll
      for (int u = 0; u < 7; ++u) {
        const bool exists = first + u < a.call.output_size[1];
        values[u] = load_mutable<N>(pooled + (first + u) * channels, exists);
        incoming[u] = load<N>(grads + (first + u) * a.pooled_grads.stride[3], exists);
      }
#pragma unroll
      for (int u = 0; u < 7; ++u) {
        A value[N], grad[N];
        widen<T>(values[u], value), widen<T>(incoming[u], grad);
#pragma unroll
        for (int c = 0; c < N; ++c) sums[c] += value[c] * grad[c], value[c] *= gates[c];
        if (a.apply_gate && first + u < a.call.output_size[1]) {
          store(pooled + (first + u) * channels, value);
        }
      }
    }
  }
#pragma unroll
  for (int c = 0; c < N; ++c) *a.shares.at<A>(index, channel + c) = sums[c];
}

struct SumArguments {
  Tensor shares, images, grad_gate;
};

constexpr int kSumLanes = 8, kSumTeams = kBlockThreads / kSumLanes;

// A block is a few channels of one image.
template <typename A>
__global__ void __launch_bounds__(kBlockThreads)
    gate_sum_kernel(const __grid_constant__ SumArguments a) {
  __shared__ A partial_sums[kSumTeams][kSumLanes];
  const int lane = threadIdx.x % kSumLanes, team = threadIdx.x / kSumLanes;
  const unsigned channels = unsigned(a.shares.size[1]), slices = parts_of(channels, kSumLanes);
  const int image = blockIdx.x / slices;
  const unsigned channel = blockIdx.x % slices * kSumLanes + lane;
  A sum = 0;
#pragma unroll 4
  for (Index i = team; channel < channels && i < a.shares.size[0]; i += kSumTeams) {
    if (*a.images.at<int>(i) == image) sum += *a.shares.at<A>(i, channel);
  }
  partial_sums[team][lane] = sum;
  __syncthreads();
  if (team != 0 || channel >= channels) return;
  for (int other = 1; other < kSumTeams; ++other) sum += partial_sums[other][lane];
  write_any(sum, a.grad_gate, image, channel);
}

}  // namespace

void share_gate_grad(const RoiCall& call, const Tensor& pooled, const Tensor& pooled_grads,
                     bool apply_gate, const Tensor& shares, const Tensor& images, Stream stream) {
  const Index channels = pooled.size[1];
  with_vectors(pooled.dtype, channels, is_pixels(pooled_grads), [&](auto zero, auto width) {
    constexpr int N = decltype(width)::value, kThreads = 128;
    launch(gate_share_kernel<decltype(zero), N>,
           {ceil_div(call.rois.size[0] * channels / N, kThreads), kThreads}, stream,
           ShareArguments{call, pooled, pooled_grads, shares, images, apply_gate});
  });
}

void sum_gate_grad(const Tensor& shares, const Tensor& images, const Tensor& grad_gate,
                   Stream stream) {
  launch(shares.dtype == DType::kFloat64 ? gate_sum_kernel<double> : gate_sum_kernel<float>,
         {grad_gate.size[0] * ceil_div(grad_gate.size[1], kSumLanes)}, stream,
         SumArguments{shares, images, grad_gate});
}

}  // namespace fastheads::cuda
