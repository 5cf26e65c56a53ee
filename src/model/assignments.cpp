#include <algorithm>
#include <atomic>
#include <cstring>
#include <unordered_map>

#include <fmt/format.h>

#include "base/scratch.hpp"
#include "io/mover.hpp"
#include "io/parallel.hpp"
#include "model/quantization.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/match.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/numbers.hpp"
#include "value/overflow.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

bool have_same_elements(const Tensor& a, const Tensor& b) {
  if (a.storage == b.storage && is_same_view(a, b)) return true;
  const bool are_floats = is_castable(a.dtype) && is_castable(b.dtype);
  if (a.shape != b.shape || (a.dtype != b.dtype && !are_floats)) return false;
  const DType common = a.dtype == b.dtype ? a.dtype : DType::Float64;
  const StoragePtr others = cast(row_major(b), b.dtype, common);
  std::atomic<bool> differs = false;
  const auto compare = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
    thread_local Buffer buffer;
    const auto other_bytes = buffer.take(bytes.size());
    others->read(offset, other_bytes);
    if (std::memcmp(bytes.data(), other_bytes.data(), bytes.size()) != 0) differs = true;
  };
  const Transfer transfer{.from = cast(row_major(a), a.dtype, common), .consumer = compare};
  run_transfer(transfer, [] { return "a tied tensor"; });
  others->verify();
  return !differs;
}

/// The tensor itself if it has data, and those among its parts and attributes that do.
std::vector<const Tensor*> tensors_with_data(Node& node) {
  std::vector<const Tensor*> tensors;
  for (const Node* part : reachable({&node})) {
    if (part->is<Tensor>() && part->as<Tensor>()->storage) tensors.push_back(part->as<Tensor>());
  }
  return tensors;
}

bool have_same_values(Node& first, Node& second) {
  return &first == &second ||
         std::ranges::equal(
             tensors_with_data(first), tensors_with_data(second),
             [](const Tensor* a, const Tensor* b) { return have_same_elements(*a, *b); });
}

void check_ties(const std::vector<Assignment>& assignments) {
  std::unordered_map<std::size_t, const Assignment*> first_by_tie;
  for (const Assignment& assignment : assignments) {
    if (assignment.tie == 0) continue;
    const Assignment& first = *first_by_tie.try_emplace(assignment.tie, &assignment).first->second;
    if (have_same_values(*first.saved, *assignment.saved)) continue;
    throw MismatchError(
        fmt::format(
            "{} and {} are one tied tensor in the module, but were saved with different values",
            in_quotes(first.name), in_quotes(assignment.name)),
        "Untie them in the module, or load a state dict that has just one of them");
  }
}

void check_codes(const std::vector<Assignment>& assignments) {
  const auto is_widened = [](const Assignment& assignment) {
    return assignment.dtype && is_code(assignment.saved->as<Tensor>()->dtype) &&
           !is_code(*assignment.dtype) && info(*assignment.dtype).category == Category::Float;
  };
  const auto codes = std::ranges::find_if(assignments, is_widened);
  if (codes == assignments.end()) return;
  std::vector<NamedNode> places;
  ScratchSet<std::string_view> left_out;
  for (const Assignment& assignment : assignments) {
    places.push_back({assignment.name, assignment.saved});
    if (!assignment.dtype) left_out.insert(assignment.name);
  }
  if (!is_quantized(places)) return;
  for (const auto& [path, node] : codes_and_scales(places)) {
    if (!left_out.contains(path) || is_code(node->as<Tensor>()->dtype)) continue;
    throw MismatchError(fmt::format("{} holds quantized codes, which are not weights without "
                                    "scales such as {}, and the module has no place for those",
                                    in_quotes(codes->name), in_quotes(path)),
                        "Load it into a module that is quantized in the same way");
  }
}

void check_values(const std::vector<Assignment>& assignments) {
  std::vector<Transfer> transfers;
  std::vector<const Assignment*> checked;
  for (const Assignment& assignment : assignments) {
    const Tensor& saved = *assignment.saved->as<Tensor>();
    if (!assignment.dtype || !saved.storage) continue;
    if (!assignment.verify && !can_overflow(saved.dtype, *assignment.dtype)) continue;
    const StoragePtr values =
        saved.is_dense()
            ? slice(saved.storage, saved.offset * info(saved.dtype).size, saved.extent())
            : row_major(saved);
    transfers.push_back({refuse_overflow(values, saved.dtype, *assignment.dtype, "it",
                                         "Give the module's tensor a wider dtype, or let "
                                         "load_state_dict() make the value infinite")});
    checked.push_back(&assignment);
  }
  run_transfers(transfers, [&](std::size_t i) { return in_quotes(checked[i]->name); });
}

}  // namespace

void check_assignments(const std::vector<Assignment>& assignments) {
  for (const Assignment& assignment : assignments) {
    if (!assignment.saved->is<Tensor>())
      throw MismatchError(in_quotes(assignment.name) + " is not a tensor");
  }
  check_codes(assignments);
  check_ties(assignments);
  check_values(assignments);
}

}  // namespace tensorkeep
