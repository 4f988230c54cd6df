// The list of the formats' rows.
#include "formats/format_table.h"

#include <array>

namespace shardkeep {

std::span<const FormatRow* const> format_table() {
  static constexpr std::array kRows{&kNativeFormat,      &kStockDcpFormat,  &kTorchSaveFormat,
                                    &kSafetensorsFormat, &kDeepSpeedFormat, &kPerRankFilesFormat,
                                    &kOrbaxFormat,       &kMegatronFormat};
  return kRows;
}

}  // namespace shardkeep
