// Parses JSON within the limits, and turns it into pickled values.
#include "formats/orbax/json.h"

#include <cmath>

#include "base/error.h"
#include "formats/file_kind.h"
#include "formats/json_bounds.h"
#include "formats/torch/pickle_writer.h"

namespace shardkeep {
namespace {

void write_json(const OrbaxJson& json, PickleWriter& pickle) {
  if (json.is_object()) {
    pickle.dict([&] {
      for (const auto& [key, value] : json.items()) {
        pickle.string(key);
        write_json(value, pickle);
      }
    });
  } else if (json.is_array()) {
    pickle.list([&] {
      for (const OrbaxJson& item : json) write_json(item, pickle);
    });
  } else if (json.is_string()) {
    pickle.string(json.get_ref<const std::string&>());
  } else if (json.is_boolean()) {
    pickle.boolean(json.get<bool>());
  } else if (json.is_number_unsigned()) {
    pickle.unsigned_integer(json.get<std::uint64_t>());
  } else if (json.is_number_integer()) {
    pickle.integer(json.get<std::int64_t>());
  } else if (json.is_number_float()) {
    // The parser rounds a whole number beyond 64 bits, such as a generator's state, to a float.
    constexpr double kLeastRounded = 0x1p63;
    if (std::abs(json.get<double>()) >= kLeastRounded)
      fail(ErrorCode::Unsupported, "it has a number that may be an integer beyond 64 bits");
    pickle.real(json.get<double>());
  } else {
    pickle.none();
  }
}

}  // namespace

void read_json(const std::string& text, const std::function<void(const OrbaxJson&)>& read) {
  require_no_lfs_pointer(text);
  try {
    read(OrbaxJson::parse(bounded_json(text)));
  } catch (const OrbaxJson::parse_error&) {
    fail_damaged("it is no JSON, so it is truncated or damaged");
  } catch (const OrbaxJson::exception&) {
    fail_damaged("it is damaged: its JSON lacks a field, or has a wrong one");
  }
}

std::string pickle_json(const OrbaxJson& json) {
  PickleWriter pickle;
  write_json(json, pickle);
  return pickle.finish();
}

}  // namespace shardkeep
