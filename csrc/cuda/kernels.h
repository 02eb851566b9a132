// The CUDA passes. Each enqueues a whole forward or backward pass and returns without waiting.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/calls.h"

namespace fastheads::cuda {

using Tensors = std::vector<Tensor>;

struct Stream {
  int device;
  std::uintptr_t handle;
};

// What a pass asks of torch: memory, and the products that cuBLAS and cuDNN do best. Tensors that
// it returns live until the pass does, or until `release`.
class Torch {
 public:
  Stream stream;
  Index scratch_bytes;  // work that needs more is cut into pieces

  // Memory in the dtype of the pass's outputs.
  virtual Tensor allocate(Index elements) = 0;
  // out = a @ b + bias, for matrices or for batches of them.
  virtual void multiply(const Tensor& a, const Tensor& b, const Tensor& bias,
                        const Tensor& out) = 0;
  // SR's convolution and its gradients. All maps are dense, channels-last [n, C, 1, length].
  virtual Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, int stride,
                          int padding) = 0;
  enum class Of { kInput, kWeight };
  virtual Tensor convolution_grad(Of which, const Tensor& grad_output, const Tensor& input,
                                  const Tensor& weight, int stride, int padding) = 0;
  // Sums [N, C, H, W] over all but its channels, into `grad` or onto it.
  virtual void sum_bias_grad(const Tensor& grad_output, const Tensor& grad, bool accumulate) = 0;
  // The stable order of each row.
  virtual Tensor argsort_descending(const Tensor& rows) = 0;
  virtual void release() = 0;

 protected:
  ~Torch() = default;
};

// Why this build cannot run on the device, or an empty string.
std::string why_not(int device);

// A family's passes are overloads of these, declared here. No output is empty.
void forward(const DeformCall& call, const Tensors& outputs, Torch& torch);
void backward(const DeformCall& call, const Tensors& grad_outputs, const DeformCall& grads,
              Torch& torch);
void forward(const RoiCall& call, const Tensors& outputs, Torch& torch);
void backward(const RoiCall& call, const Tensors& grad_outputs, const RoiCall& grads, Torch& torch);
void forward(const NmsCall& call, const Tensors& outputs, Torch& torch);

}  // namespace fastheads::cuda
