#include "manager/xla_marker.h"

#include <ctime>
#include <mutex>

#include "formats/torch/pickle.h"
#include "formats/torch/pickle_writer.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

/// The length of a pickled datetime's state.
constexpr std::size_t kTimeBytes = 10;

/// Guards the C library's record of the time zone, which each conversion may write anew. glibc has
/// a lock of its own, but ThreadSanitizer cannot see that one.
std::mutex time_zone_mutex;

}  // namespace

XlaMarker XlaMarker::at(std::int64_t step, std::chrono::microseconds unix_time) {
  const std::time_t seconds = unix_time / std::chrono::seconds(1);
  const auto rest = static_cast<int>((unix_time % std::chrono::seconds(1)).count());
  std::tm local{};
  const std::scoped_lock lock(time_zone_mutex);
  ::localtime_r(&seconds, &local);
  const int year = local.tm_year + 1900;
  XlaMarker marker{step, ""};
  for (const int byte : {year / 256, year, local.tm_mon + 1, local.tm_mday, local.tm_hour,
                         local.tm_min, local.tm_sec, rest / 65536, rest / 256, rest}) {
    marker.time += static_cast<char>(byte);
  }
  return marker;
}

std::chrono::microseconds XlaMarker::unix_time(std::chrono::microseconds time_of_id) const {
  const auto byte = [&](std::size_t i) -> int { return static_cast<std::uint8_t>(time.at(i)); };
  std::tm local{};
  local.tm_year = (byte(0) * 256) + byte(1) - 1900;
  local.tm_mon = (byte(2) % 128) - 1;  // the top bit is Python's "fold"
  local.tm_mday = byte(3);
  local.tm_hour = byte(4);
  local.tm_min = byte(5);
  local.tm_sec = byte(6);
  local.tm_isdst = -1;
  const std::scoped_lock lock(time_zone_mutex);
  const auto written = std::chrono::seconds(std::mktime(&local)) +
                       std::chrono::microseconds((byte(7) * 65536) + (byte(8) * 256) + byte(9));
  // Every time zone is a whole number of quarter hours from another.
  const bool is_from_id =
      time_of_id.count() != 0 && ((written - time_of_id) % std::chrono::minutes(15)).count() == 0;
  return is_from_id ? time_of_id : written;
}

std::optional<XlaMarker> XlaMarker::decode(std::string_view bytes) {
  std::optional<XlaMarker> marker;
  succeeds([&] {
    const Pickle pickle(bytes);
    const std::string_view time = pickle.root().field("ts").argument(0).source;
    if (time.size() < kTimeBytes) return;
    marker = {pickle.root().field("step").integer(),
              std::string(time.substr(time.size() - kTimeBytes))};
  });
  return marker;
}

std::string XlaMarker::encode() const {
  PickleWriter out;
  out.global("torch_xla.experimental.distributed_checkpoint.manager", "_CheckpointMetadata");
  out.instance([&] {
    out.dict([&] {
      out.string("step");
      out.integer(step);
      out.string("ts");
      out.global("datetime", "datetime");
      out.call([&] { out.short_bytes(time); });
    });
  });
  return out.finish();
}

std::optional<XlaMarker> XlaMarker::read(Store& directory) {
  return decode(read_file(directory, kName, limits::kBlockBytes).value_or(""));
}

void XlaMarker::write(Store& directory, std::int64_t step, const std::string& id, Clock& clock) {
  directory.replace(kName, scratch_name(redraw_save_id(id, clock.random())),
                    bytes_of(at(step, time_of_save(id)).encode()));
}

}  // namespace shardkeep
