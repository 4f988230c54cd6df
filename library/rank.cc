// Makes the Group behind each kind of Rank.
#include "shardkeep/rank.h"

#include "base/error.h"
#include "base/limits.h"
#include "communication/thread_group.h"
#include "key_value_group.h"
#include "member.h"

namespace shardkeep {
namespace {

/// A Rank is made outside any session, so its errors are thrown in their public form at once.
[[noreturn]] void refuse_rank(const auto&... parts) {
  throw CheckpointError(concat(parts...), {.kind = ErrorKind::Usage});
}

void require_count(int count) {
  if (count >= 1 && count <= limits::kRanks) return;
  refuse_rank("a group has 1 to ", limits::kRanks, " ranks, not ", count);
}

}  // namespace

Rank::Rank(std::shared_ptr<Member> member) : member_(std::move(member)) {}

Rank::Rank() : Rank(for_threads(1).front()) {}

Rank::Rank(int index, int count, std::shared_ptr<KeyValueStore> store) {
  require_count(count);
  if (index < 0 || index >= count) {
    refuse_rank("there is no rank ", index, " among ", count, "; count from 0");
  }
  if (store == nullptr) refuse_rank("the KeyValueStore is null");
  member_ = std::make_shared<Member>(make_key_value_group(index, count, std::move(store)));
}

std::vector<Rank> Rank::for_threads(int count) {
  require_count(count);
  std::vector<Rank> ranks;
  for (std::unique_ptr<Group>& group : make_thread_groups(count)) {
    ranks.push_back(Rank(std::make_shared<Member>(std::move(group))));
  }
  return ranks;
}

int Rank::index() const { return member_->group->rank(); }

int Rank::count() const { return member_->group->size(); }

}  // namespace shardkeep
