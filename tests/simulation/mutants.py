"""Faults that the simulation must catch. scripts/mutate plants them in the core, one at a time.

An edit names its place by the code alone, so comments and line breaks may change freely. The lint
stage checks that each edit still has exactly one place.
"""

from typing import NamedTuple


class Edit(NamedTuple):
    """Replaces `old` in a file of core/. An "@" in `new` stands for the old code."""

    file: str
    old: str
    new: str


class Mutant(NamedTuple):
    name: str
    fault: str
    edits: list[Edit]


MUTANTS = [
    Mutant(
        "abandoned-step-counts",
        "Abandoned steps count for retention.",
        [
            Edit(
                "manager/retention.cc",
                old="if (step.is_counted()) counted.push_back(&step);",
                new="if (step.kind == Step::Kind::Managed) counted.push_back(&step);",
            ),
        ],
    ),
    Mutant(
        "abandoned-step-resumed",
        "A restart takes the highest step, abandoned or not.",
        [
            Edit(
                "manager/history.cc",
                old="if (step.is_live()) numbers.push_back(step.number);",
                new="if (step.is_listed()) numbers.push_back(step.number);",
            ),
        ],
    ),
    Mutant(
        "commit-before-copies",
        "Rank 0 commits without waiting for the second copies.",
        [
            Edit(
                "save/save.cc",
                old="// as in verify() session_->barrier();",
                new="",
            ),
        ],
    ),
    Mutant(
        "commit-before-data",
        "The manifest is written first, and the data files are synced after it.",
        [
            Edit(
                "save/commit.cc",
                old="namespace shardkeep {",
                new="#include <map>\n"
                "@\n"
                "extern std::multimap<std::string, std::unique_ptr<FileWriter>>& unclosed;",
            ),
            Edit(
                "save/commit.cc",
                old="owns_directory = publish(session, store, commit);",
                new="@ while (auto file = unclosed.extract(concat(commit.manifest.id, &store)))"
                " file.mapped()->close();",
            ),
            Edit(
                "formats/native/data_file.cc",
                old="namespace shardkeep {",
                new="#include <map>\n"
                "@\n"
                "auto& unclosed = *new std::multimap<std::string, std::unique_ptr<FileWriter>>;",
            ),
            Edit(
                "formats/native/data_file.cc",
                old="file_->close(); require_kept(*store_, data_file_name(manifest_->id, "
                "written_.number), written_.size);",
                new="unclosed.emplace(concat(manifest_->id, store_), std::move(file_));",
            ),
        ],
    ),
    Mutant(
        "copy-of-deleted-file",
        "Second copies are planned although a file is gone.",
        [
            Edit(
                "save/second_copy.cc", old="require_every_file(store, manifest, locations);", new=""
            ),
        ],
    ),
    Mutant(
        "crossed-indexes",
        "Another job's .metadata is taken for a short write.",
        [
            Edit(
                "save/commit.cc",
                old="error.code() != ErrorCode::ShortWrite",
                new="true",
            ),
        ],
    ),
    Mutant(
        "damaged-step-deleted",
        "Retention takes a damaged step for a leftover.",
        [
            Edit(
                "manager/retention.cc",
                old="step.kind == Step::Kind::Unfinished && step.has_own_leftovers",
                new="step.kind <= Step::Kind::Damaged",
            ),
        ],
    ),
    Mutant(
        "delete-after-commit",
        "A save that fails takes its data back even if it may have committed.",
        [
            Edit(
                "communication/session.cc",
                old="if (undo_ && (!commit_allowed_ || failure.rules_out_commit)) {",
                new="if (undo_) {",
            ),
        ],
    ),
    Mutant(
        "delete-before-commit",
        "The old checkpoint is deleted just before the new manifest is written.",
        [
            Edit(
                "save/commit.cc",
                old="session.allow_commit();",
                new="@ remove_earlier(store, list_checkpoint(store), commit);",
            ),
        ],
    ),
    Mutant(
        "drop-duplicate-shards",
        "A rank that holds one shard twice takes each for the duplicate of the other,"
        " and writes neither.",
        [
            Edit(
                "save/write_tasks.cc",
                old="if (shard_for(source, fingerprints, view.box, replica.index) != shard) "
                "continue;",
                new="if (std::ranges::count(source.shards, view.box, &View::box) > 1) continue;",
            ),
        ],
    ),
    Mutant(
        "drop-duplicate-shards-unproved",
        "As drop-duplicate-shards, and without the proof before the commit that "
        "refuses such a save.",
        [
            Edit(
                "save/write_tasks.cc",
                old="if (shard_for(source, fingerprints, view.box, replica.index) != shard) "
                "continue;",
                new="if (std::ranges::count(source.shards, view.box, &View::box) > 1) continue;",
            ),
            Edit(
                "save/plan/coverage_check.cc",
                old="return reported == expected;",
                new="return true;",
            ),
            Edit(
                "save/plan/coverage_check.cc",
                old="if (!placed.empty() && file.items_crc != crc_of(placed.at(file.number))) {",
                new="if (false) {",
            ),
        ],
    ),
    Mutant(
        "half-deleted-target",
        "The run goes back to a half-deleted step without making it whole.",
        [
            Edit(
                "manager/run_writer.cc",
                old="if (!id.empty()) finish_commit(session, directory, id, run_.is_owner());",
                new="",
            ),
        ],
    ),
    Mutant(
        "half-pruned-step",
        "The removal of a manifest is not synced before its data goes.",
        [
            Edit(
                "save/commit.cc",
                old='store.remove(manifest_name(id)); store.sync("");',
                new="store.remove(manifest_name(id));",
            ),
        ],
    ),
    Mutant(
        "hidden-successor",
        "A reader looks for the save that overtook it in the listing alone.",
        [
            Edit(
                "directory/contents.cc",
                old="return DcpIndexes::read(store, listing).save_id > id || "
                "find_newest_manifest(store, listing, id);",
                new="return find_newest_manifest(store, listing, id).has_value();",
            ),
        ],
    ),
    Mutant(
        "id-below-rollback",
        "A step's id ignores those of the run's other steps and notes.",
        [
            Edit(
                "manager/run_root.cc",
                old="std::string highest = std::max(highest_id(),",
                new="std::string highest = std::max(std::string(),",
            ),
        ],
    ),
    Mutant(
        "id-by-clock",
        "A save's id ignores those that are listed.",
        [
            Edit("save/open_directory.cc", old="make_save_id(highest,", new='make_save_id("",'),
        ],
    ),
    Mutant(
        "invalid-manifest-passed-over",
        "A step with an invalid manifest is taken for an unfinished one.",
        [
            Edit(
                "manager/step_directory.cc",
                old="if (!invalid.empty()) return step_saved_as(number, Step::Kind::Damaged, "
                "invalid, listing);",
                new="if (!invalid.empty()) return step_saved_as(number, Step::Kind::Unfinished, "
                '"", listing);',
            ),
        ],
    ),
    Mutant(
        "no-deadline",
        "Waits never time out.",
        [
            Edit(
                "communication/deadline.cc",
                old="if (has_passed()) throw error(circumstance);",
                new="",
            ),
        ],
    ),
    Mutant(
        "no-directory-fsync",
        "A new file's directory is not synced.",
        [
            Edit(
                "store/directory_store.cc", old="store_->files_->sync(path_.parent_path());", new=""
            ),
        ],
    ),
    Mutant(
        "no-file-fsync",
        "A file is closed without fsync.",
        [
            Edit(
                "store/posix_writer.cc",
                old='if (::fsync(file_.get()) != 0) fail_to("sync", file_.path());',
                new="",
            ),
        ],
    ),
    Mutant(
        "no-rename-fsync",
        "The rename of .metadata is not synced.",
        [
            Edit(
                "store/directory_store.cc",
                old="files_->sync(path.parent_path()); return true;",
                new="return true;",
            ),
        ],
    ),
    Mutant(
        "no-room-for-save",
        "A save does not clear away what a killed one has left in its directory.",
        [
            Edit(
                "save/open_directory.cc",
                old="reclaim_room(session, store, plan.reclaim, commit.is_leader, plan.id);",
                new="",
            ),
        ],
    ),
    Mutant(
        "no-room-for-step",
        "A manager's save does not clear away what a killed one has left.",
        [
            Edit(
                "manager/run_writer.cc",
                old="if (!root.traits().is_bucket) make_room(session, root, step);",
                new="",
            ),
        ],
    ),
    Mutant(
        "note-is-optional",
        "A save goes ahead although it could not write its note.",
        [
            Edit(
                "manager/run_root.cc",
                old="write_note(root, Note{.kind = Note::Kind::Saving, .step = step, .id = "
                "id}.name());",
                new="succeeds([&] { @ });",
            ),
        ],
    ),
    Mutant(
        "note-removed-too-soon",
        "The note of a deletion is removed before the deletion is durable.",
        [
            Edit(
                "manager/run_root.cc",
                old="sync_deletions(root, style_, removal.removed);",
                new="",
            ),
        ],
    ),
    Mutant(
        "overtaken-evaluator",
        "An evaluator takes a step that retention has deleted for a damaged one.",
        [
            Edit(
                "manager/manager_restore.cc",
                old="if (same == nullptr ||",
                new="if (same == nullptr) return LoadResult::Damaged; if (",
            ),
        ],
    ),
    Mutant(
        "overtaken-peer",
        "The zeros that a peer sends for a deleted file are reported as damage.",
        [
            Edit(
                "load/checkpoint.cc",
                old="ErrorCode::Damaged && locations_.has_spares()",
                new="ErrorCode::Damaged && false",
            ),
        ],
    ),
    Mutant(
        "pin-ignored",
        "Retention deletes pinned steps.",
        [
            Edit(
                "manager/retention.cc",
                old="|| step->is_pinned",
                new="",
            ),
            Edit(
                "manager/run_root.cc",
                old="contains(pinned, step.number)",
                new="false",
            ),
        ],
    ),
    Mutant(
        "pin-too-late",
        "A pin is reported to hold although a deletion has begun.",
        [
            Edit(
                "manager/run_writer.cc",
                old="holds && !has_been_replaced(session, root, *run_.history().find(step))",
                new="holds || true",
            ),
        ],
    ),
    Mutant(
        "preemption-too-late",
        "A rank whose step the others have passed does not ask them to stop at a later one.",
        [
            Edit(
                "manager/turn_agreement.cc",
                old="std::max(one.first, other.first)",
                new="std::min(one.first, other.first)",
            ),
        ],
    ),
    Mutant(
        "preemption-unheld",
        "A rank's loop goes on while the ranks agree on a step.",
        [Edit("manager/turn_agreement.cc", old="is_held_ = true;", new="")],
    ),
    Mutant(
        "preemption-unshared",
        "A rank stops for a preemption without telling the others.",
        [
            Edit(
                "manager/schedule.cc",
                old="agreement_->take_turn(wants_stop, poll)",
                new="wants_stop ? Decision::SaveAndStop : Decision::Skip",
            ),
        ],
    ),
    Mutant(
        "prune-before-commit",
        "A manager makes room before it writes the new step.",
        [
            Edit(
                "manager/run_writer.cc",
                old="attempted_.insert(step);",
                new="run_.remove(session, root, [&] {\n"
                "  auto listed = run_.history().listed();\n"
                "  listed.resize(std::ssize(listed) < retention_.last || listed.empty() ? 0 : 1);\n"
                "  return listed;\n"
                "}); @",
            ),
        ],
    ),
    Mutant(
        "reclaim-of-running-save",
        "The data of an unfinished save is cleared away, and that save can still commit.",
        [
            Edit(
                "save/reclaim.cc",
                old="const Ids dead = rule_out_commits(session, store, ids, is_leader);",
                new="const Ids& dead = ids;",
            ),
        ],
    ),
    Mutant(
        "rollback-not-recorded",
        "A rollback leaves no note, so it lasts only once a lower step is saved.",
        [
            Edit(
                "manager/run_writer.cc",
                old="add(Note::Kind::Rollback, rollback_->target, "
                "std::max(rollback_->target.number + 1, listed.empty() ? 0 : listed.back()));",
                new="",
            ),
        ],
    ),
    Mutant(
        "rollback-waits-for-save",
        "A rollback is recorded only with the next save.",
        [
            Edit(
                "manager/manager.cc",
                old="if (has_restored_ && writer_.remember_training(step)) {",
                new="if (has_restored_ && writer_.remember_training(step) && false) {",
            ),
        ],
    ),
    Mutant(
        "save-not-noted",
        "A save leaves no note, so nothing proves that its leftovers may be cleared away.",
        [
            Edit(
                "manager/run_root.cc",
                old="write_note(root, Note{.kind = Note::Kind::Saving, .step = step, .id = "
                "id}.name());",
                new="",
            ),
        ],
    ),
    Mutant(
        "snapshot-not-used",
        "A background save writes from the live state.",
        [
            Edit(
                "save/snapshot.cc",
                old="View copy = View::packed(piece, *array.dtype, target);",
                new="View copy = array.shards[shard];",
            ),
        ],
    ),
    Mutant(
        "stale-index",
        "A step is saved again while the index still has its earlier save.",
        [
            Edit(
                "manager/run_writer.cc",
                old="run_.prepare_to_change(root, step, session.clock());",
                new="",
            ),
        ],
    ),
    Mutant(
        "unsealed-transfer",
        "What another rank has read is taken without a look at its checksum.",
        [
            Edit(
                "transfer/read_pipeline.cc",
                old="const Bytes bytes = unseal(message);",
                new="const Bytes bytes = message.data();",
            ),
        ],
    ),
    Mutant(
        "unsent-cell",
        "A cell is read only as far as its reader wants it.",
        [
            Edit(
                "transfer/shared_plan.cc",
                old="all_wants.insert(all_wants.end(), wants.begin(), wants.end());",
                new="if ((list.members & self) != 0) @",
            ),
        ],
    ),
    Mutant(
        "unspoken-message",
        "A rank relies on its host's speaker without hearing that its message was posted.",
        [
            Edit(
                "communication/combined_route.cc",
                old="if (!fits) return false;",
                new="if (fits) return true;",
            ),
        ],
    ),
    Mutant(
        "unsynced-indexed-step",
        "The index lists a step whose commit a power cut can still undo.",
        [
            Edit(
                "manager/step_index.cc",
                old="step.record.has_dcp_index && !step.record.has_leftovers &&",
                new="!step.record.has_leftovers &&",
            ),
        ],
    ),
    Mutant(
        "unsynced-parent",
        "Directories above the checkpoint are synced only by whoever creates them.",
        [
            Edit(
                "save/open_directory.cc",
                old="if (found.highest_id.empty()) store.sync_ancestors();",
                new="",
            ),
        ],
    ),
    Mutant(
        "unsynced-pinned-step",
        "A step is pinned although a power cut can still undo its commit.",
        [
            Edit(
                "manager/run_writer.cc",
                old="sync_commit(session, root, found);",
                new="(void)found;",
            )
        ],
    ),
    Mutant(
        "vanished-directory",
        "A directory that was there and is gone is taken for a file.",
        [
            Edit(
                "store/directory_store.cc",
                old="if (!is_gone || attempt == limits::kAttemptsInRace) "
                "fail_for_file(path.string());",
                new="fail_for_file(path.string());",
            ),
        ],
    ),
]
