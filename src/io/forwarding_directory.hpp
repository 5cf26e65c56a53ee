#pragma once

#include <utility>

#include "tensorkeep/io.hpp"

namespace tensorkeep {

/// The base of a Directory that is another one, but for the files and folders that it hands out.
class ForwardingDirectory : public Directory {
 public:
  explicit ForwardingDirectory(DirectoryPtr inner) : inner_(std::move(inner)) {}

  std::string location(const std::string& name) const override { return inner_->location(name); }
  std::string identity() const override { return inner_->identity(); }
  Guarantees guarantees() const override { return inner_->guarantees(); }
  std::vector<std::string> list() const override { return inner_->list(); }
  std::optional<Status> status(const std::string& name) const override {
    return inner_->status(name);
  }
  void make() const override { inner_->make(); }
  std::unique_ptr<Sink> create(const std::string& name, Creation creation) const override {
    return inner_->create(name, creation);
  }
  void remove(const std::string& name) const override { inner_->remove(name); }
  void sync() const override { inner_->sync(); }
  void remove_abandoned() const override { inner_->remove_abandoned(); }

 protected:
  const Directory& inner() const { return *inner_; }

 private:
  DirectoryPtr inner_;
};

}  // namespace tensorkeep
