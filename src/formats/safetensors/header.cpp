#include "formats/safetensors/header.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/hex.hpp"
#include "base/json.hpp"
#include "base/limits.hpp"
#include "base/little_endian.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::safetensors {
namespace {

constexpr auto kDTypeNames = std::to_array<std::pair<DType, std::string_view>>({
    {DType::Float32, "F32"},
    {DType::BFloat16, "BF16"},
    {DType::Float16, "F16"},
    {DType::Float64, "F64"},
    {DType::Int64, "I64"},
    {DType::Int32, "I32"},
    {DType::Int16, "I16"},
    {DType::Int8, "I8"},
    {DType::UInt64, "U64"},
    {DType::UInt32, "U32"},
    {DType::UInt16, "U16"},
    {DType::UInt8, "U8"},
    {DType::Bool, "BOOL"},
    {DType::Complex64, "C64"},
    {DType::Float8E4M3FN, "F8_E4M3"},
    {DType::Float8E4M3FNUZ, "F8_E4M3FNUZ"},
    {DType::Float8E5M2, "F8_E5M2"},
    {DType::Float8E5M2FNUZ, "F8_E5M2FNUZ"},
    {DType::Float8E8M0FNU, "F8_E8M0"},
    {DType::Float4E2M1FNx2, "F4"},
});

// Either mark says that the header is byte for byte ours, so one flipped bit cannot hide that. A
// tool that rewrites the file may keep our keys, but will not keep these spaces.
constexpr std::string_view kFirstMark = R"({"__metadata__":{ "tensorkeep":")";
constexpr std::string_view kVersion = "1";
constexpr std::string_view kVersionWithArrays = "2";
constexpr std::string_view kSecondMark = R"(","tensorkeep.header" :")";
constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kVersionAt = kLengthBytes + kFirstMark.size();
constexpr std::size_t kSecondMarkAt = kVersionAt + kVersion.size();
constexpr std::size_t kCrcAt = kSecondMarkAt + kSecondMark.size();
constexpr std::size_t kCrcDigits = 8;

constexpr std::string_view kChecksumsKey = "tensorkeep.checksums";
constexpr std::string_view kStructureKey = "tensorkeep.structure";

bool is_our_key(std::string_view key) {
  return key == "tensorkeep" || key.starts_with("tensorkeep.");
}

[[noreturn]] void damaged(std::string_view why) {
  throw CorruptError(fmt::format("its safetensors header is damaged: {}", why),
                     "Restore the file from a copy");
}

std::string header_crc(std::string_view bytes) {
  const auto after = bytes.substr(std::min(bytes.size(), kCrcAt + kCrcDigits));
  return fmt::format("{:08x}",
                     crc32(std::as_bytes(std::span(after)), crc32(bytes.substr(0, kCrcAt))));
}

void put_string(std::string& out, std::string_view text) {
  const auto is_plain = [](char letter) {
    return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
  };
  if (std::ranges::all_of(text, is_plain)) {
    out.append(1, '"').append(text).append(1, '"');
  } else {
    out += json_string(text);
  }
}

void put_entry(std::string& out, const Entry& entry) {
  const auto number = [&](std::string_view before, std::uint64_t value) {
    const fmt::format_int digits(value);
    out.append(before).append(digits.data(), digits.size());
  };
  const auto* known =
      std::ranges::find(kDTypeNames, entry.dtype, &decltype(kDTypeNames)::value_type::first);
  put_string(out += ',', entry.name);
  out.append(R"(:{"dtype":")").append(known->second).append(R"(","shape":[)");
  for (std::size_t dim = 0; dim < entry.shape.size(); ++dim) {
    const bool is_packed = entry.dtype == DType::Float4E2M1FNx2 && dim + 1 == entry.shape.size();
    number(dim > 0 ? "," : "", entry.shape[dim] * (is_packed ? 2 : 1));
  }
  number(R"(],"data_offsets":[)", entry.begin);
  number(",", entry.begin + entry.size);
  out += "]}";
}

