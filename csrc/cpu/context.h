// What a CPU kernel gets from its caller: threads and scratch memory.
#pragma once

#include <omp.h>

#include <functional>

#include "common/tensor.h"

namespace fastheads::cpu {

// Asks for huge pages, which cuts the cost of first touching a large buffer several times over.
void advise_huge_pages(void* data, Index bytes);

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Cuts `range` at the multiples of `size`, and calls body(begin / size, part) for each part.
template <typename Body>
FH_INLINE void for_groups(Range range, Index size, Body&& body) {
  for (Index group = range.begin / size; group * size < range.end; ++group) {
    body(group, Range{greater(range.begin, group * size), lesser(range.end, (group + 1) * size)});
  }
}

// One block of scratch for each thread.
template <typename T>
struct PerThread {
  T* data;
  Index stride;
  T* operator[](int thread) const { return data + thread * stride; }
};

class Context {
 public:
  // `allocate` returns memory, aligned to a cache line, that outlives the call.
  Context(int threads, bool has_bfloat16, std::function<void*(Index)> allocate);

  int threads() const { return threads_; }

  // Uses fewer threads when `operations` would not repay waking them.
  void limit_threads(double operations);

  // Whether products round their factors to bfloat16. That must follow from the call alone, and not
  // from how it is shared among threads. `least_side` is that of the call's typical product.
  bool multiplies_in_bfloat16() const { return has_bfloat16_ && is_bfloat16_ && is_large_; }
  void set_dtype(DType dtype) { is_bfloat16_ = dtype == DType::kBFloat16; }
  void set_product_size(Index least_side) { is_large_ = least_side >= 32; }

  // Uninitialised scratch. Not for use inside parallel_for.
  template <typename T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * Index(sizeof(T))));
  }

  template <typename T>
  PerThread<T> take_per_thread(Index count) {
    const Index stride = round_up(count, 32);
    return {take<T>(stride * threads_), stride};
  }

  // Runs body(item, thread). Kernels keep their results independent of which thread gets an item.
  template <typename Body>
  void parallel_for(Index items, Body&& body) const {
    if (threads_ == 1 || items <= 1) {
      for (Index item = 0; item < items; ++item) body(item, 0);
      return;
    }
#pragma omp parallel for num_threads(threads_) schedule(dynamic)
    for (Index item = 0; item < items; ++item) body(item, omp_get_thread_num());
  }

  // Runs body(begin, end, thread) over [0, count) in pieces of `piece`.
  template <typename Body>
  void parallel_ranges(Index count, Index piece, Body&& body) const {
    parallel_for(ceil_div(count, piece), [&](Index item, int thread) {
      body(item * piece, lesser(count, (item + 1) * piece), thread);
    });
  }

  // A piece size, a multiple of `unit` and at most about `most`, that shares `count` out evenly.
  Index even_piece(Index count, Index unit, Index most) const;

 private:
  void* take_bytes(Index bytes);

  int threads_;
  bool has_bfloat16_, is_bfloat16_ = false, is_large_ = false;
  std::function<void*(Index)> allocate_;
  static constexpr Index kBlock = 64 << 10;  // small requests share a block
  alignas(64) char first_block_[kBlock];     // so that a small call never has to ask Python
  char* spare_ = first_block_;
  Index spare_bytes_ = kBlock;
};

}  // namespace fastheads::cpu
