#include "folders/dcp_catalog.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/json.hpp"
#include "base/limits.hpp"
#include "io/checksum.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::dcp {
namespace {

using nlohmann::json;

constexpr std::string_view kSignature = R"({"tensorkeep_dcp":)";
constexpr int kVersion = 1;

/// The start of the file, whose checksum covers all that follows it.
std::string preamble(std::string_view rest) {
  return fmt::format(R"({}{},"crc":"{:08x}",)", kSignature, kVersion, crc32(rest));
}

[[noreturn]] void malformed() { throw CorruptError("it is truncated or malformed"); }

const json::array_t& array(const json& value) { return value.get_ref<const json::array_t&>(); }

std::int64_t natural(const json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > INT64_MAX) malformed();
  return value.get<std::int64_t>();
}

Item parse_item(const json& entry) {
  Item item{.key = entry.at("key")};
  for (const json& step : array(entry.at("path"))) {
    item.path.push_back(step.is_string() ? PathStep(step.get<std::string>()) : natural(step));
  }
  if (entry.contains("dtype")) {
    const std::string name = entry["dtype"];
    item.dtype = dtype_named(name);
    if (!item.dtype) throw FormatError("it has the unknown dtype " + in_quotes(name));
    for (const json& size : array(entry.at("shape"))) item.shape.push_back(natural(size));
  }
  const json::array_t& numbers = array(entry.at("chunks"));
  const std::size_t rank = item.shape.size();
  if (numbers.size() % (1 + 2 * rank) != 0) malformed();
  for (auto next = numbers.begin(); next != numbers.end();) {
    Chunk& chunk = item.chunks.emplace_back(Chunk{static_cast<std::size_t>(natural(*next++))});
    while (chunk.offsets.size() < rank) chunk.offsets.push_back(natural(*next++));
    while (chunk.sizes.size() < rank) chunk.sizes.push_back(natural(*next++));
  }
  return item;
}

Catalog parse_ours(std::string_view text, bool verify) {
  const std::size_t start = preamble("").size();
  if (text.size() < start || !text.starts_with(kSignature)) malformed();
  if (!text.substr(kSignature.size()).starts_with(fmt::format("{},", kVersion))) {
    throw FormatError("it is from a newer tensorkeep", "Upgrade tensorkeep");
  }
  if (verify && !text.starts_with(preamble(text.substr(start)))) {
    throw CorruptError("it is damaged: it fails its checksum", "Restore it from a copy");
  }
  try {
    const json root = json::parse(text);
    Catalog catalog{.files = root.at("files")};
    for (const json& entry : array(root.at("items"))) catalog.items.push_back(parse_item(entry));
    return catalog;
  } catch (const json::exception&) {
    malformed();
  }
}

// Give each coordinate of each dimension a random number, and each box the product of the
// differences across its sides. That is additive, so boxes that tile a tensor sum to its own value.
// Any gap or overlap changes the sum, but for a chance of 2^-55. Comparing pairs would be
// quadratic.
bool tiles_exactly(const Item& item) {
  constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;
  static const std::uint64_t kSeed = std::random_device()();
  const auto measure = [](const Shape& offsets, const Shape& sizes) {
    __uint128_t product = 1;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      const auto at = [&](std::int64_t x) {
        return XXH3_64bits_withSeed(&x, sizeof x, kSeed + dim) % kPrime;
      };
      product = product * (kPrime + at(offsets[dim] + sizes[dim]) - at(offsets[dim])) % kPrime;
    }
    return static_cast<std::uint64_t>(product);
  };
  std::uint64_t sum = 0;
  for (const Chunk& chunk : item.chunks) sum = (sum + measure(chunk.offsets, chunk.sizes)) % kPrime;
  return sum == measure(Shape(item.shape.size()), item.shape);
}

