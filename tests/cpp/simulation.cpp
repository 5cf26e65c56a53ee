#include "simulation.hpp"

#include <algorithm>
#include <thread>

#include "store/index.hpp"

namespace tensorkeep::testing {
namespace {

[[noreturn]] void fail(const std::string& name, std::errc code) {
  throw PathError("the bucket says no", name, code);
}

}  // namespace

/// As on S3, it fails once the object is removed or replaced.
class Simulation::Download final : public Source {
 public:
  Download(Simulation& bucket, Actor* actor, std::string name)
      : bucket_(bucket), actor_(actor), name_(std::move(name)), bytes_(bucket.objects_.at(name_)) {}

  std::uint64_t size() const override { return bytes_->size(); }
  Access access() const override { return Access::Sequential; }
  std::string version() const override { return std::to_string(store::hash_of(*bytes_)[0]); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    bucket_.take_turn(actor_);
    const auto object = bucket_.objects_.find(name_);
    if (object == bucket_.objects_.end()) fail(name_, std::errc::no_such_file_or_directory);
    if (*object->second != *bytes_) throw CorruptError("it was replaced while it was being read");
    return bytes_->copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
  }

  Simulation& bucket_;
  Actor* actor_;
  std::string name_;
  std::shared_ptr<const std::string> bytes_;
};

class Simulation::Upload final : public Sink {
 public:
  Upload(Simulation& bucket, Actor* actor, std::string name, Directory::Creation creation)
      : bucket_(bucket), actor_(actor), name_(std::move(name)), creation_(creation) {}

  bool can_seek() const override { return false; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    bytes_->append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  void commit() override {
    bucket_.change(
        actor_, name_,
        [&objects = bucket_.objects_, name = name_, bytes = bytes_, creation = creation_] {
          if (creation == Directory::Creation::Replace) objects.erase(name);
          return objects.emplace(name, bytes).second;
        });
  }

 private:
  Simulation& bucket_;
  Actor* actor_;
  std::string name_;
  Directory::Creation creation_;
  std::shared_ptr<std::string> bytes_ = std::make_shared<std::string>();
};

class Simulation::View final : public Directory {
 public:
  View(Simulation& bucket, Actor* actor, std::string prefix)
      : bucket_(bucket), actor_(actor), prefix_(std::move(prefix)) {}

  std::string location(const std::string& name) const override { return prefix_ + name; }
  Guarantees guarantees() const override { return {true, true}; }

  /// In pages, between which anything may happen.
  std::vector<std::string> list() const override {
    std::vector<std::string> names;
    for (std::string last = prefix_;;) {
      if (names.empty() || (actor_ && bucket_.below(8) == 0)) bucket_.take_turn(actor_);
      const auto next = bucket_.objects_.upper_bound(last);
      if (next == bucket_.objects_.end() || !next->first.starts_with(prefix_)) return names;
      last = next->first;
      names.push_back(last.substr(prefix_.size()));
    }
  }

  std::optional<Status> status(const std::string& name) const override {
    bucket_.take_turn(actor_);
    const auto object = bucket_.objects_.find(prefix_ + name);
    if (object == bucket_.objects_.end()) return std::nullopt;
    return Status{.size = object->second->size()};
  }

  DirectoryPtr subfolder(const std::string& name) const override {
    return std::make_shared<View>(bucket_, actor_, prefix_ + name + "/");
  }

  SourcePtr open(const std::string& name) const override {
    if (!status(name)) fail(location(name), std::errc::no_such_file_or_directory);
    return std::make_shared<Download>(bucket_, actor_, prefix_ + name);
  }

  std::unique_ptr<Sink> create(const std::string& name, Creation creation) const override {
    return std::make_unique<Upload>(bucket_, actor_, prefix_ + name, creation);
  }

  void remove(const std::string& name) const override {
    bucket_.change(actor_, prefix_ + name, [&objects = bucket_.objects_, path = prefix_ + name] {
      objects.erase(path);
      return true;
    });
  }

 private:
  Simulation& bucket_;
  Actor* actor_;
  std::string prefix_;
};

DirectoryPtr Simulation::observer() { return std::make_shared<View>(*this, nullptr, ""); }

void Simulation::run(const std::vector<Client>& clients) {
  actors_.resize(clients.size());
  running_ = actors_.data();
  std::vector<std::thread> threads;
  for (std::size_t i = 0; i < clients.size(); ++i) {
    threads.emplace_back([this, &client = clients[i], actor = &actors_[i]] {
      std::unique_lock lock(mutex_);
      turned_.wait(lock, [&] { return running_ == actor; });
      lock.unlock();
      while (!actor->is_done) {
        try {
          actor->is_killed = false;
          client(std::make_shared<View>(*this, actor, ""));
          actor->is_done = true;
        } catch (const Killed&) {
          ++counts_.kills;
        }
      }
      lock.lock();
      pass_turn(actor, lock);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const auto& [turn, arrive] : late_) arrive();
}

void Simulation::take_turn(Actor* actor) {
  if (!actor) return;
  actor->is_killed |= below(400) == 0;
  if (actor->is_killed) throw Killed{};
  if (below(60) == 0) {
    // Now and then for longer than an index remembers.
    actor->sleeps_until = turn_ + below(below(12) == 0 ? 2500 : 80);
    ++counts_.stalls;
  }
  std::unique_lock lock(mutex_);
  pass_turn(actor, lock);
}

void Simulation::pass_turn(Actor* actor, std::unique_lock<std::mutex>& lock) {
  if (std::ranges::all_of(actors_, &Actor::is_done)) return;
  for (running_ = nullptr; !running_; ++turn_) {
    while (!late_.empty() && late_.begin()->first <= turn_) late_.extract(late_.begin()).mapped()();
    Actor& next = actors_[below(actors_.size())];
    if (!next.is_done && next.sleeps_until <= turn_) running_ = &next;
  }
  turned_.notify_all();
  turned_.wait(lock, [&] { return running_ == actor || actor->is_done; });
}

/// `apply` returns false if the object exists, and should not.
void Simulation::change(Actor* actor, const std::string& name, const std::function<bool()>& apply) {
  take_turn(actor);
  const auto arrive = [this, name, apply] {
    const bool is_applied = apply();
    if (is_applied) on_change(name);
    return is_applied;
  };
  const unsigned fault = actor ? below(100) : 100;
  if (fault < 3) {
    ++counts_.late_requests;
    late_.emplace(turn_ + below(300), arrive);
    // The client gives up, or its second try goes through before its first.
    if (fault == 0) fail(name, std::errc::io_error);
  } else if (fault < 6) {
    ++counts_.lost_answers;
    arrive();
    if (fault == 3) fail(name, std::errc::io_error);
    take_turn(actor);
  }
  if (!arrive()) fail(name, std::errc::file_exists);
}

}  // namespace tensorkeep::testing
