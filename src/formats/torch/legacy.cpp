#include <atomic>
#include <unordered_map>

#include <fmt/format.h>

#include "formats/pickle/opcodes.hpp"
#include "formats/pickle/reader.hpp"
#include "formats/torch/files.hpp"
#include "formats/torch/pickle.hpp"
#include "io/file_plan.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/text.hpp"

// A legacy file is five pickles (a magic number, a version, facts about the system, the value and
// the list of storage keys), then each storage as an element count and little-endian elements.
namespace tensorkeep {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv;
constexpr std::string_view kMagicInDecimal = "119547037146038801333356";
constexpr std::int64_t kVersion = 1001;

/// Where a storage lies, which is known only after the value's pickle.
struct Placement {
  std::string key;
  std::uint64_t size = 0;
  std::uint64_t count = 0;
  std::uint64_t offset = UINT64_MAX / 2;  ///< Until it is known, past the end of any file.
  std::atomic<bool> checked = false;
};

StoragePtr storage_at(const SourcePtr& source, const std::shared_ptr<Placement>& place) {
  const auto locate = [source, place] {
    if (!place->checked &&
        get<std::uint64_t>(source->read_string(place->offset - 8, 8), 0) != place->count) {
      throw CorruptError(fmt::format("storage {} is damaged: its size is not the one declared",
                                     in_quotes(place->key)));
    }
    place->checked = true;
    return place->offset;
  };
  return std::make_shared<SourceStorage>(source, locate, place->size);
}

/// Adds the file's value to `graph`. Returns it, and where the file ends.
std::pair<Node*, std::uint64_t> read_legacy(const SourcePtr& source, Graph& graph, Budget& budget,
                                            bool salvage = false) {
  Cursor input(*source);
  Graph framing;
  const auto* magic = read_pickle(input, framing, {.budget = &budget})->as<BigInt>();
  if (!magic || magic->bytes != kMagic) throw CorruptError("its magic number is damaged");
  const auto* version = read_pickle(input, framing, {.budget = &budget})->as<std::int64_t>();
  if (!version || *version != kVersion) {
    throw FormatError("it is a legacy torch file of an unknown version");
  }
  read_pickle(input, framing, {.budget = &budget});

  std::unordered_map<std::string, std::shared_ptr<Placement>> unplaced;
  const auto open_storage = [&](const std::string& key, std::uint64_t size, std::uint64_t count) {
    const auto place = unplaced[key] = std::make_shared<Placement>();
    place->key = key;
    place->size = size;
    place->count = count;
    return storage_at(source, place);
  };
  Node* root = read_torch_pickle(input, graph,
                                 {.open_storage = open_storage, .budget = &budget, .file = source});

  const Items* keys = nullptr;
  try {
    keys = sequence_of(*read_pickle(input, framing, {.budget = &budget}));
  } catch (const CorruptError&) {
    if (!salvage) throw;
    return {root, source->size()};
  }
  if (!keys || keys->size() != unplaced.size())
    throw CorruptError("its list of storages is damaged");
  std::uint64_t end = input.position();
  for (const Node* key : *keys) {
    const auto entry = unplaced.extract(storage_key(*key));
    if (entry.empty()) throw CorruptError("its list of storages is damaged");
    Placement& place = *entry.mapped();
    if (salvage && end > source->size()) break;
    if (!salvage) require_data(*source, end, 8 + place.size);
    place.offset = end + 8;
    end = place.offset + place.size;
  }
  return {root, std::min(end, source->size())};
}

}  // namespace

bool declares_pickle_protocol(std::string_view head) {
  return head.starts_with(static_cast<char>(Op::Proto)) &&
         (head.size() == 1 || (head[1] >= 2 && head[1] <= kHighestPickleProtocol));
}

bool has_legacy_magic(std::string_view head) {
  // After PROTO and LONG1, with a FRAME between them from protocol 4 on; or after LONG.
  const auto at = [&](std::size_t offset, std::string_view magic) {
    return head.size() > offset && head.substr(offset).starts_with(magic);
  };
  return at(4, kMagic) || at(13, kMagic) || at(1, kMagicInDecimal);
}

Node* read_plain_pickle(Cursor& input, Graph& graph, Budget& budget, SourcePtr file) {
  // Pickled without torch.save, each storage is a whole legacy file inside a bytes value.
  std::unordered_map<const Node*, Node*> embedded;
  const auto open_embedded = [&](Node& node) {
    const Object& call = *node.as<Object>();
    const Name* name = call.callee_name();
    if (!name || !name->is("torch.storage", "_load_from_bytes") || call.arguments().size() != 1)
      return;
    const Node* bytes = call.arguments().front();
    if (!bytes->is<Bytes>()) return;
    Node*& storage = embedded[bytes];
    if (!storage) {
      storage = read_legacy(storage_source(own(bytes->as<Bytes>()->data)), graph, budget).first;
    }
    if (const auto* raw = storage->as<Tensor>()) node.set(*raw);
  };

  return read_torch_pickle(
      input, graph, {.on_object = open_embedded, .budget = &budget, .file = std::move(file)});
}

File read_pickle_stream(const SourcePtr& source, const ReadOptions& options) {
  File file{.format = has_legacy_magic(head_of(*source)) ? Format::TorchLegacy : Format::Pickle};
  Budget budget(source->size());

  Node* root = nullptr;
  if (file.format == Format::TorchLegacy) {
    std::tie(root, file.size) = read_legacy(source, file.graph, budget, options.salvage);
  } else {
    Cursor input(*source);
    root = read_plain_pickle(input, file.graph, budget, source);
    file.size = input.position();
  }
  file.graph.set_root(root);
  return file;
}

void write_legacy(Node& root, const Metadata& metadata, const SinkOpener& open) {
  if (!metadata.empty()) throw UnsavableError("the legacy format has no place for metadata");
  const TorchPickle value =
      write_torch_pickle(root, without_arrays(compact(root)), {.is_legacy = true});
  Graph framing;
  const auto pickled = [&](auto content) {
    return write_torch_pickle(*framing.add(std::move(content)), {}).bytes();
  };
  List keys;
  for (const auto& [key, elements] : value.counts)
    keys.items.push_back(framing.text(std::to_string(key)));

  FilePlan plan;
  plan.append(pickled(BigInt{std::string(kMagic)}) + pickled(kVersion));
  plan.append(pickled(Dict{{{framing.text("protocol_version"), framing.add(kVersion)},
                            {framing.text("little_endian"), framing.add(true)}}}));
  plan.append_payload(value.content);
  plan.append(pickled(std::move(keys)));
  for (const auto& [key, elements] : value.counts) {
    std::string count;
    put(count, elements);
    plan.append(count);
    plan.append_payload(value.storages[key]);
  }
  const std::unique_ptr<Sink> sink = open();
  plan.write(*sink);
  sink->commit();
}

}  // namespace tensorkeep
