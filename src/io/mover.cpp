#include "io/mover.hpp"

#include <algorithm>
#include <vector>

#include "io/parallel.hpp"
#include "io/posix/platform.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kSmallBytes = std::uint64_t{256} << 10;
constexpr std::uint64_t kBatchBytes = std::uint64_t{1} << 20;

/// A chunk of one large transfer, or several small transfers whole.
struct Task {
  std::size_t first;
  std::size_t count;
  std::uint64_t offset;
  std::uint64_t size;
  bool is_batch;
};

std::vector<Task> plan_tasks(std::span<const Transfer> transfers) {
  constexpr std::uint64_t kOverheadPerRecord = 256;
  std::vector<Task> tasks;
  for (std::size_t i = 0; i < transfers.size(); ++i) {
    const std::uint64_t size = transfers[i].from->size();
    if (size > kSmallBytes) {
      for (std::uint64_t offset = 0; offset < size; offset += kChunkBytes) {
        tasks.push_back({i, 1, offset, std::min<std::uint64_t>(kChunkBytes, size - offset), false});
      }
      continue;
    }
    if (tasks.empty() || !tasks.back().is_batch || tasks.back().size >= kBatchBytes) {
      tasks.push_back({i, 0, 0, 0, true});
    }
    tasks.back().count += 1;
    tasks.back().size += size + kOverheadPerRecord;
  }
  return tasks;
}

void move_chunk(const Transfer& transfer, std::uint64_t offset, std::size_t size, Buffer& buffer) {
  if (size == 0) return;
  if (transfer.memory) {
    const std::span out(transfer.memory + offset, size);
    platform::prefault(out);
    transfer.from->read(offset, out);
    return;
  }
  const std::byte* bytes = transfer.from->data();
  if (bytes) {
    bytes += offset;
  } else {
    const auto out = buffer.take(size);
    transfer.from->read(offset, out);
    bytes = out.data();
  }
  if (transfer.consumer) transfer.consumer(offset, {bytes, size});
}

/// A server is the faster the more connections it has. Elsewhere, few buffers are enough, and a
/// source that reads ahead can tell the better that reads follow one another.
unsigned workers_for(std::span<const Transfer> transfers) {
  Access access = Access::Parallel;
  bool is_remote = false;
  bool is_buffered = false;
  for (const Transfer& transfer : transfers) {
    const auto* storage = dynamic_cast<const SourceStorage*>(transfer.from.get());
    access = combine(access, transfer.from->access());
    is_remote |= storage && storage->source().is_remote();
    is_buffered |= !transfer.memory && !transfer.from->is_addressable();
  }
  const unsigned most = is_buffered && access == Access::Latent ? 4 : 8;
  return worker_count(access, is_remote ? 2 * most : most);
}

/// Null unless it had better be read together with its neighbours.
const SourceStorage* in_source(const Transfer& transfer) {
  const auto* storage = dynamic_cast<const SourceStorage*>(transfer.from.get());
  // From the page cache, a second copy of this much costs more than a call.
  constexpr std::uint64_t kWorthARead = std::uint64_t{16} << 10;
  if (!storage || storage->size() == 0) return nullptr;
  return storage->size() < kWorthARead || storage->access() != Access::Parallel ? storage : nullptr;
}

/// Moves the first transfer and the neighbours that follow it in its source, with one read.
/// Returns how many that is.
std::size_t move_neighbours(std::span<const Transfer> transfers, Buffer& buffer) {
  constexpr std::uint64_t kWidestGap = 4096;
  const SourceStorage* first = in_source(transfers.front());
  std::size_t count = 1;
  const std::uint64_t begin = first ? first->position() : 0;
  std::uint64_t end = first ? begin + first->size() : 0;
  for (; first && count < transfers.size() && end - begin < 2 * kBatchBytes; ++count) {
    const SourceStorage* next = in_source(transfers[count]);
    if (!next || &next->source() != &first->source()) break;
    const std::uint64_t position = next->position();
    if (position < end || position - end > kWidestGap) break;
    end = position + next->size();
  }
  if (count == 1) {
    move_chunk(transfers.front(), 0, transfers.front().from->size(), buffer);
    return 1;
  }
  const auto all = buffer.take(end - begin);
  first->source().read(begin, all);
  for (const Transfer& transfer : transfers.first(count)) {
    const SourceStorage& storage = *in_source(transfer);
    const auto bytes = all.subspan(storage.position() - begin, storage.size());
    storage.account_for(0, bytes);
    if (transfer.memory) std::ranges::copy(bytes, transfer.memory);
    if (transfer.consumer) transfer.consumer(0, bytes);
  }
  return count;
}

}  // namespace

void move_unverified(std::span<const Transfer> transfers,
                     const std::function<std::string(std::size_t)>& describe) {
  for (const Transfer& transfer : transfers) {
    if (transfer.memory) platform::advise_huge_pages({transfer.memory, transfer.from->size()});
  }
  const std::vector<Task> tasks = plan_tasks(transfers);
  parallel_for(tasks.size(), workers_for(transfers), [&](std::size_t index, Buffer& buffer) {
    const Task& task = tasks[index];
    std::size_t at = task.first;
    with_context([&] { return describe(at); },
                 [&] {
                   if (!task.is_batch)
                     return move_chunk(transfers[at], task.offset, task.size, buffer);
                   const std::size_t end = task.first + task.count;
                   while (at < end) at += move_neighbours(transfers.subspan(at, end - at), buffer);
                 });
  });
}

void run_transfers(std::span<const Transfer> transfers,
                   const std::function<std::string(std::size_t)>& describe) {
  move_unverified(transfers, describe);
  for (std::size_t i = 0; i < transfers.size(); ++i) {
    with_context([&] { return describe(i); }, [&] { transfers[i].from->verify(); });
  }
}

void run_transfer(const Transfer& transfer, const std::function<std::string()>& describe) {
  if (transfer.from->size() > kSmallBytes)
    return run_transfers({&transfer, 1}, [&](std::size_t) { return describe(); });
  with_context(describe, [&] {
    Buffer buffer;
    move_chunk(transfer, 0, transfer.from->size(), buffer);
    transfer.from->verify();
  });
}

std::vector<std::string> try_transfers(std::span<const Transfer> transfers) {
  const auto failure_of = [](const auto& action) -> std::string {
    try {
      action();
      return "";
    } catch (const CorruptError& error) {
      return error.description();
    }
  };
  const auto move = [](std::span<const Transfer> some) {
    move_unverified(some, [](std::size_t) { return "its data"; });
  };
  // A failed checksum shows at the end. Any other damage stops the pass, so then each goes alone.
  const bool all_moved = failure_of([&] { move(transfers); }).empty();
  std::vector<std::string> failures;
  for (const Transfer& transfer : transfers) {
    failures.push_back(failure_of([&] {
      if (!all_moved) move({&transfer, 1});
      transfer.from->verify();
    }));
  }
  return failures;
}

}  // namespace tensorkeep
