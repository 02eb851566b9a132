// Asks the driver whether it can run this build's code.
#include "cuda/launch.cuh"

namespace fastheads::cuda {
namespace {
__global__ void probe_kernel() {}
}  // namespace

std::string why_not(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaGetLastError();
  // Any other error, such as a full GPU, may pass: a launch will report it.
  const bool is_lasting =
      status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver ||
      status == cudaErrorUnsupportedPtxVersion || status == cudaErrorNoKernelImageForDevice ||
      status == cudaErrorJitCompilerNotFound || status == cudaErrorInvalidDeviceFunction;
  if (!is_lasting) return "";
  return "its kernels were built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
         std::to_string(CUDART_VERSION % 1000 / 10) + ", and " + cudaGetErrorString(status);
}

}  // namespace fastheads::cuda
