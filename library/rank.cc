#include "shardkeep/rank.h"

#include "base/error.h"
#include "base/limits.h"
#include "communication/thread_group.h"
#include "errors.h"
#include "key_value_group.h"
#include "member.h"

namespace shardkeep {
namespace {

void require_count(int count) {
  if (count >= 1 && count <= limits::kRanks) return;
  throw to_public(
      Error(concat("a group has 1 to ", limits::kRanks, " ranks, not ", count), ErrorCode::Usage));
}

}  // namespace

Rank::Rank(std::shared_ptr<Member> member) : member_(std::move(member)) {}

Rank::Rank() : Rank(for_threads(1).front()) {}

Rank::Rank(int index, int count, std::shared_ptr<KeyValueStore> store) {
  require_count(count);
  if (index < 0 || index >= count) {
    throw to_public(Error(concat("there is no rank ", index, " among ", count, "; count from 0"),
                          ErrorCode::Usage));
  }
  if (store == nullptr) throw to_public(Error("the KeyValueStore is null", ErrorCode::Usage));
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
