// swapcontext() makes a system call for each switch, so ucontext only enters a new stack.
#include "fiber.h"

#include <cxxabi.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace shardkeep::simulation {
namespace {

constexpr std::size_t kStackBytes = 512 << 10;
constexpr std::size_t kGuardBytes = 64 << 10;

Fiber* entering = nullptr;

#ifdef __SANITIZE_ADDRESS__
constexpr auto announce_switch = __sanitizer_start_switch_fiber;
constexpr auto confirm_switch = __sanitizer_finish_switch_fiber;
#else
void announce_switch(void** /*shadow*/, const void* /*stack*/, std::size_t /*bytes*/) {}
void confirm_switch(void* /*shadow*/, const void** /*left_stack*/, std::size_t* /*bytes*/) {}
#endif

[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** to, const ucontext_t* fresh) {
  if (fresh != nullptr) setcontext(fresh);
  __builtin_longjmp(to, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_stacks(void** from, void** to,
                                                               const ucontext_t* fresh = nullptr) {
  if (__builtin_setjmp(from) == 0) jump(to, fresh);
}

[[gnu::noinline]] void prepare(ucontext_t& context, void* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
}

}  // namespace

Fiber::Fiber()
    : stack_(::mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0)) {
  if (stack_ == MAP_FAILED || ::mprotect(stack_, kGuardBytes, PROT_NONE) != 0) {
    throw std::bad_alloc();
  }
}

Fiber::~Fiber() { ::munmap(stack_, kStackBytes); }

void Fiber::enter() {
  Fiber& self = *entering;
  confirm_switch(nullptr, &self.outer_stack_, &self.outer_stack_bytes_);
  for (;; self.suspend()) {
    self.body_();
    self.body_ = nullptr;
  }
}

void Fiber::swap_thread_state() {
  std::swap(exceptions_, *reinterpret_cast<Exceptions*>(abi::__cxa_get_globals()));
  scope_ = PollScope::exchange(scope_);
}

void Fiber::resume() {
  swap_thread_state();
  void* shadow = nullptr;
  announce_switch(&shadow, stack_, kStackBytes);
  if (std::exchange(has_started_, true)) {
    switch_stacks(outside_.data(), inside_.data());
  } else {
    static ucontext_t fresh;
    prepare(fresh, stack_, enter);
    entering = this;
    switch_stacks(outside_.data(), inside_.data(), &fresh);
  }
  confirm_switch(shadow, nullptr, nullptr);
  swap_thread_state();
}

void Fiber::suspend() {
  void* shadow = nullptr;
  announce_switch(&shadow, outer_stack_, outer_stack_bytes_);
  switch_stacks(inside_.data(), outside_.data());
  confirm_switch(shadow, &outer_stack_, &outer_stack_bytes_);
}

}  // namespace shardkeep::simulation
