// A file system that keeps across a power cut only what POSIX promises: the bytes of a file that
// was synced, and the names in a directory that was synced. Of the rest, any part may survive.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "dice.h"
#include "events.h"

namespace shardkeep::simulation {

class Inode {
 public:
  using Entries = std::map<std::string, Inode*, std::less<>>;

  Inode(int number, bool is_directory) : number_(number), is_directory_(is_directory) {}

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_directory() const { return is_directory_; }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }
  [[nodiscard]] const Entries& entries() const { return entries_; }
  /// Null if there is none.
  [[nodiscard]] Inode* child(std::string_view name) const;

  void write(std::size_t offset, std::string_view bytes);
  /// Takes one name away and gives another to `inode`, in one step. Either name may be empty.
  void relink(std::string removed, std::string added, Inode* inode);
  void sync();
  void cut_power(Dice& dice, Counters& counters);

 private:
  struct Change {
    std::string removed;
    std::string added;
    Inode* inode;

    void apply(Entries& entries) const;
  };

  void tear(Dice& dice);

  int number_;
  bool is_directory_;
  std::string bytes_;
  std::size_t synced_bytes_ = 0;
  Entries entries_;
  Entries synced_entries_;
  std::vector<Change> unsynced_;
};

class Disk {
 public:
  Disk() { make_inode(true); }

  /// By an absolute path. Null if there is none.
  Inode* find(std::string_view path);
  Inode& make_inode(bool is_directory) {
    return inodes_.emplace_back(static_cast<int>(inodes_.size()), is_directory);
  }

  void cut_power(Dice& dice, Counters& counters) {
    for (Inode& inode : inodes_) inode.cut_power(dice, counters);
  }
  /// Whether it holds the data of more saves than it has room for.
  [[nodiscard]] bool is_full() const;
  /// In saves; 0 for no limit.
  int room = 0;

  void wipe() { inodes_.front() = Inode(0, true); }

 private:
  std::deque<Inode> inodes_;
};

}  // namespace shardkeep::simulation
