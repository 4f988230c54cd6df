// Reads what torch.save writes: a pickle of the saved object, and the storages, which hold the
// tensors' elements. Since torch 1.6 they are entries of a zip. The legacy format before that is
// five pickles in a row, and then the storages.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/file_kind.h"
#include "formats/torch/torch_tree.h"
#include "formats/torch/zip.h"
#include "store/store.h"

namespace shardkeep {

/// Whether a file that begins with `head` is in either format.
bool is_torch_file(std::string_view head);

/// Reads the bytes of a Header, which are the pickle and where each storage lies, from a file that
/// begins with `head`.
std::string read_torch_header(FileReader& file, std::string_view head);

/// Recognises either format by itself, and reads the bytes of a Header. `with_numbers` also takes
/// in the storages that are one number each, for TorchFile::number_in().
std::string read_torch_file_header(FileReader& file, bool with_numbers);

/// The parsed header of one file, from which a reader takes objects into a manifest.
class TorchFile {
 public:
  /// Makes the file one of the builder's, which must outlive this object. `offset` is where the
  /// output of torch.save begins, if it is only a part of the file.
  TorchFile(ManifestBuilder& builder, const Header& header, std::int64_t offset = 0);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// The file's number in the manifest.
  [[nodiscard]] int number() const { return origin_.file; }
  [[nodiscard]] const Pickle& pickle() const { return *pickle_; }
  /// The object that was saved.
  [[nodiscard]] const PickleObject& root() const { return pickle_->root(); }

  /// Where a plain tensor of this file lies.
  [[nodiscard]] Placement place(const TorchTensor& tensor) const { return origin_.place(tensor); }
  /// The value of an integer, or of a tensor that is one number, such as an optimizer's step.
  [[nodiscard]] std::optional<double> number_in(const PickleObject& object) const;
  /// Calls add_torch_tree() for an object of this file.
  void add(const PickleObject& object, int parent, const Key& key) const {
    naming_errors([&] { add_torch_tree(*builder_, origin_, object, parent, key); });
  }

  /// Runs `work`, and names this file in any error from it.
  template <typename Work>
  // NOLINTNEXTLINE(modernize-use-nodiscard): some work has no result
  std::invoke_result_t<Work> naming_errors(Work work) const {
    return about_file(name_, path_, work);
  }
  /// Throws an error about this file.
  [[noreturn]] void fail_with(ErrorCode code, const std::string& message) const {
    fail({.code = code, .path = path_}, name_, " ", message);
  }

 private:
  ManifestBuilder* builder_;
  std::string name_;
  std::string path_;
  // Both are on the heap, because the objects of a pickle point into it and into its bytes.
  std::unique_ptr<const std::string> bytes_;
  std::unique_ptr<const Pickle> pickle_;
  PickleOrigin origin_;
  std::map<std::string, std::string> numbers_;  // the bytes of small storages, by key
};

/// Builds the manifest. Several files must each hold a mapping, and together make one.
Manifest read_torch_files(const std::vector<Header>& headers);

/// The pickle in a zip. Throws ErrorCode::Unsupported for a zip that cannot be read as data:
/// TorchScript, a compressed one, or a big-endian machine's.
std::string read_torch_pickle(const Zip& zip);

/// Where a storage lies within the zip.
Extent locate_storage(const Zip& zip, const TorchStorage& storage);

}  // namespace shardkeep
