// A stored value as Python would print it, from its pickle as data. Nothing is imported or run.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

/// `item` is what torch.load takes. Equal values give equal text, whoever pickled them: a set is
/// sorted, and a tensor within has its checksum. Past `limit` bytes the text ends in "...".
std::string value_text(std::string_view item, std::size_t limit);

}  // namespace shardkeep
