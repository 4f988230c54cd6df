// Decides whether sharing pays, tries the connections, and gathers messages within a team.
#include "transfer/read_team.h"

#include <algorithm>
#include <cstdlib>

#include "base/advice.h"
#include "base/crc32.h"
#include "base/fingerprint.h"

namespace shardkeep {
namespace {

ReadSharing sharing_of_environment() {
  const char* const set = std::getenv("SHARDKEEP_SHARE_READS");  // NOLINT(concurrency-mt-unsafe)
  const std::string name = set == nullptr ? "" : set;
  if (name.empty() || name == "auto") return ReadSharing::Default;
  if (name == "always") return ReadSharing::Always;
  if (name == "never") return ReadSharing::Never;
  fail(ErrorCode::Usage, "SHARDKEEP_SHARE_READS is ", in_quotes(name),
       "; set it to auto, always or never, or unset it");
}

/// What a rank that wants so many bytes of this storage wishes for, unless its caller has chosen.
ReadInterest::Wish default_wish(const Store::Traits& traits, std::int64_t bytes) {
  using enum ReadInterest::Wish;
  if (traits.is_bucket) return bytes < limits::kLeastSharedBytes ? ReadAlone : Share;
  // The timed read must stay a small part of the load.
  const bool is_worth_timing = bytes >= 8 * limits::kTimedReadBytes;
  return traits.is_on_network && is_worth_timing ? ShareIfStorageIsSlow : ReadAlone;
}

ReadInterest interest_of(const Session& session, const TeamCandidate& candidate) {
  const ReadSharing sharing =
      candidate.sharing == ReadSharing::Default ? sharing_of_environment() : candidate.sharing;
  const Store::Traits traits = candidate.store->traits();
  if (traits.is_memory && sharing != ReadSharing::Always) return {};
  ReadInterest interest =
      sketch_wants(candidate.list_wants(), candidate.locate, candidate.manifest->block_bytes);
  interest.machine = crc32(bytes_of(candidate.machine));
  // Where each host has a directory of its own, a file is read by a host that has it.
  if (sharing == ReadSharing::Never || candidate.locations->needs_peers()) return interest;
  if (sharing == ReadSharing::Always) {
    interest.wish = ReadInterest::Wish::Share;
  } else if (session.has_good_link()) {
    interest.wish = default_wish(traits, interest.bytes);
  }
  const ReadSizes sizes = shared_read_sizes(*candidate.store, candidate.memory);
  interest.request_bytes = sizes.request;
  interest.gap_bytes = sizes.gap;
  return interest;
}

/// Reads the first of the wanted bytes, and returns whether a link would have brought them sooner.
bool is_storage_slow(Session& session, const TeamCandidate& candidate) {
  Fetch timed{.reads = {}, .deliver = [](const Read&, Bytes) {}, .is_shared_read = true};
  std::int64_t bytes = 0;
  for_each_wanted_piece(candidate.list_wants(), [&](std::span<const Want> wants) {
    if (bytes >= limits::kTimedReadBytes) return;
    const LocatedPiece piece = candidate.locate(wants.front().id);
    const Extent& extent = piece.placement->extent;
    for (auto [at, end] : Cells(piece, candidate.manifest->block_bytes).ranges_of(wants)) {
      for (; at < end && bytes < limits::kTimedReadBytes; at += limits::kReadBytes) {
        const std::int64_t length = std::min(limits::kReadBytes, end - at);
        timed.reads.push_back(
            {.range = {.file = extent.file, .offset = extent.offset + at, .bytes = length}});
        bytes += length;
      }
    }
  });
  const Clock::Duration start = session.clock().now();
  fetch(session, *candidate.store, *candidate.manifest, *candidate.locations, timed,
        candidate.memory);
  const std::chrono::duration<double> took = session.clock().now() - start;
  return static_cast<double>(bytes) < took.count() * limits::kLinkBytesPerSecond;
}

/// What each member first tells all others of its message in an all-gather.
struct Announcement {
  std::int64_t bytes = 0;
  Fingerprint fingerprint;

