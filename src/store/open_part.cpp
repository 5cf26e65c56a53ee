#include "store/open_part.hpp"

#include "store/chunked.hpp"

namespace tensorkeep::store {

OpenPart::OpenPart(const Folder& folder, const Index& index, const Part& part,
                   const OpenPacks& known)
    : id_(part.pack),
      packs_(open_packs(folder.packs(), index.packs, part.needs, known)),
      extents_(links()) {}

std::vector<Link> OpenPart::links() const {
  std::vector<Link> links;
  for (const StoredStorage& storage : storages()) {
    for (const RecordRef& chunk : storage.chunks)
      std::ranges::copy(packs_.required_chain_of(chunk), std::back_inserter(links));
  }
  return links;
}

void OpenPart::decode(std::size_t key, std::size_t index, std::span<std::byte> out) const {
  const Chain chain = packs_.required_chain_of(storages()[key].chunks[index]);
  for (const Link& link : chain) store::decode(link, extents_.read(link).record, out);
  if (hash_of(out) != chain.back().record->hash)
    throw CorruptError("a chunk does not decode to what was saved");
}

NewValue as_new_value(const std::shared_ptr<const OpenPart>& part) {
  const auto chunked =
      std::make_shared<Chunked>(Chunked{{part->storages().begin(), part->storages().end()},
                                        part->access(),
                                        std::bind_front(&OpenPart::decode, part)});
  NewValue value;
  for (const StoredStorage& stored : part->storages()) {
    NewStorage storage{stored, open_storage(chunked, value.size())};
    for (const RecordRef& chunk : stored.chunks)
      storage.hashes.push_back(part->packs().required_chain_of(chunk).back().record->hash);
    value.push_back(std::move(storage));
  }
  return value;
}

}  // namespace tensorkeep::store
