// The invariants of store/folder.hpp, under simulated clients. TENSORKEEP_SEEDS says how many runs.
#include <cstdlib>

#include "simulation.hpp"
#include "store/check.hpp"
#include "store/client.hpp"
#include "store/step_reader.hpp"
#include "support.hpp"

namespace tensorkeep::testing {
namespace {

using std::filesystem::filesystem_error;

/// Steps with this metric are all among the best, so no retention removes them.
constexpr const char* kPinned = "pinned";

// Part of it never changes, part drifts, and part is new each time.
std::vector<std::string> bytes_at(std::int64_t step) {
  std::minstd_rand fixed;
  std::minstd_rand random(step + 1);
  std::vector<std::string> parts{std::string(3'000, '\0'), std::string(2'000, '\0'),
                                 std::string(step % 5 == 0 ? 40'000 : 500, '\0')};
  for (char& byte : parts[0]) byte = static_cast<char>(fixed());
  for (char& byte : parts[1]) byte = static_cast<char>(fixed() + (random() % 50 == 0 ? 1 : 0));
  for (char& byte : parts[2]) byte = static_cast<char>(random());
  return parts;
}

store::NewValue value_at(std::int64_t step) {
  std::vector<Tensor> tensors;
  for (const std::string& bytes : bytes_at(step)) tensors.push_back(byte_tensor(own(bytes)));
  return store::flatten(dict_of(tensors));
}

void expect_right(const File& file) {
  const std::vector<std::string> expected = bytes_at(file.step.value_or(-1));
  for (std::size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(contents(tensor_at(file, "t" + std::to_string(i)).storage) == expected[i]);
}

class Scenario {
 public:
  explicit Scenario(unsigned seed) : bucket_(seed) {
    bucket_.on_change = [this](const std::string& name) { check_invariants(name); };
  }

  void run() {
    const auto client = [this](const DirectoryPtr& root) { act(root); };
    bucket_.run({client, client, client, client});
    store::Client last(bucket_.observer(), {});
    const store::IndexPtr index = last.folder->read();
    for (const std::int64_t step : pinned_) EXPECT_TRUE(index->find(step)) << step;
    for (const store::Step& step : index->steps)
      expect_right(store::load_step(last.folder, step.number));
    EXPECT_TRUE(store::verify(*last.folder, std::nullopt).empty());

    store::prune(*last.folder, last.writer, {.patience = {}});
    EXPECT_EQ(last.folder->packs()->list().size(), last.folder->read()->packs.size());
  }

  const Simulation::Counts& counts() const { return bucket_.counts(); }
  std::size_t saves() const { return saves_; }

 private:
  void act(const DirectoryPtr& root) {
    const Retention retention{1 + bucket_.below(4), KeepBest{kPinned, Goal::Min, 1000}};
    store::Client client(root, retention);
    while (actions_++ < 150) {
      try {
        act_once(client);
      } catch (const filesystem_error& error) {
        EXPECT_TRUE(is_missing(error) || error.code() == std::errc::io_error) << error.what();
      } catch (const Error& error) {
        ADD_FAILURE() << error.what();
      }
    }
  }

  void act_once(store::Client& client) {
    switch (bucket_.below(8)) {
      case 0: return expect_right(store::load_step(client.folder, std::nullopt));
      case 1: EXPECT_TRUE(store::verify(*client.folder, std::nullopt).empty()); return;
      // With no patience, it takes the packs of saves that are under way.
      case 2:
        return void(
            store::prune(*client.folder, client.writer,
                         {.retention = client.retention, .is_thorough = true, .patience = {}}));
      default: return save(client);
    }
  }

  void save(store::Client& client) {
    const std::int64_t step = next_step_++;
    const bool is_pinned = step % 16 == 0;
    try {
      client.save(step, value_at(step), {is_pinned ? Metrics{{kPinned, 0}} : Metrics{}});
    } catch (const filesystem_error& error) {
      // Nothing that the others do makes a save fail.
      EXPECT_EQ(error.code(), std::errc::io_error) << error.what();
      if (cause_of(error).find(" is saved") == std::string::npos) throw;
    }
    EXPECT_TRUE(ever_committed_.contains(step)) << step;
    if (is_pinned) pinned_.insert(step);
    ++saves_;
  }

  void check_invariants(const std::string& changed) {
    const store::Folder folder(bucket_.observer());
    if (!newest_ && folder.list_indexes().empty()) return;
    const store::IndexPtr index = folder.read();
    if (newest_ && index->sequence != newest_->sequence) {
      ASSERT_EQ(index->sequence, newest_->sequence + 1);
      ASSERT_TRUE(newest_->commits.empty() || index->commits.end()[-2] == newest_->commits.back());
      for (const auto& [id, info] : newest_->packs) {
        if (!index->packs.contains(id)) dropped_.insert(id);
      }
    }
    for (const auto& [id, info] : index->packs) {
      ASSERT_FALSE(dropped_.contains(id));
      ASSERT_TRUE(bucket_.objects().contains("packs/" + store::piece_name(id, 0))) << changed;
    }
    for (const store::Step& step : index->steps) ever_committed_.insert(step.number);
    for (const std::int64_t step : pinned_) ASSERT_TRUE(index->find(step)) << step;
    newest_ = index;
  }

  Simulation bucket_;
  store::IndexPtr newest_;
  std::set<store::PackId> dropped_;
  std::set<std::int64_t> ever_committed_;
  std::set<std::int64_t> pinned_;  ///< Those whose save has returned.
  std::int64_t next_step_ = 0;
  int actions_ = 0;
  std::size_t saves_ = 0;
};

/// A client is one thread, so that the simulation decides every order.
class Protocol : public ::testing::Test {
 protected:
  Protocol() { ::setenv("TENSORKEEP_THREADS", "1", 1); }
  ~Protocol() override { ::unsetenv("TENSORKEEP_THREADS"); }
};

TEST_F(Protocol, NoOrderOfRequestsLosesACommittedStep) {
  const char* setting = std::getenv("TENSORKEEP_SEEDS");
  const unsigned seeds = setting ? std::strtoul(setting, nullptr, 10) : 12;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    Scenario scenario(seed);
    scenario.run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    const auto& [kills, stalls, lost_answers, late_requests] = scenario.counts();
    EXPECT_GT(scenario.saves(), 40U);
    EXPECT_GT(kills + stalls + lost_answers + late_requests, 40);
  }
}

}  // namespace
}  // namespace tensorkeep::testing
