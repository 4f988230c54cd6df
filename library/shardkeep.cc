#include "shardkeep/shardkeep.h"

#include "collective.h"
#include "describe.h"
#include "errors.h"
#include "load/checkpoint.h"
#include "manager/step_choice.h"
#include "member.h"
#include "save/save.h"
#include "store/directory_store.h"

namespace shardkeep {
namespace {

void require_elements(Session& session, Checkpoint& checkpoint, const Destinations& destinations,
                      std::int64_t memory) {
  if (!checkpoint.may_have_opaque_pieces()) return;
  for (const auto& overlaps : checkpoint.find_opaque(session, destinations, memory)) {
    if (overlaps.empty()) continue;
    fail(checkpoint.manifest().array_names()[overlaps.front().id.array],
         " was saved as a subclass of torch.Tensor, which only Python can load");
  }
}

void require_local(const std::string& path) {
  if (path.empty()) fail("the path is empty");
  if (path.find('\0') != std::string::npos) fail("the path has a null character");
  if (path.front() == '~') fail("only a shell expands ~; spell the directory out");
  if (const auto end = path.find("://"); end != std::string::npos && path.find('/') > end) {
    fail("only the Python package reaches URLs; mount the bucket, and pass that directory");
  }
}

}  // namespace

Group& Collective::group_of(const Rank& rank) { return *rank.member_->group; }

std::shared_ptr<PlanCache> Collective::plans_of(const Rank& rank) { return rank.member_->plans; }

SessionOptions Collective::session_options(const Options& options) {
  if (options.timeout.count() <= 0) return {};  // which is refused once the ranks have met
  return {.timeout = std::min<std::chrono::milliseconds>(options.timeout, std::chrono::years(3))};
}

Report Collective::run(const char* verb, const std::filesystem::path& path, const Rank& rank,
                       const Options& options, const Work& work) {
  use_library_advice();
  std::error_code ignored;  // the Store names what is wrong with the place
  const std::filesystem::path absolute = std::filesystem::absolute(path, ignored);
  std::string root = std::filesystem::weakly_canonical(absolute, ignored);
  if (root.empty()) root = absolute;
  while (root.size() > 1 && root.back() == '/') root.pop_back();

  std::unique_ptr<Store> store;  // outlives the session, which may take back a failed save
  Session session(group_of(rank), {verb, path, root}, session_options(options));
  try {
    const Totals totals = session.run([&] {
      if (options.timeout.count() <= 0) fail("the timeout must be positive");
      if (options.memory <= 0) fail("the memory must be a positive number of bytes");
      require_local(path);
      store = make_directory_store(root);
      work(session, *store);
    });
    return {totals.bytes, session.take_warnings()};
  } catch (const Error& error) {
    throw to_public(error);
  }
}

std::int64_t fill_tensors(Session& session, Store& store, ResolvedCheckpoint found,
                          const Tensors& into, const Options& options) {
  const State target = state_of(into, true);
  Checkpoint checkpoint(store, std::move(found));
  MatchReport match_report;
  const std::vector<ResultNode> matched = checkpoint.match(session, target,
                                                           {.ignores_missing = true,
                                                            .ignores_unexpected = true,
                                                            .cast = options.cast,
                                                            .from_rank = options.from_rank},
                                                           match_report);
  if (!match_report.missing.empty()) {
    fail("the checkpoint lacks ", short_list(match_report.missing),
         "; list() gives the saved names");
  }
  session.warn(match_report.warnings);

  Destinations destinations;
  for (const ResultNode& one : matched) {
    if (one.node.kind != NodeKind::Tensor || !one.in_place) continue;
    destinations.arrays.push_back(target.arrays[target.nodes[one.target].array]);
    destinations.sources.push_back(one.node.array);
  }
  require_elements(session, checkpoint, destinations, options.memory);
  checkpoint.read(session, destinations, nullptr, options.memory);
  return checkpoint.finish_checks(session, options.memory);
}

Report save(const std::filesystem::path& path, const Tensors& tensors, const Rank& rank,
            const Options& options) {
  return Collective::run("save", path, rank, options, [&](Session& session, Store& store) {
    const State state = state_of(tensors, false);
    Save(session, store, state, nullptr,
         {.memory = options.memory, .plans = Collective::plans_of(rank)})
        .write_and_commit();
  });
}

Report load(const std::filesystem::path& path, const Tensors& into, const Rank& rank,
            const Options& options) {
  std::int64_t unverified = 0;
  Report report = Collective::run("load", path, rank, options, [&](Session& session, Store& store) {
    unverified = fill_tensors(session, store, resolve_path(session, store, {}, Prefer::Neither),
                              into, options);
  });
  report.unverified_bytes = unverified;
  return report;
}

Tensors list(const std::filesystem::path& path, const Rank& rank, const Options& options) {
  Tensors tensors;
  Collective::run("list", path, rank, options, [&](Session& session, Store& store) {
    const Checkpoint checkpoint(store, resolve_path(session, store, {}, Prefer::Neither));
    const Manifest& manifest = checkpoint.manifest();
    for (int number = 0; number < std::ssize(manifest.nodes); ++number) {
      const Node& node = manifest.nodes[number];
      if (node.kind != NodeKind::Tensor) continue;
      tensors.try_emplace(dotted_name(manifest.nodes, number),
                          Tensor{std::string(manifest.arrays[node.array].dtype->name),
                                 manifest.layout_of(node.array).shape});
    }
  });
  return tensors;
}

}  // namespace shardkeep
