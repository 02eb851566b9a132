#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

dim3 threadIdx, blockIdx, blockDim;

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
  double offered, received;
  int lane_mask;
};

Fiber fibers[kMostThreads];
Fiber* current;
Place scheduler;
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
  threadIdx = dim3(thread % blockDim.x, thread / blockDim.x, 0);
  [[maybe_unused]] void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, current->stack.data(), kStackBytes);
  switch_context(scheduler, current->place, is_new ? &current->context : nullptr);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Runs a warp until each lane is at a barrier or done.
void run_warp(int first, int last) {
  for (;;) {
    int shuffling = 0;
    for (int thread = first; thread < last; ++thread) {
      if (fibers[thread].state == State::kRunnable) resume(thread);
      shuffling += fibers[thread].state == State::kAtShuffle;
    }
    if (shuffling == 0) return;
    if (shuffling != kWarp) fail("only part of a warp reached a shuffle");
    for (int thread = first; thread < last; ++thread) {
      fibers[thread].received = fibers[thread ^ fibers[thread].lane_mask].offered;
      fibers[thread].state = State::kRunnable;
    }
  }
}

// Odd blocks run their warps backwards, so that a missing barrier shows whichever way it is needed.
void run_block(int threads) {
  const int warps = (threads + kWarp - 1) / kWarp;
  for (;;) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::kRunnable;
    for (int i = 0; i < warps; ++i) {
      const int first = (blockIdx.x % 2 ? warps - 1 - i : i) * kWarp;
      run_warp(first, std::min(first + kWarp, threads));
    }
    int done = 0;
    for (int thread = 0; thread < threads; ++thread) done += fibers[thread].state == State::kDone;
    if (done == threads) return;
    if (done != 0) fail("only part of a block reached a barrier");
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  body = &kernel;
  blockDim = block;
  for (blockIdx = dim3(0, 0, 0); blockIdx.x < grid.x; ++blockIdx.x) run_block(block.x * block.y);
}

double exchange(double value, int lane_mask) {
  current->offered = value;
  current->lane_mask = lane_mask;
  suspend(State::kAtShuffle);
  return current->received;
}

}  // namespace emulator

void __syncthreads() { emulator::suspend(emulator::State::kAtBarrier); }
