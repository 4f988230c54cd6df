// Four threads save the rows of a matrix, and three load its columns.
#include <shardkeep/shardkeep.h>

#include <future>
#include <iostream>
#include <numeric>

namespace {

constexpr std::int64_t kRows = 8;
constexpr std::int64_t kColumns = 6;

void save_rows(const std::string& path, const shardkeep::Rank& rank) {
  const std::int64_t rows = kRows / rank.count();
  const std::int64_t first = rows * rank.index();
  std::vector<float> weight(rows * kColumns);
  std::iota(weight.begin(), weight.end(), static_cast<float>(first * kColumns));
  std::int64_t step = 100;  // all ranks hold it, and one stores it

  const shardkeep::Tensors state{
      {"model.weight",
       {"float32", {kRows, kColumns}, {{{first, 0}, {rows, kColumns}, weight.data()}}}},
      {"step", {"int64", {}, {{.data = &step}}}},
  };
  shardkeep::save(path, state, rank);
}

void load_columns(const std::string& path, const shardkeep::Rank& rank) {
  const std::int64_t columns = kColumns / rank.count();
  const std::int64_t first = columns * rank.index();
  std::vector<float> weight(kRows * columns, -1);

  const shardkeep::Shard own{{0, first}, {kRows, columns}, weight.data()};
  shardkeep::load(path, {{"model.weight", {"float32", {kRows, kColumns}, {own}}}}, rank);

  for (std::int64_t i = 0; i < std::ssize(weight); ++i) {
    const std::int64_t saved = (i / columns * kColumns) + first + (i % columns);
    if (weight[i] != static_cast<float>(saved)) throw std::runtime_error("an element is wrong");
  }
}

void on_threads(int count, auto work, const std::string& path) {
  std::vector<std::future<void>> threads;
  for (const shardkeep::Rank& rank : shardkeep::Rank::for_threads(count)) {
    threads.push_back(std::async(std::launch::async, work, path, rank));
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace

int main(int count, char* arguments[]) try {
  const std::string path = count > 1 ? arguments[1] : "ckpt";
  on_threads(4, save_rows, path);
  on_threads(3, load_columns, path);
  std::cout << "4 ranks saved rows to " << path << ", and 3 loaded the right columns\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
