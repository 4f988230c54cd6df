// A stored value as Python would print it, from its pickle as data. Nothing is imported or run.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

/// The text of `item`, which is what torch.load takes. Equal values give equal text, whoever
/// pickled them: a set is sorted, and a tensor within shows the fingerprint of its storage. Past
/// `limit` bytes the text ends in "...". An item that cannot be parsed shows its size and
/// fingerprint.
std::string value_text(std::string_view item, std::size_t limit);

}  // namespace shardkeep
