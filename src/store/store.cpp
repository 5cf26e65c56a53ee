#include "tensorkeep/store.hpp"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <mutex>

#include <fmt/format.h>

#include "io/parallel.hpp"
#include "io/snapshot.hpp"
#include "store/prune.hpp"
#include "store/step_reader.hpp"
#include "store/step_writer.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {

using store::StepFile;

namespace {

Retention checked(Retention retention) {
  if (retention.keep_last == 0U || (retention.keep_best && retention.keep_best->count == 0)) {
    throw std::invalid_argument("a rule must keep at least one step");
  }
  return retention;
}

void take_snapshot(std::vector<store::NewStorage>& storages) {
  std::vector<StoragePtr> bytes;
  for (const store::NewStorage& storage : storages) bytes.push_back(storage.bytes);
  bytes = snapshot(bytes);
  for (std::size_t i = 0; i < storages.size(); ++i) storages[i].bytes = bytes[i];
}

}  // namespace

class Store::State {
 public:
  State(DirectoryPtr folder, Retention retention)
      : retention_(checked(std::move(retention))), folder_(std::move(folder)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    const std::unique_lock lock = hold();
    if (pending_) pending_->wait();
  }

  /// The folder, once the background save is done.
  const store::Folder& ready() {
    const std::unique_lock lock = hold();
    finish();
    return folder_;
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
    if (!options.background) return write(step, checked_storages(step, graph, options), options);
    pending_ = std::make_unique<std::shared_future<void>>(
        std::async(std::launch::async, prepare(step, graph, options)));
  }

  std::function<void()> prepare(std::int64_t step, const Graph& graph,
                                const SaveOptions& options) const {
    std::vector<store::NewStorage> storages = checked_storages(step, graph, options);
    take_snapshot(storages);
    return [this, step, options, storages = std::move(storages)]() mutable {
      write(step, std::exchange(storages, {}), options);
    };
  }

 private:
  // A forked child has no thread to finish its parent's save, or to unlock for it.
  std::unique_lock<std::recursive_mutex> hold() {
    if (owner_.exchange(::getpid()) != ::getpid()) {
      [[maybe_unused]] const auto* abandoned = pending_.release();
      std::construct_at(&mutex_);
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

  std::vector<store::NewStorage> checked_storages(std::int64_t step, const Graph& graph,
                                                  const SaveOptions& options) const {
    folder_.require_locks();
    store::check_writable(folder_, step, options);
    return store::flatten(graph);
  }

  void write(std::int64_t step, const std::vector<store::NewStorage>& storages,
             const SaveOptions& options) const {
    // With one step kept, pruning would have to undo every difference.
    const bool use_differences = retention_.keep_last != 1U || retention_.keep_best;
    in_file(folder_.label_of(step), [&] {
      store::write_step(folder_, step, storages, options, use_differences);
      if (!retention_.keep_last && !retention_.keep_best) return;
      with_context([] { return "it is saved"; }, [&] { store::prune(folder_, retention_, false); });
    });
  }

  Retention retention_;
  store::Folder folder_;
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
  wait();
  return state_->prepare(step, graph, options);
}

File Store::load(std::optional<std::int64_t> step) const {
  return store::load_step(state_->ready(), step);
}

std::vector<std::int64_t> Store::steps() const {
  std::vector<std::int64_t> steps;
  for (const StepFile& file : state_->ready().step_files()) steps.push_back(file.step);
  std::ranges::sort(steps);
  return steps;
}

std::vector<StepInfo> Store::log() const {
  const store::Folder& folder = state_->ready();
  std::vector<StepInfo> steps;
  std::set<store::Location> counted;
  for (const StepFile& file : folder.step_files()) {
    const std::optional<std::string> bytes = folder.read(file);
    if (!bytes) continue;
    StepInfo& step = steps.emplace_back(StepInfo{.step = file.step, .stored_bytes = bytes->size()});
    try {
      const store::Manifest manifest = store::parse_manifest(*bytes);
      step.metrics = manifest.metrics;
      step.logical_bytes = manifest.logical_bytes();
      for (const store::Location& location : manifest.locations()) {
        if (counted.insert(location).second) step.stored_bytes += location.size;
      }
    } catch (const CorruptError& error) {
      step.damage = error.description();
    }
  }
  return steps;
}

std::optional<std::int64_t> Store::best(const std::string& metric, Goal goal) const {
  const std::vector<StepInfo> steps = log();
  for (const StepInfo& step : steps) {
    if (!step.damage.empty())
      throw CorruptError(
          fmt::format("the best step is unknown, because of step {}: {}", step.step, step.damage));
  }
  const std::vector<std::int64_t> order = store::ranked(steps, metric, goal);
  return order.empty() ? std::nullopt : std::optional(order.front());
}

std::vector<StepDamage> Store::verify(std::optional<std::int64_t> step) const {
  const store::Folder& folder = state_->ready();
  if (step && !folder.find(*step)) load(step);
  store::StepChecker checker(folder);
  std::vector<StepDamage> found;
  for (const StepFile& file : folder.step_files()) {
    std::string cause = step.value_or(file.step) == file.step ? checker.damage_of(file) : "";
    if (!cause.empty()) found.push_back({file.step, std::move(cause)});
  }
  return found;
}

PruneReport Store::prune(const Retention& retention, bool dry_run) {
  const store::Folder& folder = state_->ready();
  const PruneReport plan = store::prune(folder, checked(retention), true);
  // A save has just checked its own data. Here nothing has, and the steps to go may be the good
  // ones.
  store::StepChecker checker(folder);
  for (const StepFile& file : folder.step_files()) {
    const std::string cause =
        std::ranges::count(plan.kept, file.step) > 0 ? checker.damage_of(file) : "";
    if (!cause.empty()) store::refuse_to_prune(file.step, cause);
  }
  return dry_run ? plan : store::prune(folder, retention, false);
}

void Store::wait() const { state_->ready(); }

void Store::settle() const { state_->settle(); }

void Store::close() {
  wait();
  release_snapshot_memory();
}

}  // namespace tensorkeep