void check_item(Item& item, std::size_t files) {
  const std::size_t rank = item.shape.size();
  check_bounds(
      {.dtype = item.dtype.value_or(DType::UInt8), .shape = item.shape, .strides = Shape(rank)});
  if (item.path.empty()) item.path.emplace_back(item.key);
  if (item.path.size() > limits::kDepth) {
    throw FormatError(fmt::format("it is nested past the limit of {} levels", limits::kDepth));
  }
  // A rank that holds none of a tensor still lists a chunk.
  std::erase_if(item.chunks,
                [](const Chunk& chunk) { return std::ranges::count(chunk.sizes, 0) > 0; });
  for (const Chunk& chunk : item.chunks) {
    if (chunk.file >= files || chunk.offsets.size() != rank || chunk.sizes.size() != rank)
      malformed();
    for (std::size_t dim = 0; dim < rank; ++dim) {
      if (chunk.offsets[dim] < 0 || chunk.sizes[dim] < 0 ||
          chunk.sizes[dim] > item.shape[dim] - chunk.offsets[dim]) {
        throw CorruptError("one of its chunks lies outside it");
      }
    }
  }
  if (!tiles_exactly(item)) throw CorruptError("its chunks overlap, or leave part of it out");
}

void check(Catalog& catalog) {
  for (const std::string& name : catalog.files) {
    if (!is_inside_folder(name) || name.find('/') != std::string::npos) {
      throw FormatError(
          fmt::format("it names the shard {}, which is outside its folder", in_quotes(name)));
    }
  }
  std::set<std::string_view> names(catalog.files.begin(), catalog.files.end());
  if (names.size() != catalog.files.size()) throw CorruptError("it lists a shard twice");
  names.clear();
  for (Item& item : catalog.items) {
    if (!names.insert(item.key).second)
      throw CorruptError("it lists " + in_quotes(item.key) + " twice");
    with_context([&] { return in_quotes(item.key); },
                 [&] { check_item(item, catalog.files.size()); });
  }
}

void check_size(std::uint64_t size) {
  if (size <= limits::kCatalogBytes) return;
  throw FormatError(fmt::format("it takes {}, which is past the limit of {}", human_bytes(size),
                                human_bytes(limits::kCatalogBytes)));
}

json to_json(const Item& item) {
  json entry{{"key", item.key}, {"path", json::array()}};
  for (const PathStep& step : item.path)
    std::visit([&](const auto& label) { entry["path"].push_back(label); }, step);
  if (item.dtype) entry.update({{"dtype", info(*item.dtype).name}, {"shape", item.shape}});
  Shape numbers;
  for (const Chunk& chunk : item.chunks) {
    numbers.push_back(static_cast<std::int64_t>(chunk.file));
    numbers.insert(numbers.end(), chunk.offsets.begin(), chunk.offsets.end());
    numbers.insert(numbers.end(), chunk.sizes.begin(), chunk.sizes.end());
  }
  entry["chunks"] = numbers;
  return entry;
}

}  // namespace

Catalog read_catalog(const Source& source, bool verify) {
  check_size(source.size());
  const std::string bytes = source.read_string(0, source.size());
  Catalog catalog =
      bytes.starts_with('{')
          ? parse_ours(bytes, verify)
          : parse_stock_catalog(*storage_source(borrow(std::as_bytes(std::span(bytes)))));
  check(catalog);
  catalog.checksum = crc32(bytes);
  catalog.size = bytes.size();
  return catalog;
}

std::string write_catalog(Catalog catalog) {
  check(catalog);
  std::string rest = fmt::format(R"("files":{},"items":[)", dump_json(json(catalog.files)));
  for (const Item& item : catalog.items) {
    rest += &item == catalog.items.data() ? "\n" : ",\n";
    rest += dump_json(to_json(item));
  }
  rest += "]}\n";
  rest.insert(0, preamble(rest));
  check_size(rest.size());
  return rest;
}

}  // namespace tensorkeep::dcp
