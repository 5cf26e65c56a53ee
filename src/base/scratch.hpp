#pragma once

#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

// Hash tables that only grow, and free all their memory at once. With an entry for each of many
// small tensors, ordinary ones spend most of a save in malloc.
namespace tensorkeep {

template <class Table>
class Scratch : private std::pmr::monotonic_buffer_resource, public Table {
 public:
  Scratch() : Table(static_cast<std::pmr::memory_resource*>(this)) {}
};

template <class Key, class Value, class Hash = std::hash<Key>>
using ScratchMap = Scratch<std::pmr::unordered_map<Key, Value, Hash>>;

template <class Key>
using ScratchSet = Scratch<std::pmr::unordered_set<Key>>;

}  // namespace tensorkeep
