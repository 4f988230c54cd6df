// A list of integers in run-length form. In a large job, the places where a tensor is cut and the
// ranks that hold its pieces are long arithmetic progressions.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace shardkeep {

/// A list of integers, held as runs of equally spaced numbers. Equal lists have equal runs, however
/// they were built, so lists can be compared without being expanded.
class RunList {
 public:
  /// The numbers first, first + step, and so on. A run of one number has a step of 0.
  struct Run {
    std::int64_t first = 0;
    std::int64_t step = 0;
    int count = 1;
    /// The position of `first` in the list.
    int position = 0;

    [[nodiscard]] std::int64_t last() const { return first + (step * (count - 1)); }
    auto operator<=>(const Run&) const = default;
  };

  /// Reads the numbers of a list in order, which is faster than looking each one up.
  class Cursor {
   public:
    /// Starts at a position that the list must have.
    Cursor(const RunList& list, int position)
        : run_(&list.run_at(position)), index_(position - run_->position) {}

    std::int64_t next() {
      if (index_ == run_->count) {
        ++run_;
        index_ = 0;
      }
      return run_->first + (run_->step * index_++);
    }

   private:
    const Run* run_;
    int index_;  // within the run
  };

  RunList() = default;
  RunList(std::initializer_list<std::int64_t> numbers) {
    for (const std::int64_t number : numbers) push_back(number);
  }
  static RunList of(const auto& numbers) {
    RunList list;
    for (const std::int64_t number : numbers) list.push_back(number);
    return list;
  }

  void push_back(std::int64_t number) {
    if (!runs_.empty()) {
      Run& run = runs_.back();
      if (run.count == 1) run.step = number - run.first;
      if (number == run.last() + run.step) {
        ++run.count;
        return;
      }
    }
    runs_.push_back({.first = number, .position = size()});
  }
  /// Appends `count` equally spaced numbers, in constant time.
  void append_run(std::int64_t first, std::int64_t step, int count);

  [[nodiscard]] int size() const {
    return runs_.empty() ? 0 : runs_.back().position + runs_.back().count;
  }
  [[nodiscard]] std::int64_t operator[](int position) const {
    const Run& run = run_at(position);
    return run.first + (run.step * (position - run.position));
  }
  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }

  /// Calls `visit` with each number in turn.
  void for_each(auto visit) const {
    for (const Run& run : runs_) {
      for (int i = 0; i < run.count; ++i) visit(run.first + (run.step * i));
    }
  }
  /// Returns all the numbers.
  [[nodiscard]] std::vector<std::int64_t> expand() const;
  /// Returns the list of the first `count` numbers, which it must have.
  [[nodiscard]] RunList prefix(int count) const;

  /// Whether no two of the numbers differ.
  [[nodiscard]] bool is_constant() const {
    return runs_.empty() || (runs_.size() == 1 && runs_.front().step == 0);
  }
  /// Whether each number is above the one before.
  [[nodiscard]] bool is_ascending() const;
  /// Returns how many of the numbers are below `bound`. The list must be ascending.
  [[nodiscard]] int count_below(std::int64_t bound) const;

  auto operator<=>(const RunList&) const = default;

 private:
  [[nodiscard]] const Run& run_at(int position) const {
    if (position < runs_.front().count) return runs_.front();
    return *(std::ranges::upper_bound(runs_, position, {}, &Run::position) - 1);
  }

  std::vector<Run> runs_;
};

}  // namespace shardkeep