/// Collects entries and metadata as the JSON goes by. A tree of it would take far longer.
class Collector final : public nlohmann::json::json_sax_t {
 public:
  explicit Collector(Header& header) : header_(header) {}

  bool start_object(std::size_t /*size*/) override {
    if (++depth_ == 2) fields_ = {};
    return depth_ <= limits::kDepth;
  }
  bool end_object() override {
    if (depth_-- == 2 && name_ != kMetadataKey) add_entry();
    return true;
  }
  bool start_array(std::size_t /*size*/) override {
    if (list()) damaged("a list of numbers holds a list");
    if (++depth_ == 3 && field_ == "shape") fields_.shape.emplace();
    return depth_ > 2 && depth_ <= limits::kDepth;
  }
  bool end_array() override { return depth_-- > 0; }

  bool key(std::string& text) override {
    if (depth_ == 1) name_ = text;
    if (depth_ == 2) field_ = text;
    return true;
  }
  bool string(std::string& text) override {
    if (depth_ != 2) return other();
    if (name_ == kMetadataKey) header_.metadata[field_] = text;
    if (field_ == "dtype") fields_.dtype = text;
    return true;
  }
  bool number_unsigned(std::uint64_t number) override {
    Shape* numbers = list();
    if (!numbers || number > INT64_MAX || numbers->size() > limits::kRank) return other();
    numbers->push_back(static_cast<std::int64_t>(number));
    return true;
  }

  bool null() override { return name_ == kMetadataKey || other(); }
  bool boolean(bool /*value*/) override { return other(); }
  bool number_integer(std::int64_t /*value*/) override { return other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return other(); }
  bool binary(binary_t& /*value*/) override { return other(); }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    damaged(fmt::format("it is not JSON at byte {}", position));
  }

 private:
  struct Fields {
    std::string dtype;
    std::optional<Shape> shape;
    Shape offsets;
  };

  Shape* list() {
    if (depth_ != 3 || name_ == kMetadataKey) return nullptr;
    if (field_ == "shape" && fields_.shape) return &*fields_.shape;
    return field_ == "data_offsets" ? &fields_.offsets : nullptr;
  }

  // A value is ignored inside a field that we do not know, and out of place anywhere else.
  bool other() { return depth_ > 1 && !list(); }

  void add_entry() {
    auto& [dtype_name, shape, offsets] = fields_;
    if (!shape || dtype_name.empty() || offsets.size() != 2 || offsets[0] > offsets[1]) {
      damaged(in_quotes(name_) + " does not describe a tensor");
    }
    const auto* known =
        std::ranges::find(kDTypeNames, dtype_name, &decltype(kDTypeNames)::value_type::second);
    // The format counts four-bit floats one by one, and torch in pairs.
    const bool is_packed = known != kDTypeNames.end() && known->first == DType::Float4E2M1FNx2;
    if (known == kDTypeNames.end() || (is_packed && (shape->empty() || shape->back() % 2 != 0))) {
      header_.entries.push_back({.name = name_,
                                 .shape = std::move(*shape),
                                 .begin = static_cast<std::uint64_t>(offsets[0]),
                                 .size = static_cast<std::uint64_t>(offsets[1] - offsets[0]),
                                 .unknown_dtype = dtype_name});
      return;
    }
    if (is_packed) shape->back() /= 2;
    std::uint64_t size = info(known->first).size;
    bool overflow = false;
    for (const std::int64_t extent : *shape)
      overflow |= __builtin_mul_overflow(size, std::max<std::int64_t>(extent, 1), &size);
    if (std::ranges::find(*shape, 0) != shape->end()) size = 0;
    if (overflow || std::cmp_not_equal(size, offsets[1] - offsets[0])) {
      damaged(fmt::format("the shape and the size of {} disagree", in_quotes(name_)));
    }
    header_.entries.push_back(
        {name_, known->first, std::move(*shape), static_cast<std::uint64_t>(offsets[0]), size});
  }

  Header& header_;
  int depth_ = 0;
  std::string name_;
  std::string field_;
  Fields fields_;
};

