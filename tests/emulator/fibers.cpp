#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;
uint4* dynamic_shared;

namespace emulator {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024;
constexpr std::size_t kStackBytes = 128 << 10;

enum class State { kRunnable, kAtBarrier, kAtShuffle, kDone };

using Place = void* [5];

struct Fiber {
  Place place;
  ucontext_t context;
  std::vector<char> stack;
  State state;
  std::uint64_t offered;
};

Fiber fibers[kMostThreads];
Fiber* current;
Place scheduler;
std::uint64_t offers[kWarp];  // of the warp that is running, at its last exchange
std::mt19937 generator;
std::vector<int> thread_order;
const std::function<void()>* body;
[[maybe_unused]] const void* scheduler_stack;
[[maybe_unused]] std::size_t scheduler_stack_bytes;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "CUDA emulator: %s\n", message);
  std::abort();
}

// swapcontext would make a system call at every switch, so a ucontext only starts a fiber.
[[noreturn]] __attribute__((noinline, no_sanitize_address)) void jump(Place& to) {
  __builtin_longjmp(to, 1);
}

__attribute__((noinline, no_sanitize_address)) void switch_context(Place& from, Place& to,
                                                                   const ucontext_t* start) {
  if (__builtin_setjmp(from)) return;
  if (start) setcontext(start);
  jump(to);
}

void suspend(State state) {
  [[maybe_unused]] void* fake_stack = nullptr;
  current->state = state;
  __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_stack_bytes);
  switch_context(current->place, scheduler, nullptr);
  __sanitizer_finish_switch_fiber(fake_stack, &scheduler_stack, &scheduler_stack_bytes);
}

// A fiber lives for ever, and runs one thread of each block.
void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  for (;;) {
    (*body)();
    suspend(State::kDone);
  }
}

void resume(int thread) {
  current = &fibers[thread];
  const bool is_new = current->stack.empty();
  if (is_new) {
    current->stack.resize(kStackBytes);
    getcontext(&current->context);
    current->context.uc_stack.ss_sp = current->stack.data();
    current->context.uc_stack.ss_size = kStackBytes;
    makecontext(&current->context, fiber_main, 0);
  }
  threadIdx = dim3(thread, 0, 0);
  [[maybe_unused]] void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, current->stack.data(), kStackBytes);
  switch_context(scheduler, current->place, is_new ? &current->context : nullptr);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Runs a warp until each lane is at a barrier or done.
void run_warp(int first) {
  for (;;) {
    int exchanging = 0;
    for (int i = first; i < first + kWarp; ++i) {
      if (fibers[thread_order[i]].state == State::kRunnable) resume(thread_order[i]);
      exchanging += fibers[thread_order[i]].state == State::kAtShuffle;
    }
    if (exchanging == 0) return;
    if (exchanging != kWarp) fail("only part of a warp reached a shuffle");
    for (int i = first; i < first + kWarp; ++i) {
      offers[thread_order[i] % kWarp] = fibers[thread_order[i]].offered;
      fibers[thread_order[i]].state = State::kRunnable;
    }
  }
}

// Without a seed, odd blocks run their warps backwards, so that a missing barrier shows whichever
// way it is needed. With one, the warps and their lanes run in any order.
void order_threads(int threads) {
  std::vector<int> warps(threads / kWarp);
  std::iota(warps.begin(), warps.end(), 0);
  if (blockIdx.x % 2) std::reverse(warps.begin(), warps.end());
  if (controls.seed) std::shuffle(warps.begin(), warps.end(), generator);
  thread_order.resize(threads);
  for (int i = 0; i < threads / kWarp; ++i) {
    const auto lanes = thread_order.begin() + i * kWarp;
    std::iota(lanes, lanes + kWarp, warps[i] * kWarp);
    if (controls.seed) std::shuffle(lanes, lanes + kWarp, generator);
  }
}

void run_block(int threads) {
  order_threads(threads);
  for (;;) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::kRunnable;
    for (int first = 0; first < threads; first += kWarp) run_warp(first);
    int done = 0;
    for (int thread = 0; thread < threads; ++thread) done += fibers[thread].state == State::kDone;
    if (done == threads) return;
    if (done != 0) fail("only part of a block reached a barrier");
  }
}

}  // namespace

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  ++controls.launches;
  if (controls.skips_kernels) return;
  body = &kernel;
  blockDim = config.blockDim, gridDim = config.gridDim;
  generator.seed(controls.seed + controls.launches);
  std::vector<unsigned> blocks(gridDim.x);
  std::iota(blocks.begin(), blocks.end(), 0);
  if (controls.seed) std::shuffle(blocks.begin(), blocks.end(), generator);
  // Of the exact size, for ASan, and filled with NaN and -1 before each block.
  const std::unique_ptr<char[]> shared(new char[config.dynamicSmemBytes]);
  dynamic_shared = reinterpret_cast<uint4*>(shared.get());
  for (const unsigned block : blocks) {
    std::memset(shared.get(), 0xff, config.dynamicSmemBytes);
    blockIdx = dim3(block, 0, 0);
    run_block(blockDim.x);
  }
}

const std::uint64_t* exchange(std::uint64_t value) {
  current->offered = value;
  suspend(State::kAtShuffle);
  return offers;
}

}  // namespace emulator

emulator::Controls controls;

void __syncthreads() { emulator::suspend(emulator::State::kAtBarrier); }
