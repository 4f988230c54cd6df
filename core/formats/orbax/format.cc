// The row of Orbax, the checkpointer of JAX and Flax: its interfaces v0 and v1, with or without
// OCDBT, and with zarr2 or zarr3.
//
// Orbax reads through tensorstore. That has its own clients, credentials and buffers, so it could
// use neither a Store nor a memory budget. This reader takes its place, and the tests compare the
// two.
#include "formats/orbax/folders.h"
#include "formats/orbax/reader.h"

namespace shardkeep {

constexpr FormatRow kOrbaxFormat{
    .format = Format::Orbax,
    .traits = {.name = "orbax",
               .drops_empty_mappings = true,
               .may_have_longer_files = true,
               .may_stream_pieces = true,
               .unverifiable =
                   "Orbax has no checksums for its arrays. Each chunk was decompressed, "
                   "but a changed byte in one may go unnoticed."},
    .discover = discover_orbax,
    .find_steps = find_orbax_steps,
    .recognises_directory = is_orbax_directory,
    .read_discovered = [](Store& store, const std::string& /*name*/,
                          FileReader& /*file*/) { return read_orbax_header(store); },
    .build_manifest = [](auto&& headers, int /*rank*/) { return read_orbax(headers.front()); },
};

}  // namespace shardkeep
