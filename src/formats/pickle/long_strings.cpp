#include "formats/pickle/long_strings.hpp"

#include "formats/pickle/latin1.hpp"
#include "io/memory.hpp"
#include "io/parallel.hpp"
#include "io/source_storage.hpp"
#include "value/walk.hpp"

namespace tensorkeep {

void LongStrings::take_bytes(Node& node, Cursor& input, std::uint64_t size) {
  input.require(size);
  // Coming back for it must not cost more than the copy that it spares.
  const Access access = file_ ? file_->access() : Access::Sequential;
  if (access == Access::Parallel || (access == Access::Latent && size >= kChunkBytes)) {
    held_[&node] = range_of(file_, input.position(), size);
    return input.skip(size);
  }
  const NewMemory memory(size);
  input.read(memory.bytes());
  held_[&node] = memory.first(size);
}

void LongStrings::take_text(Node& node, Cursor& input, std::uint64_t size) {
  input.require(size);
  const NewMemory memory(size);
  char* const bytes = reinterpret_cast<char*>(memory.bytes().data());
  std::size_t count = 0;
  while (size > 0) {
    std::string_view text = input.peek(std::min<std::uint64_t>(size, 2)).substr(0, size);
    const bool ends_inside_pair = text.size() < size && (text.back() & 0xC0) == 0xC0;
    if (ends_inside_pair) text.remove_suffix(1);
    const std::optional<std::size_t> decoded = utf8_to_latin1(text, bytes + count);
    if (!decoded) return node.set(Text{latin1_to_utf8({bytes, count}) + input.bytes(size)});
    count += *decoded;
    size -= text.size();
    input.skip(text.size());
  }
  held_[&node] = memory.first(count);
}

std::uint64_t LongStrings::encode(Node& call) {
  const Object& object = *call.as<Object>();
  const Items& args = object.arguments();
  if (!object.callee_name() || !object.callee_name()->is("_codecs", "encode") ||
      object.construction != Construction::Call || args.size() != 2 || !args[0]->is<Text>() ||
      !held_.contains(args[0]) || !args[1]->is<Text>() || args[1]->as<Text>()->utf8 != "latin1") {
    return 0;
  }
  const StoragePtr bytes = held_.at(args[0]);
  call.set(Bytes{});
  held_[&call] = bytes;
  return bytes->size();
}

void LongStrings::fill(Node& node) {
  if (held_.empty() || (!node.is<Text>() && !node.is<Bytes>())) return;
  const auto entry = held_.extract(&node);
  if (entry.empty()) return;
  std::string bytes = read_verified(entry.mapped());
  if (auto* text = node.as<Text>()) {
    text->utf8 = latin1_to_utf8(bytes);
  } else {
    node.as<Bytes>()->data = std::move(bytes);
  }
}

void LongStrings::fill_under(Node& root) {
  if (held_.empty()) return;
  for (Node* node : reachable({&root})) fill(*node);
}

}  // namespace tensorkeep
