#include "cpu/context.h"

#include <sys/mman.h>

#include <utility>

namespace fastheads::cpu {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = Index(2) << 20;
  if (bytes < 2 * kHugePage) return;
  const Index address = Index(reinterpret_cast<std::uintptr_t>(data));
  const Index begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Context::Context(int threads, bool has_bfloat16, std::function<void*(Index)> allocate)
    : threads_(threads), has_bfloat16_(has_bfloat16), allocate_(std::move(allocate)) {}

void Context::limit_threads(double operations) {
  constexpr double kWorthWaking = 1e5;  // about ten microseconds of vector work
  if (operations < kWorthWaking) threads_ = 1;
}

Index Context::even_piece(Index count, Index unit, Index most) const {
  const Index pieces = round_up(greater<Index>(ceil_div(count, most), 1), threads_);
  return round_up(greater<Index>(ceil_div(count, pieces), 1), unit);
}

void* Context::take_bytes(Index bytes) {
#ifdef __SANITIZE_ADDRESS__
  return allocate_(bytes);  // an allocation each, so that an overrun is caught
#else
  bytes = round_up(bytes, 64);
  if (bytes >= kBlock) {
    void* data = allocate_(bytes);
    advise_huge_pages(data, bytes);
    return data;
  }
  if (bytes > spare_bytes_) {
    spare_ = static_cast<char*>(allocate_(kBlock));
    spare_bytes_ = kBlock;
  }
  spare_bytes_ -= bytes;
  return std::exchange(spare_, spare_ + bytes);
#endif
}

}  // namespace fastheads::cpu
