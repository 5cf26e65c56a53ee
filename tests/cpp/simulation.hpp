#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "tensorkeep/io.hpp"

// A bucket in memory whose clients take turns, one request at a time, in an order that a seed
// picks. A client may stall for long, be killed, lose an answer, or have a request arrive after it
// gave up.
namespace tensorkeep::testing {

/// Thrown by each request of a client that has been killed.
struct Killed : std::exception {};

class Simulation {
 public:
  using Objects = std::map<std::string, std::shared_ptr<const std::string>>;
  /// Called with a view of the bucket, again after each kill, until it returns.
  using Client = std::function<void(const DirectoryPtr&)>;

  struct Counts {
    int kills = 0;
    int stalls = 0;
    int lost_answers = 0;
    int late_requests = 0;
  };

  explicit Simulation(unsigned seed) : random_(seed) {}

  void run(const std::vector<Client>& clients);

  /// A view that takes no turns and has no faults.
  DirectoryPtr observer();

  /// For the clients too, who never run at once.
  unsigned below(unsigned limit) { return random_() % limit; }
  const Objects& objects() const { return objects_; }
  const Counts& counts() const { return counts_; }

  /// Called after each change, with the name of the object.
  std::function<void(const std::string&)> on_change = [](const std::string&) {};

 private:
  class View;
  class Download;
  class Upload;

  struct Actor {
    std::uint64_t sleeps_until = 0;
    bool is_done = false;
    bool is_killed = false;
  };

  /// `actor` is null for the observer.
  void take_turn(Actor* actor);
  void pass_turn(Actor* actor, std::unique_lock<std::mutex>& lock);
  void change(Actor* actor, const std::string& name, const std::function<bool()>& apply);

  std::mt19937 random_;
  Objects objects_;
  Counts counts_;
  std::vector<Actor> actors_;
  std::multimap<std::uint64_t, std::function<void()>> late_;  ///< By the turn at which they arrive.
  std::uint64_t turn_ = 0;
  Actor* running_ = nullptr;
  std::mutex mutex_;
  std::condition_variable turned_;
};

}  // namespace tensorkeep::testing
