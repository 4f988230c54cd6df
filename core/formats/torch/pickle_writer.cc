// Chooses the shortest opcode for each number. pickle.cc names the opcodes.
#include "formats/torch/pickle_writer.h"

#include <utility>

#include "base/bytes.h"

namespace shardkeep {

void PickleWriter::integer(std::int64_t value) {
  if (std::in_range<std::uint8_t>(value)) {
    append_as<std::uint8_t>(out_ += 'K', value);
  } else if (std::in_range<std::uint16_t>(value)) {
    append_as<std::uint16_t>(out_ += 'M', value);
  } else if (std::in_range<std::int32_t>(value)) {
    append_as<std::int32_t>(out_ += 'J', value);
  } else {
    append_as<std::int64_t>(out_ += "\x8a\x08", value);
  }
}

void PickleWriter::unsigned_integer(std::uint64_t value) {
  if (std::in_range<std::int64_t>(value)) {
    integer(static_cast<std::int64_t>(value));
  } else {
    append_as<std::uint64_t>(out_ += "\x8a\x09", value);
    out_ += '\0';  // the sign
  }
}

void PickleWriter::real(double value) {
  std::string bytes;
  append_as<double>(bytes, value);
  (out_ += 'G').append(bytes.rbegin(), bytes.rend());  // a pickled float is big-endian
}

void PickleWriter::string(std::string_view text) {
  append_as<std::uint32_t>(out_ += 'X', text.size());
  out_ += text;
}

void PickleWriter::integers(const Dims& values) {
  tuple([&] {
    for (const std::int64_t value : values) integer(value);
  });
}

void PickleWriter::global(std::string_view module, std::string_view name) {
  out_.append("c").append(module).append("\n").append(name).append("\n");
}

void PickleWriter::memo_access(bool put, std::size_t slot) {
  if (std::in_range<std::uint8_t>(slot)) {
    append_as<std::uint8_t>(out_ += put ? 'q' : 'h', slot);
  } else {
    append_as<std::uint32_t>(out_ += put ? 'r' : 'j', slot);
  }
}

}  // namespace shardkeep
