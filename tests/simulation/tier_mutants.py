"""Faults in the reuse of files and in the local tier. mutants.py describes the form."""

from mutants import Edit, Mutant

MUTANTS = [
    Mutant(
        "changed-tensor-reused",
        "A stable file is reused whatever its tensors hold.",
        [
            Edit(
                "save/stable_files.cc",
                old="summary.put(std::pair(id, bytes));",
                new="summary.put(std::pair(id, bytes.bytes));",
            ),
        ],
    ),
    Mutant(
        "claim-ignored",
        "A local directory counts although the run has gone on without it.",
        [
            Edit(
                "manager/tiers/tier_marks.cc",
                old="if (std::ranges::none_of(claims, is_current)) cleared = "
                "clear_local_directory(local);",
                new="if (claims.size() > 1000) cleared = clear_local_directory(local);",
            ),
        ],
    ),
    Mutant(
        "copy-unchecked",
        "A drain does not check the files that it copies.",
        [
            Edit(
                "transfer/whole_file.cc",
                old="if (!stream_file(session, *source, copy.expected, part_bytes, "
                "[&](Bytes part) { target->append(part); })) {",
                new="stream_file(session, *source, copy.expected, part_bytes, [&](Bytes "
                "part) { target->append(part); }); if (part_bytes == 0) {",
            ),
        ],
    ),
    Mutant(
        "drain-commits-early",
        "A drain commits without waiting for the other ranks' files.",
        [
            Edit(
                "save/copy_checkpoint.cc",
                old="session.barrier(); if (session.rank() == 0) pending.manifest.text",
                new="if (session.rank() == 0) pending.manifest.text",
            ),
        ],
    ),
    Mutant(
        "drain-failure-unseen",
        "drain() returns although the root lacks the step.",
        [
            Edit(
                "manager/manager_tiers.cc",
                old="if (!is_missing()) { if (unseen) throw Error(*unseen);",
                new="if (is_missing() || !is_missing()) {",
            ),
        ],
    ),
    Mutant(
        "drain-untagged",
        "A manager takes its own drains for another job's, and deletes its local steps.",
        [
            Edit(
                "manager/run_root.cc",
                old="origin ? origin->tag : session.clock().random()",
                new="session.clock().random()",
            ),
        ],
    ),
    Mutant(
        "drained-step-pruned",
        "The local tier deletes a step that the root must get.",
        [
            Edit(
                "manager/run_writer.cc",
                old="if (drain_queue_ != nullptr) drain_queue_->spare_needed(expired);",
                new="",
            ),
        ],
    ),
    Mutant(
        "link-unsynced",
        "A hard link is not synced.",
        [
            Edit(
                "store/directory_store.cc",
                old="files_->sync(root_ / to); // for the inode's count of links "
                "files_->sync((root_ / to).parent_path());",
                new="",
            ),
        ],
    ),
    Mutant(
        "lost-step-counts",
        "A local step counts although a lost host had some of its files.",
        [
            Edit(
                "manager/tiers/tier_history.cc",
                old="&& !beyond.unusable.contains(step.record.id)",
                new="",
            ),
        ],
    ),
    Mutant(
        "lost-step-mistaken",
        "A new step counts as lost, because its id has the same number as a lost step's.",
        [
            Edit(
                "manager/tiers/tier_history.cc",
                old="beyond.unusable.contains(step.record.id)",
                new="std::ranges::any_of(beyond.unusable, [&](const std::string& id) { "
                "return id.starts_with(step.record.id.substr(0, 18)); })",
            ),
        ],
    ),
    Mutant(
        "one-inode",
        "Every step links the file of the one before.",
        [
            Edit(
                "save/file_reuse.cc",
                old="ruled_out.insert(file.origin); }",
                new="static_cast<void>(file); }",
            ),
        ],
    ),
    Mutant(
        "replaced-object-copied",
        "A bucket's object is copied although it has been replaced.",
        [
            Edit(
                "save/file_reuse.cc",
                old="root_->version_of(source.name) == source.version",
                new="!root_->version_of(source.name).empty()",
            ),
        ],
    ),
    Mutant(
        "rollback-not-drained",
        "The root never hears of a rollback.",
        [
            Edit(
                "manager/tiers/drainer.cc",
                old="if (!rollbacks.empty()) writer_.adopt_notes(session, *root, rollbacks);",
                new="",
            ),
        ],
    ),
    Mutant(
        "rotten-file-linked",
        "An earlier step's file is linked without being read.",
        [
            Edit(
                "transfer/whole_file.cc",
                old="return stream_file(session, *store.open(name), expected,",
                new="return expected.bytes > 0 || stream_file(session, *store.open(name), "
                "expected,",
            ),
        ],
    ),
    Mutant(
        "save-waits-for-root",
        "A save to the local tier waits for the drain before it.",
        [
            Edit(
                "manager/manager.cc",
                old="if (is_for_root) drainer_->queue().request(step);",
                new="drainer_->use_root(session, [](Store&, RunWriter&) {}); @",
            ),
        ],
    ),
    Mutant(
        "outage-blamed-on-rank",
        "A rank that is stuck on the root gives up after those that wait for it.",
        [Edit("communication/deadline.cc", old="own_end_ - clock_->now()", new="remaining()")],
    ),
    Mutant(
        "stop-before-drain",
        "A preemption ends before its step is drained.",
        [
            Edit(
                "manager/manager.cc",
                old="if (drainer_) drain_now(step); schedule_.note_stop();",
                new="schedule_.note_stop();",
            ),
        ],
    ),
]
