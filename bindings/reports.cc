#include "reports.h"

#include <cmath>

#include "manifest/file_names.h"

namespace shardkeep::bindings {
namespace {

/// Anything that can be a value in a record.
// NOLINTBEGIN(misc-explicit-constructor): to convert is all that it is for
struct Field {
  Field(nb::object made) : object(std::move(made)) {}
  Field(const std::string& text) : object(to_text(text)) {}
  Field(const std::vector<std::string>& texts) : object(to_texts(texts)) {}
  Field(const Dims& numbers) : object(nb::cast(numbers)) {}
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Field(Number number) : object(nb::cast(number)) {}
  template <typename T>
  Field(const std::optional<T>& maybe) : object(maybe ? Field(*maybe).object : nb::none()) {}
  /// For each axis, where it starts and ends.
  Field(const Box& box) : object(nb::list()) {
    for (std::size_t axis = 0; axis < box.axes(); ++axis) {
      nb::borrow<nb::list>(object).append(Dims{box.offsets[axis], box.end(axis)});
    }
  }

  nb::object object;
};
// NOLINTEND(misc-explicit-constructor)

nb::object record(std::initializer_list<std::pair<const char*, Field>> fields) {
  const nb::dict made;
  for (const auto& [name, field] : fields) made[name] = field.object;
  return nb::borrow(made);
}

nb::object each(const auto& items, auto describe) {
  nb::list list;
  for (const auto& item : items) list.append(describe(item));
  return list;
}

Field only_if(bool is_there, const Field& field) { return is_there ? field.object : nb::none(); }
Field unless_empty(const std::string& text) { return only_if(!text.empty(), text); }

/// `names` are in the enum's order.
Field word(auto value, std::initializer_list<const char*> names) {
  return std::string(std::span(names)[static_cast<std::size_t>(value)]);
}

Field format_name(Format format) {
  return word(format, {"shardkeep", "dcp", "torch", "safetensors"});
}

/// Seconds since 1970.
Field time_of(const std::string& id) {
  if (id.empty()) return nb::object(nb::none());
  return std::chrono::duration<double>(time_of_save(id)).count();
}

nb::object describe_statistics(const std::optional<Statistics>& found) {
  if (!found) return nb::none();
  const bool has_any = found->count > 0;
  return record({{"min", only_if(has_any, found->least)},
                 {"max", only_if(has_any, found->most)},
                 {"mean", only_if(has_any, found->mean)},
                 {"std", only_if(has_any, std::sqrt(std::max(found->squares, 0.0) /
                                                    static_cast<double>(found->count)))},
                 {"nan", found->nans},
                 {"inf", found->infinities}});
}

nb::object describe_shard(const Inspection::Shard& shard) {
  return record({{"range", shard.box},
                 {"rank", only_if(shard.writer != kNone, shard.writer)},
                 {"holders", only_if(shard.holders > 0, shard.holders)},
                 {"file", shard.file}});
}

nb::object describe_entry(const Inspection::Entry& entry) {
  const bool is_tensor = entry.dtype != nullptr;
  return record({{"key", entry.name},
                 {"path", entry.path},
                 {"dtype", only_if(is_tensor, entry.dtype_name)},
                 {"shape", only_if(is_tensor, entry.shape)},
                 {"bytes", only_if(is_tensor && entry.bytes, entry.bytes.value_or(0))},
                 {"pieces", entry.pieces},
                 {"tied_to", unless_empty(entry.tied_to)},
                 {"value", entry.value},
                 {"first_elements", entry.first_elements},
                 {"statistics", describe_statistics(entry.statistics)},
                 {"remark", unless_empty(entry.remark)},
                 {"shards", each(entry.shards, describe_shard)}});
}

}  // namespace

nb::object report(const Inspection& found) {
  const bool is_own = found.format == Format::Native;
  const StepLabel label = found.label.value_or(StepLabel{});
  return record({{"ok", !found.is_damaged},
                 {"format", format_name(found.format)},
                 {"saved_at", time_of(found.id)},
                 {"ranks", only_if(is_own, found.world_size)},
                 {"copies", found.copies},
                 {"step", only_if(found.label.has_value(), label.step)},
                 {"metric", label.metric},
                 {"absent_files", found.absent_files},
                 {"entries", each(found.entries, describe_entry)},
                 {"writers", each(found.writers, [](const Inspection::Writer& writer) {
                    return record({{"rank", only_if(writer.rank != kNone, writer.rank)},
                                   {"file", unless_empty(writer.file)},
                                   {"files", writer.files},
                                   {"bytes", writer.bytes}});
                  })}});
}

nb::object report(const RunListing& run) {
  const auto describe = [](const RunListing::Entry& one) {
    const std::chrono::duration<double> saved_at = std::chrono::microseconds(one.step.time);
    return record({{"step", one.step.number},
                   {"directory", one.directory},
                   {"state", std::string(one.step.state())},
                   {"pinned", one.step.is_pinned},
                   {"metric", one.step.metric},
                   {"saved_at", only_if(one.step.time > 0, saved_at.count())},
                   {"bytes", only_if(one.bytes > 0, one.bytes)}});
  };
  return record(
      {{"steps", each(run.entries, describe)}, {"latest", run.latest}, {"best", run.best}});
}

nb::object report(const Verification& found) {
  return record(
      {{"ok", found.problems.empty()},
       {"format",
        only_if(found.format.has_value(), format_name(found.format.value_or(Format::Native)))},
       {"keys", found.keys},
       {"files", found.files},
       {"checked_bytes", found.checked_bytes},
       {"unchecked_bytes", found.unchecked_bytes},
       {"problems", each(found.problems,
                         [](const Verification::Problem& one) {
                           return record({{"kind", word(one.kind, {"damaged", "missing", "gap",
                                                                   "overlap", "not_finite"})},
                                          {"key", one.key},
                                          {"range", one.where},
                                          {"file", unless_empty(one.file)},
                                          {"what", one.what}});
                         })},
       {"also_checked", found.also_checked},
       {"advice", found.advice},
       {"unverifiable", found.unverifiable}});
}

nb::object report(const Comparison& found) {
  const auto describe = [](const Comparison::Difference& one) {
    const bool has_elements = one.discrepancy.elements > 0;
    const bool has_numbers =
        has_elements && (one.discrepancy.largest > 0 || !one.discrepancy.where.empty());
    return record({{"key", one.name},
                   {"kind", word(one.kind, {"only_in_a", "only_in_b", "shape", "dtype", "elements",
                                            "value", "not_comparable"})},
                   {"a", unless_empty(one.a)},
                   {"b", unless_empty(one.b)},
                   {"differing", only_if(has_elements, one.discrepancy.elements)},
                   {"elements", only_if(has_elements, one.elements)},
                   {"largest", only_if(has_numbers, one.discrepancy.largest)},
                   {"at", only_if(has_numbers, one.discrepancy.where)}});
  };
  return record({{"ok", found.differences.empty()},
                 {"shared_keys", found.shared},
                 {"largest", found.largest},
                 {"largest_in", only_if(found.largest > 0, found.largest_in)},
                 {"differences", each(found.differences, describe)},
                 {"notes", found.notes}});
}

nb::object report(const Conversion& done) {
  return record({{"files", done.files},
                 {"tensors", done.tensors},
                 {"bytes", done.bytes},
                 {"unchecked_because", unless_empty(done.unchecked_because)},
                 {"warnings", done.warnings}});
}

nb::object report(const std::vector<Leftover>& leftovers) {
  return each(leftovers, [](const Leftover& one) {
    return record({{"path", one.path},
                   {"bytes", one.bytes},
                   {"what", one.what},
                   {"spared", unless_empty(one.why_spared)}});
  });
}

nb::object report(const Repair& done) {
  return record({{"ok", done.lost.empty()},
                 {"written", each(done.actions,
                                  [](const Repair::Action& one) {
                                    return record(
                                        {{"file", one.file}, {"from", unless_empty(one.source)}});
                                  })},
                 {"lost", each(done.lost, [](const auto& one) {
                    return record({{"file", one.first}, {"holds", one.second}});
                  })}});
}

nb::object report(const std::vector<Finding>& findings) {
  return each(findings, [](const Finding& one) {
    return record({{"level", word(one.level, {"fine", "warning", "problem"})},
                   {"topic", one.topic},
                   {"text", one.text},
                   {"remedy", unless_empty(one.remedy)}});
  });
}

}  // namespace shardkeep::bindings
