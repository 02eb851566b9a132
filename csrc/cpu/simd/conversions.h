// Kernels compute in T. Operands and results of other dtypes go through scratch copies in T.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/context.h"
#include "cpu/simd/elements.h"

namespace fastheads::cpu::FH_ISA {

template <typename T>
class Conversions {
 public:
  explicit Conversions(Context& context) : context_(context) {}

  // Points an operand to a dense copy, with its dimensions in the same order. Float64 stays.
  void widen(Tensor& operand) const {
    if (!operand || operand.dtype == kDType || operand.dtype == DType::kFloat64) return;
    const Tensor source = by_falling_stride(operand, operand);
    T* const copy = context_.take<T>(element_count(operand));
    const Index run = source.size[3], step = source.stride[3];
    with_element<float>(operand, [&](auto element) {
      using Element = decltype(element);
      context_.parallel_ranges(element_count(operand), kPiece, [&](Index begin, Index end, int) {
        for_groups({begin, end}, run, [&](Index row, Range part) {
          const Index plane = row / source.size[2];
          Element* first = source.at<Element>(plane / source.size[1], plane % source.size[1],
                                              row % source.size[2], part.begin - row * run);
          step == 1 ? read_run(part.size(), first, copy + part.begin)
                    : read_run(part.size(), Strided<Element>{first, step}, copy + part.begin);
        });
      });
    });
    operand.data = copy, operand.dtype = kDType;
  }

  // Points a result, which is dense and untouched, to scratch until `finish`, unless it
  // `stays` because the kernel can write it with `narrow`.
  void redirect(Tensor& result, bool stays = false) {
    if (!result || result.dtype == DType::kInt64) return;
    const Index bytes = result.dtype == DType::kFloat64   ? 8
                        : result.dtype == DType::kFloat32 ? 4
                                                          : 2;
    advise_huge_pages(result.data, element_count(result) * bytes);
    if (stays || result.dtype == kDType) return;
    pending_.push_back({result, context_.take<T>(element_count(result))});
    result.data = pending_.back().values, result.dtype = kDType;
  }

  void finish() const {
    for (const Pending& pending : pending_) {
      context_.parallel_ranges(element_count(pending.result), kPiece,
                               [&](Index begin, Index end, int) {
                                 narrow(pending.values + begin, end - begin, pending.result, begin);
                               });
    }
  }

  // Writes `count` values into a dense result of a narrower dtype, from its element `first` on.
  static void narrow(const T* values, Index count, const Tensor& result, Index first) {
    with_element<float>(result, [&](auto element) {
      auto* target = static_cast<decltype(element)*>(result.data) + first;
      for_floats(0, count, [&](auto zero, Index i) FH_INLINE_LAMBDA {
        using Wide = std::conditional_t<std::is_same_v<T, float>, decltype(zero), T>;
        store(target + i, decltype(zero)(load<Wide>(values + i)));
      });
    });
  }

 private:
  static constexpr DType kDType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  static constexpr Index kPiece = 1 << 16;

  struct Pending {
    Tensor result;
    T* values;
  };

  // Beside float64, narrower tensors are rare enough to go a value at a time.
  template <typename Body>
  static FH_INLINE void for_floats(Index begin, Index end, Body&& body) {
    if constexpr (std::is_same_v<T, float>) {
      for (; begin + kLanes<T> <= end; begin += kLanes<T>) body(Vec<float>{}, begin);
    }
    for (; begin < end; ++begin) body(0.f, begin);
  }

  template <typename Pointer>
  static void read_run(Index count, Pointer source, T* target) {
    for_floats(0, count, [&](auto zero, Index i) FH_INLINE_LAMBDA {
      using Wide = std::conditional_t<std::is_same_v<T, float>, decltype(zero), T>;
      store(target + i, Wide(load<decltype(zero)>(source + i)));
    });
  }

  // `tensor` with its dimensions sorted and the longest run last. `dense` gets that order's
  // strides.
  static Tensor by_falling_stride(const Tensor tensor, Tensor& dense) {
    int order[4] = {0, 1, 2, 3};
    const auto key = [&](int dim) {
      const bool moves = tensor.size[dim] > 1 && tensor.stride[dim] > 0;
      return std::pair(moves ? -tensor.stride[dim] : INT64_MIN, dim);
    };
    std::sort(order, order + 4, [&](int a, int b) { return key(a) < key(b); });
    Tensor sorted = tensor;
    Index count = 1;
    for (int i = 3; i >= 0; --i) {
      sorted.size[i] = tensor.size[order[i]], sorted.stride[i] = tensor.stride[order[i]];
      dense.stride[order[i]] = count;
      count *= sorted.size[i];
    }
    for (int i = 2; i >= 0 && sorted.stride[i] == sorted.size[3] * sorted.stride[3]; --i) {
      sorted.size[3] *= std::exchange(sorted.size[i], 1);
    }
    return sorted;
  }

  Context& context_;
  std::vector<Pending> pending_;
};

}  // namespace fastheads::cpu::FH_ISA
