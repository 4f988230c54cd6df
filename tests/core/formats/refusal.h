// Checks how a reader refuses its input.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "base/error.h"

namespace shardkeep::test {

/// Whether `work` throws an Error with the code, key and path of `expected`, and with `fact` in its
/// message.
inline testing::AssertionResult is_refused(const ErrorDetails& expected, const std::string& fact,
                                           const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    const ErrorDetails& found = error.details();
    const bool fits = ErrorDetails::fields(found) == ErrorDetails::fields(expected) &&
                      std::string(error.what()).find(fact) != std::string::npos;
    return testing::AssertionResult(fits)
           << "code " << static_cast<int>(found.code) << ", key '" << found.key << "', path '"
           << found.path << "': " << error.what();
  }
  return testing::AssertionFailure() << "it was accepted";
}

}  // namespace shardkeep::test