  bool operator==(const Announcement&) const = default;
};

/// A sealed message that has `contents`, to be given a ticket.
Link::Transfer sealed_copy(Bytes contents) {
  const std::int64_t bytes = std::ssize(contents) + kSealBytes;
  Link::Transfer message{.ticket = {}, .buffer = std::make_shared<Buffer>(bytes), .bytes = bytes};
  std::ranges::copy(contents, message.data().begin());
  seal(message.data());
  return message;
}

/// Sends `contents` to each of `recipients`, and returns what arrives from each of `senders`, which
/// lists ranks with the sizes of their messages.
std::vector<std::string> trade(Link& link, Bytes contents, const Ranks& recipients,
                               const std::vector<std::pair<int, std::int64_t>>& senders,
                               const Poll& poll) {
  std::vector<Link::Transfer> sends(recipients.size(), sealed_copy(contents));
  for (std::size_t i = 0; i < sends.size(); ++i) sends[i].ticket = link.next_to(recipients[i]);
  std::vector<Link::Transfer> receives;
  receives.reserve(senders.size());
  for (const auto& [rank, bytes] : senders) {
    receives.push_back({.ticket = link.next_from(rank),
                        .buffer = std::make_shared<Buffer>(bytes + kSealBytes),
                        .bytes = bytes + kSealBytes});
  }
  if (!sends.empty() || !receives.empty()) link.exchange(sends, receives, poll);
  std::vector<std::string> received;
  received.reserve(receives.size());
  for (const Link::Transfer& message : receives) received.emplace_back(text_of(unseal(message)));
  return received;
}

}  // namespace

ReadTeam::ReadTeam(Session& session, const TeamCandidate& candidate) : session_(&session) {
  if (session.size() == 1) return;
  assignment_ = session.gather_scatter(interest_of(session, candidate), choose_teams);
  if (!assignment_.has_job_teams) return;

  if (assignment_.depends_on_timing) {
    const int vote =
        is_alone() ? 0 : (2 * static_cast<int>(is_storage_slow(session, candidate))) - 1;
    if (session.reduce(vote, std::plus{}) <= 0) {
      assignment_.members.clear();
      return;
    }
  }
  const std::string failure = session.maximum(is_alone() ? "" : try_to_connect());
  if (failure.empty()) return;
  assignment_.members.clear();
  session.give_up_link();
  session.warn({"each rank reads all that it needs by itself, because " + failure});
}

int ReadTeam::position() const {
  return static_cast<int>(std::ranges::find(members(), session_->rank()) - members().begin());
}

ReadSizes ReadTeam::sizes() const {
  return {.request = assignment_.request_bytes,
          .gap = assignment_.gap_bytes,
          .in_place = assignment_.request_bytes / 2};
}

std::string ReadTeam::try_to_connect() const {
  Clock& clock = session_->clock();
  const Clock::Duration limit =
      clock.now() + std::min<Clock::Duration>(limits::kConnectPatience, session_->remaining() / 4);
  bool is_in_poll = false;  // a failure of the whole call is no failure to connect
  const Poll poll = [&] {
    is_in_poll = true;
    session_->poll()();
    is_in_poll = false;
    if (clock.now() < limit) return;
    fail(ErrorCode::TimedOut, "rank ", session_->rank(), " could not connect to ",
         name_ranks(members()), " in time", advice(Advice::NameNetwork));
  };
  try {
    std::ignore = all_gather("", poll);
    return "";
  } catch (const Error& error) {
    if (is_in_poll) throw;
    return error.what();
  }
}

std::vector<ReadTeam::Message> ReadTeam::all_gather(const std::string& text,
                                                    const Poll& poll) const {
  if (is_alone()) return {{.members = 1, .text = text}};
  Link& link = session_->link();
  const int own_position = position();
  const Announcement own{.bytes = std::ssize(text), .fingerprint = Fingerprint::of(bytes_of(text))};
  Ranks others = members();
  others.erase(others.begin() + own_position);
  std::vector<std::pair<int, std::int64_t>> senders;
  for (const int rank : others) senders.emplace_back(rank, sizeof own);
  std::vector<Announcement> announced;
  for (const std::string& bytes :
       trade(link, std::as_bytes(std::span(&own, 1)), others, senders, poll)) {
    announced.push_back(load_as<Announcement>(bytes.data()));
  }
  announced.insert(announced.begin() + own_position, own);

  // Of the members that have one message, the first sends it to all that have another.
  std::vector<Message> messages;
  std::vector<std::size_t> awaited;  // positions in `messages`
  Ranks recipients;
  senders.clear();
  const bool sends = std::ranges::find(announced, own) - announced.begin() == own_position;
  std::vector<std::size_t> message_of(announced.size());
  for (std::size_t member = 0; member < announced.size(); ++member) {
    const bool differs = announced[member] != own;
    if (sends && differs) recipients.push_back(members()[member]);
    const auto first = std::ranges::find(announced, announced[member]) - announced.begin();
    message_of[member] = std::cmp_less(first, member) ? message_of[first] : messages.size();
    if (message_of[member] == messages.size()) {
      if (differs) awaited.push_back(messages.size());
      if (differs) senders.emplace_back(members()[member], announced[member].bytes);
      messages.push_back({.text = differs ? "" : text});
    }
    messages[message_of[member]].members |= MemberSet{1} << member;
  }
  std::vector<std::string> texts = trade(link, bytes_of(text), recipients, senders, poll);
  for (std::size_t i = 0; i < texts.size(); ++i) messages[awaited[i]].text = std::move(texts[i]);
  return messages;
}

std::size_t ReadTeam::maximum(std::size_t value) const {
  for (const Message& message : all_gather(wire::encode(value))) {
    value = std::max(value, wire::decode<std::size_t>(message.text));
  }
  return value;
}

}  // namespace shardkeep
