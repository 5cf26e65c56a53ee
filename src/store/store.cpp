#include "tensorkeep/store.hpp"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <utility>

#include <fmt/format.h>

#include "io/parallel.hpp"
#include "io/snapshot.hpp"
#include "store/check.hpp"
#include "store/client.hpp"
#include "store/copy.hpp"
#include "store/step_reader.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep {

using store::IndexPtr;

namespace {

Retention checked(Retention retention) {
  if (retention.keep_last == 0U || (retention.keep_best && retention.keep_best->count == 0)) {
    throw std::invalid_argument("a rule must keep at least one step");
  }
  return retention;
}

void take_snapshot(store::NewValue& value) {
  std::vector<StoragePtr> bytes;
  for (const store::NewStorage& storage : value) bytes.push_back(storage.bytes);
  bytes = snapshot(bytes);
  for (std::size_t i = 0; i < value.size(); ++i) value[i].bytes = bytes[i];
}

}  // namespace

/// Orders the calls on one object.
class Store::State {
 public:
  State(DirectoryPtr folder, Retention retention)
      : client_(std::make_shared<store::Client>(std::move(folder), checked(std::move(retention)))) {
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    const std::unique_lock lock = hold();
    if (pending_) pending_->wait();
  }

  /// Once the background save is done.
  std::shared_ptr<store::Client> ready() {
    const std::unique_lock lock = hold();
    finish();
    return client_;
  }

  /// Runs `action` then. Its errors name the store.
  template <class Action>
  auto with_client(const Action& action) {
    const std::shared_ptr<store::Client> client = ready();
    return in_file(client->folder->label_of(std::nullopt), [&] { return action(*client); });
  }

  IndexPtr index() {
    return with_client([](store::Client& client) { return client.folder->read(); });
  }

  void settle() {
    std::unique_lock lock = hold();
    if (!pending_) return;
    // Without the lock, so that another thread's wait can be interrupted.
    const std::shared_future<void> pending = *pending_;
    lock.unlock();
    pending.wait();
  }

  void save(std::int64_t step, const Graph& graph, const SaveOptions& options) {
    const std::unique_lock lock = hold();
    finish();
    const auto saved = [](State* state) { state->is_saving_ = false; };
    const std::unique_ptr<State, decltype(saved)> saving(this, saved);
    is_saving_ = true;
    if (!options.background) return client_->save(step, store::flatten(graph), options);
    pending_ = std::make_unique<std::shared_future<void>>(
        std::async(std::launch::async, prepare(client_, step, graph, options)));
  }

  static std::function<void()> prepare(const std::shared_ptr<store::Client>& client,
                                       std::int64_t step, const Graph& graph,
                                       const SaveOptions& options) {
    client->check(step, options);
    store::NewValue value = store::flatten(graph);
    take_snapshot(value);
    return [client, step, options, value = std::move(value)]() mutable {
      client->save(step, std::exchange(value, {}), options);
    };
  }

 private:
  // A forked child has no thread to finish its parent's save, or to unlock for it.
  std::unique_lock<std::recursive_mutex> hold() {
    if (owner_.exchange(::getpid()) != ::getpid()) {
      [[maybe_unused]] const auto* abandoned = pending_.release();
      std::construct_at(&mutex_);
      auto own = std::make_shared<store::Client>(client_->folder->root(), client_->retention);
      std::construct_at(&client_, std::move(own));
    }
    return std::unique_lock(mutex_);
  }

  void finish() {
    // A storage may call back into its owner's code, and that may run a signal handler.
    if (is_saving_) throw std::logic_error("a store cannot be used from inside its own save");
    if (!pending_) return;
    while (pending_->wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
      InterruptScope::poll_now();
    std::exchange(pending_, nullptr)->get();
  }

  std::shared_ptr<store::Client> client_;
  std::atomic<pid_t> owner_ = ::getpid();
  std::recursive_mutex mutex_;
  bool is_saving_ = false;
  std::unique_ptr<std::shared_future<void>> pending_;
};

Store::Store(DirectoryPtr folder, Retention retention)
    : state_(std::make_unique<State>(std::move(folder), std::move(retention))) {}
Store::Store(const std::filesystem::path& folder, Retention retention)
    : Store(local_directory(std::filesystem::absolute(folder)), std::move(retention)) {}
Store::Store(Store&&) noexcept = default;
Store& Store::operator=(Store&&) noexcept = default;
Store::~Store() = default;

bool Store::exists(const Directory& folder) { return store::Folder::is_store(folder); }
bool Store::exists(const std::filesystem::path& folder) { return exists(*local_directory(folder)); }

void Store::save(std::int64_t step, const Graph& graph, const SaveOptions& options) {
  state_->save(step, graph, options);
}

std::function<void()> Store::prepare(std::int64_t step, const Graph& graph,
                                     const SaveOptions& options) const {
  return State::prepare(state_->ready(), step, graph, options);
}

File Store::load(std::optional<std::int64_t> step) const {
  return store::load_step(state_->ready()->folder, step);
}

std::vector<std::int64_t> Store::steps() const {
  const IndexPtr index = state_->index();
  std::vector<std::int64_t> steps;
  for (const store::Step& step : index->steps) steps.push_back(step.number);
  std::ranges::sort(steps);
  return steps;
}

std::vector<StepInfo> Store::log() const {
  const IndexPtr index = state_->index();
  std::vector<StepInfo> steps;
  store::SizeCounter counter(*index);
  for (const store::Step& step : index->steps) {
    steps.push_back({step.number, step.metrics, step.plain_bytes(), counter.add(step),
                     step.version1 ? step.version1->damage : ""});
  }
  return steps;
}

std::optional<std::int64_t> Store::best(const std::string& metric, Goal goal) const {
  const IndexPtr index = state_->index();
  for (const store::Step& step : index->steps) {
    if (!step.version1 || step.version1->damage.empty()) continue;
    throw CorruptError(fmt::format("the best step is unknown, because of step {}: {}", step.number,
                                   step.version1->damage));
  }
  const std::vector<std::int64_t> order = store::ranked(*index, metric, goal);
  return order.empty() ? std::nullopt : std::optional(order.front());
}

void Store::annotate(std::int64_t step, const Metrics& metrics) {
  state_->with_client(
      [&](store::Client& client) { store::annotate(*client.folder, {{step, metrics}}); });
}

std::vector<std::int64_t> Store::discard_after(std::int64_t step) {
  return state_->with_client(
      [&](store::Client& client) { return store::discard_after(*client.folder, step); });
}

std::vector<StepDamage> Store::verify(std::optional<std::int64_t> step) const {
  return store::verify(*state_->ready()->folder, step);
}

RepairReport Store::repair() {
  return state_->with_client([](store::Client& client) { return store::repair(*client.folder); });
}

PruneReport Store::prune(const Retention& retention, bool dry_run) {
  return state_->with_client([&](store::Client& client) {
    return store::prune(
        *client.folder, client.writer,
        {.retention = checked(retention), .is_thorough = true, .is_dry_run = dry_run});
  });
}

CopyReport Store::copy_from(const Store& source, std::optional<std::int64_t> step, bool overwrite) {
  const std::shared_ptr<store::Client> client = state_->ready();
  return store::copy_steps(*source.state_->ready()->folder, *client->folder, client->writer, step,
                           overwrite);
}

std::shared_ptr<store::Client> Store::client() const { return state_->ready(); }

void Store::wait() const { state_->ready(); }

void Store::settle() const { state_->settle(); }

void Store::close() {
  state_->ready()->writer.forget();
  release_snapshot_memory();
}

}  // namespace tensorkeep
