#include "meter.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <new>
#include <thread>
#include <utility>

namespace {

thread_local std::int64_t heap_bytes = 0;
thread_local std::int64_t peak_heap_bytes = 0;
/// The thread's processor time within its Group.
thread_local double store_seconds = 0;

}  // namespace

// These replace the global allocation functions, to count each thread's heap.
[[gnu::noinline]] void* operator new(std::size_t size) {
  void* memory = std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  heap_bytes += static_cast<std::int64_t>(::malloc_usable_size(memory));
  peak_heap_bytes = std::max(peak_heap_bytes, heap_bytes);
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  heap_bytes -= static_cast<std::int64_t>(::malloc_usable_size(memory));
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*size*/) noexcept { ::operator delete(memory); }

namespace shardkeep::scale {
namespace {

double thread_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
}

/// Counts the time of its scope as the rendezvous store's.
class InStore {
 public:
  InStore() = default;
  InStore(const InStore&) = delete;
  InStore& operator=(const InStore&) = delete;
  ~InStore() { store_seconds += thread_seconds() - start_; }

 private:
  double start_ = thread_seconds();
};

}  // namespace

Cost cost_of(const std::function<void()>& work) {
  const std::int64_t before = peak_heap_bytes = heap_bytes;
  const double start = thread_seconds() - store_seconds;
  work();
  return {.seconds = thread_seconds() - store_seconds - start,
          .peak_bytes = peak_heap_bytes - before};
}

void MeteredGroup::set(const Entries& entries, const Poll& poll) {
  const InStore in_store;
  ++messages_sent;
  real_->set(entries, poll);
}

Group::Values MeteredGroup::get(const Keys& keys, const Poll& poll) {
  const InStore in_store;
  Values values = real_->get(keys, poll);
  for (const auto& value : values) received_bytes += value ? std::ssize(*value) : 0;
  return values;
}

void MeteredGroup::erase(const Keys& keys, const Poll& poll) {
  const InStore in_store;
  const std::int64_t before = heap_bytes;
  real_->erase(keys, poll);
  heap_bytes = before;  // other threads had allocated that
}

void on_each_rank(int ranks, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(work, rank);
}

}  // namespace shardkeep::scale
