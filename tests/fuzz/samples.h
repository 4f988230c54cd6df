// Files that other programs wrote, from which the seeds are made.
#pragma once

#include <string>
#include <vector>

#include "geometry/box.h"
#include "geometry/dtype.h"
#include "support/memory_store.h"

namespace shardkeep::fuzz {

/// A file in tests/fuzz/samples.
std::string sample(const std::string& name);

/// Copies in the checkpoint that stock DCP saved with this version of torch.
void put_stock_checkpoint(test::MemoryStore& store, const std::string& version = "2.13.0");

/// Copies in a checkpoint of another stack, from those that make_stack_samples.py has written.
void put_stack_sample(test::MemoryStore& store, const std::string& name);

/// One item of a stock data file, and what the index says that it holds.
struct StockItem {
  std::string bytes;
  Box box;
  const DType* dtype;
};

/// The first item of each key in that checkpoint.
std::vector<StockItem> stock_items(const std::string& version = "2.13.0");

/// Loads `bytes` as a file that may be of any foreign kind.
void load_file(std::string_view bytes);

}  // namespace shardkeep::fuzz