std::string packed_checksums(const std::vector<Entry>& entries) {
  std::string packed;
  for (const Entry& entry : entries) {
    if (!entry.checksums) continue;
    for (const std::uint32_t crc : entry.checksums->blocks) put(packed, __builtin_bswap32(crc));
  }
  return packed;
}

void assign_checksums(std::vector<Entry>& entries, std::string_view packed) {
  for (Entry& entry : entries) {
    Checksums& checksums = entry.checksums.emplace();
    for (std::uint64_t i = checksums.block_count(entry.size); i > 0; --i) {
      checksums.blocks.push_back(__builtin_bswap32(get<std::uint32_t>(packed, 0)));
      packed.remove_prefix(sizeof(std::uint32_t));
    }
  }
}

}  // namespace

bool can_hold(DType dtype, std::size_t rank) {
  return std::ranges::any_of(kDTypeNames,
                             [&](const auto& known) { return known.first == dtype; }) &&
         (dtype != DType::Float4E2M1FNx2 || rank > 0);
}

bool is_start(std::string_view head) {
  const std::size_t first = head.find_first_not_of(" \t\r\n", kLengthBytes);
  return first != std::string_view::npos && head[first] == '{' && get<std::uint32_t>(head, 4) == 0;
}

std::string write_header(const Header& header) {
  std::string out = fmt::format("{:8}{}{}{}{:8}\"", "", kFirstMark,
                                header.has_arrays ? kVersionWithArrays : kVersion, kSecondMark, "");
  Metadata metadata = header.metadata;
  metadata.try_emplace("format", "pt");
  for (const auto& [key, value] : metadata) {
    if (is_our_key(key))
      throw UnsavableError("the metadata key " + in_quotes(key) + " is reserved");
    put_string(out += ',', key);
    put_string(out += ':', value);
  }
  out += fmt::format(R"(,"{}":"{}","{}":")", kStructureKey, to_hex(header.structure.value_or("")),
                     kChecksumsKey);
  out += to_hex(packed_checksums(header.entries)) + "\"}";
  for (const Entry& entry : header.entries) {
    put_entry(out, entry);
  }
  out += '}';
  constexpr std::size_t kAlignment = 64;
  out.append(-out.size() % kAlignment, ' ');
  if (out.size() > limits::kHeaderBytes) {
    throw UnsavableError("it has too many tensors for a safetensors header",
                         "Save it in the torch format");
  }
  std::string length;
  put<std::uint64_t>(length, out.size() - kLengthBytes);
  out.replace(0, kLengthBytes, length);
  return std::move(out.replace(kCrcAt, kCrcDigits, header_crc(out)));
}

Header parse_header(std::string_view bytes, bool verify) {
  const auto has = [&](std::size_t at, std::string_view mark) {
    return bytes.substr(std::min(at, bytes.size())).starts_with(mark);
  };
  const bool is_ours = has(kLengthBytes, kFirstMark) || has(kSecondMarkAt, kSecondMark);
  if (is_ours && verify && !has(kCrcAt, header_crc(bytes))) damaged("it fails its checksum");
  if (is_ours && !has(kVersionAt, kVersion) && !has(kVersionAt, kVersionWithArrays)) {
    throw FormatError("a newer tensorkeep wrote it",
                      "Upgrade tensorkeep, or read its tensors with safetensors");
  }

  Header header;
  Collector collector(header);
  if (!nlohmann::json::sax_parse(bytes.substr(kLengthBytes), &collector)) {
    damaged("it is not a table of tensors");
  }
  if (is_ours) {
    header.structure = from_hex(header.metadata[std::string(kStructureKey)]);
    const auto checksums = from_hex(header.metadata[std::string(kChecksumsKey)]);
    if (!header.structure || !checksums) damaged("tensorkeep's own entries are malformed");
    if (verify) assign_checksums(header.entries, *checksums);
  }
  std::erase_if(header.metadata, [](const auto& entry) { return is_our_key(entry.first); });
  return header;
}

}  // namespace tensorkeep::safetensors
