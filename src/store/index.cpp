#include "store/index.hpp"

#include <bit>
#include <random>

#include "base/xxh3.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::store {
namespace {

constexpr std::string_view kMagic = "tensorkeep-index 2\n";
constexpr const char* kWhat = "the index";

/// No sum of sizes can overflow.
constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 48;

using Positions = std::map<PackId, std::size_t>;

void put_part(std::string& out, const Part& part, const Positions& positions) {
  put_text(out, part.name);
  put_number(out, positions.at(part.pack));
  put_number(out, part.needs.size());
  std::size_t next = 0;
  for (const PackId& pack : part.needs) {
    put_number(out, positions.at(pack) - next);
    next = positions.at(pack) + 1;
  }
  put_number(out, part.plain_bytes);
  put_number(out, part.read_bytes);
  for (const std::uint64_t half : part.digest) put(out, half);
}

Part take_part(FieldReader& input, const std::vector<PackId>& packs) {
  Part part{.name = std::string(input.text()), .pack = packs[input.position(packs.size())]};
  std::size_t next = 0;
  for (std::size_t left = input.count(); left > 0; --left) {
    next += input.position(packs.size() - next);
    part.needs.insert(part.needs.end(), packs[next++]);
  }
  input.require(part.needs.contains(part.pack));
  part.plain_bytes = input.number(kMostBytes);
  part.read_bytes = input.number(kMostBytes);
  for (std::uint64_t& half : part.digest) half = input.fixed<std::uint64_t>();
  return part;
}

void put_version1(std::string& out, const Version1Step& step) {
  put_number(out, step.pack_sizes.size());
  for (const auto& [pack, size] : step.pack_sizes) {
    put(out, pack);
    put_number(out, size);
  }
  put_number(out, step.plain_bytes);
  put_text(out, step.damage);
}

Version1Step take_version1(FieldReader& input) {
  Version1Step step;
  for (std::size_t left = input.count(); left > 0; --left) {
    std::uint64_t& size = step.pack_sizes[input.fixed<std::uint64_t>()];
    size = input.number(kMostBytes);
  }
  step.plain_bytes = input.number(kMostBytes);
  step.damage = printable(input.text());
  return step;
}

void put_step(std::string& out, const Step& step, const Positions& positions) {
  put_number(out, step.number);
  put(out, step.id);
  put_number(out, step.metrics.size());
  for (const auto& [name, value] : step.metrics) {
    put_text(out, name);
    put(out, std::bit_cast<std::uint64_t>(value));
  }
  put_number(out, step.parts.size());
  for (const Part& part : step.parts) put_part(out, part, positions);
  if (step.version1) put_version1(out, *step.version1);
}

Step take_step(FieldReader& input, const std::vector<PackId>& packs) {
  Step step{static_cast<std::int64_t>(input.number()), input.fixed<std::uint64_t>()};
  for (std::size_t left = input.count(); left > 0; --left) {
    double& value = step.metrics[std::string(input.text())];
    value = std::bit_cast<double>(input.fixed<std::uint64_t>());
  }
  for (std::size_t left = input.count(); left > 0; --left)
    step.parts.push_back(take_part(input, packs));
  if (step.parts.empty()) step.version1 = take_version1(input);
  return step;
}

}  // namespace

Hash hash_of(ByteSpan bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

std::uint64_t random_number() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random();
}

void put_pack_id(std::string& out, const PackId& id) {
  put_number(out, id.born);
  put(out, id.nonce);
}

PackId take_pack_id(FieldReader& input) { return {input.number(), input.fixed<std::uint64_t>()}; }

std::uint64_t Step::plain_bytes() const {
  std::uint64_t bytes = version1 ? version1->plain_bytes : 0;
  for (const Part& part : parts) bytes += part.plain_bytes;
  return bytes;
}

const Part* Step::part(std::string_view name) const {
  const auto found = std::ranges::find(parts, name, &Part::name);
  return found == parts.end() ? nullptr : &*found;
}

const Step* Index::find(std::int64_t number) const {
  const auto found = std::ranges::find(steps, number, &Step::number);
  return found == steps.end() ? nullptr : &*found;
}

const Step* Index::find(const Step& step) const {
  const Step* found = find(step.number);
  return found && found->id == step.id ? found : nullptr;
}

std::string serialize(const Index& index) {
  std::string out;
  put_number(out, index.sequence);
  put_number(out, index.fence);
  put_number(out, index.commits.size());
  for (const std::uint64_t nonce : index.commits) put(out, nonce);
  put_number(out, index.packs.size());
  Positions positions;
  for (const auto& [id, info] : index.packs) {
    positions.emplace_hint(positions.end(), id, positions.size());
    put_pack_id(out, id);
    for (const std::uint64_t field : {info.size, info.records_size, info.piece_stripes})
      put_number(out, field);
  }
  put_number(out, index.steps.size());
  for (const Step& step : index.steps) put_step(out, step, positions);
  return std::string(kMagic) + compress_fields(out);
}

Index parse_index(std::string_view bytes) {
  if (!bytes.starts_with(kMagic))
    throw FormatError("a newer tensorkeep wrote the store", "Upgrade tensorkeep");
  const std::string fields = expand_fields(bytes.substr(kMagic.size()), kWhat);
  FieldReader input(fields, kWhat);
  Index index{.sequence = input.number(kMostBytes), .fence = input.number()};
  for (std::size_t left = input.count(); left > 0; --left)
    index.commits.push_back(input.fixed<std::uint64_t>());
  std::vector<PackId> packs;
  for (std::size_t left = input.count(); left > 0; --left) {
    PackInfo& info = index.packs[packs.emplace_back(take_pack_id(input))];
    info.size = input.number(kMostBytes);
    info.records_size = input.number(info.size);
    info.piece_stripes = input.number(UINT16_MAX);
    input.require(info.records_size < info.size);
  }
  std::set<std::int64_t> numbers;
  for (std::size_t left = input.count(); left > 0; --left)
    input.require(numbers.insert(index.steps.emplace_back(take_step(input, packs)).number).second);
  return index;
}

}  // namespace tensorkeep::store
