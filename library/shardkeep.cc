// The library's save, load and list. Each converts its arguments and calls the core's entry point.
#include "shardkeep/shardkeep.h"

#include "collective.h"
#include "describe.h"
#include "errors.h"
#include "load/tensor_target.h"
#include "member.h"
#include "save/save.h"
#include "store/directory_store.h"

namespace shardkeep {
namespace {

/// A run's root stands for its latest step.
constexpr CheckpointChoice kLatest{.step = StepChoice{}};

/// Throws unless `path` can name a directory on this machine.
void require_local(const std::string& path) {
  if (path.empty()) fail(ErrorCode::Usage, "the path is empty");
  if (path.find('\0') != std::string::npos) fail(ErrorCode::Usage, "the path has a null character");
  if (path.front() == '~') {
    fail(ErrorCode::Usage, "only a shell expands ~; spell the directory out");
  }
  if (const auto end = path.find("://"); end != std::string::npos && path.find('/') > end) {
    fail(ErrorCode::Usage,
         "only the Python package reaches URLs; mount the bucket, and pass that directory");
  }
}

/// Collective::run(), but a failure comes out as the core's Error.
Report run_session(const char* verb, const std::filesystem::path& path, const Rank& rank,
                   const Options& options, const Collective::Work& work) {
  use_library_advice();
  std::error_code ignored;  // the Store names what is wrong with the place
  const std::filesystem::path absolute = std::filesystem::absolute(path, ignored);
  std::string root = std::filesystem::weakly_canonical(absolute, ignored);
  if (root.empty()) root = absolute;
  while (root.size() > 1 && root.back() == '/') root.pop_back();

  std::unique_ptr<Store> store;  // outlives the session, which may take back a failed save
  Session session(Collective::group_of(rank),
                  {.verb = verb, .typed_path = path, .resolved_path = root},
                  Collective::session_options(options));
  const Totals totals = session.run([&] {
    if (options.timeout.count() <= 0) fail(ErrorCode::Usage, "the timeout must be positive");
    if (options.memory <= 0) {
      fail(ErrorCode::Usage, "the memory must be a positive number of bytes");
    }
    require_local(path);
    store = make_directory_store(root);
    work(session, *store);
  });
  return {.bytes = totals.bytes, .warnings = session.take_warnings()};
}

/// Collective::run() for a call that reads. It chooses again if a run deletes the chosen step.
Report run_reading(const char* verb, const std::filesystem::path& path, const Rank& rank,
                   const Options& options, const Collective::Work& work) {
  Report report;
  try {
    retry_if_step_deleted([&] { report = run_session(verb, path, rank, options, work); });
  } catch (const Error& error) {
    throw to_public(error);
  }
  return report;
}

/// A caller may load any of the saved tensors. TensorTarget refuses those that were not saved.
LoadOptions load_options(const Options& options) {
  return {.match = {.ignores_missing = true,
                    .ignores_unexpected = true,
                    .cast = options.cast,
                    .from_rank = options.from_rank},
          .memory = options.memory};
}

}  // namespace

Group& Collective::group_of(const Rank& rank) { return *rank.member_->group; }

std::shared_ptr<PlanCache> Collective::plans_of(const Rank& rank) { return rank.member_->plans; }

SessionOptions Collective::session_options(const Options& options) {
  if (options.timeout.count() <= 0) return {};
  return {.timeout = std::min<std::chrono::milliseconds>(options.timeout, std::chrono::years(3))};
}

Report Collective::run(const char* verb, const std::filesystem::path& path, const Rank& rank,
                       const Options& options, const Work& work) {
  try {
    return run_session(verb, path, rank, options, work);
  } catch (const Error& error) {
    throw to_public(error);
  }
}

std::int64_t fill_tensors(Session& session, Store& store, ResolvedCheckpoint found,
                          const Tensors& into, const Options& options) {
  const State state = state_of(into, /*for_load=*/true);
  TensorTarget target(state);
  Checkpoint checkpoint(store, std::move(found));
  return load(session, checkpoint, load_options(options), target).unverified_bytes;
}

Report save(const std::filesystem::path& path, const Tensors& tensors, const Rank& rank,
            const Options& options) {
  return Collective::run("save", path, rank, options, [&](Session& session, Store& store) {
    const State state = state_of(tensors, /*for_load=*/false);
    Save(session, store, state, /*stager=*/nullptr,
         {.memory = options.memory, .plans = Collective::plans_of(rank)})
        .write_and_commit();
  });
}

Report load(const std::filesystem::path& path, const Tensors& into, const Rank& rank,
            const Options& options) {
  std::int64_t unverified = 0;
  Report report = run_reading("load", path, rank, options, [&](Session& session, Store& store) {
    const State state = state_of(into, /*for_load=*/true);
    TensorTarget target(state);
    unverified = load(session, store, kLatest, load_options(options), target).unverified_bytes;
  });
  report.unverified_bytes = unverified;
  return report;
}

Tensors list(const std::filesystem::path& path, const Rank& rank, const Options& options) {
  Tensors tensors;
  run_reading("list", path, rank, options, [&](Session& session, Store& store) {
    const Manifest manifest = resolve_path(session, store, kLatest).manifest;
    for (int number = 0; number < std::ssize(manifest.nodes); ++number) {
      const Node& node = manifest.nodes[number];
      if (node.kind != NodeKind::Tensor) continue;
      tensors.try_emplace(dotted_name(manifest.nodes, number),
                          Tensor{.dtype = std::string(manifest.arrays[node.array].dtype->name),
                                 .shape = manifest.layout_of(node.array).shape});
    }
  });
  return tensors;
}

}  // namespace shardkeep
