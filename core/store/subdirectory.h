#pragma once

#include <string>
#include <utility>

#include "store/store.h"

namespace shardkeep {

/// One directory within another Store, which must outlive it. With no name, it is that Store's own.
class Subdirectory : public Store {
 public:
  Subdirectory(Store& parent, std::string name) : parent_(&parent), name_(std::move(name)) {}

  [[nodiscard]] std::string path_of(const std::string& name) const override {
    return parent_->path_of(full(name));
  }
  [[nodiscard]] Traits traits() const override { return parent_->traits(); }
  std::string stall_reason() override { return parent_->stall_reason(); }
  std::string identity() override {
    const std::string parent = parent_->identity();
    return parent.empty() ? "" : parent + "/" + name_;
  }
  std::optional<std::vector<std::string>> list(const std::string& directory) override {
    return parent_->list(full(directory));
  }
  bool is_link(const std::string& name) override { return parent_->is_link(full(name)); }
  std::optional<int> mode(const std::string& name) override { return parent_->mode(full(name)); }
  void set_mode(const std::string& name, int mode) override { parent_->set_mode(full(name), mode); }
  void make_directory(const std::string& directory) override {
    parent_->make_directory(full(directory));
  }
  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override {
    return parent_->create(full(name), plan);
  }
  std::unique_ptr<FileReader> open(const std::string& name) override {
    return parent_->open(full(name));
  }
  void replace(const std::string& name, const std::string& scratch, Bytes contents) override {
    parent_->replace(full(name), full(scratch), contents);
  }
  void rename(const std::string& from, const std::string& to) override {
    parent_->rename(full(from), full(to));
  }
  void remove(const std::string& name) override { parent_->remove(full(name)); }
  void remove_directory(const std::string& directory) override {
    parent_->remove_directory(full(directory));
  }
  void sync(const std::string& name) override { parent_->sync(full(name)); }
  void sync_ancestors() override { parent_->sync_ancestors(); }

 private:
  [[nodiscard]] std::string full(const std::string& name) const {
    return name.empty() || name_.empty() ? name_ + name : name_ + "/" + name;
  }

  Store* parent_;
  std::string name_;
};

}  // namespace shardkeep
