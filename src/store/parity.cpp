#include "store/parity.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include <isa-l/erasure_code.h>

#include "base/little_endian.hpp"
#include "io/checksum.hpp"

namespace tensorkeep::store {
namespace {

constexpr std::uint64_t kStripeSectors = kStripeBytes / kSectorBytes;

using Matrix = std::vector<unsigned char>;
using Sectors = std::vector<unsigned char*>;

/// How many sectors of each kind a stripe has.
struct Geometry {
  explicit Geometry(std::uint64_t content_size)
      : data(static_cast<int>((content_size + kSectorContent - 1) / kSectorContent)),
        parity(std::max(2, (data + 49) / 50)) {}

  std::uint64_t bytes() const { return (data + parity) * kSectorBytes; }

  /// The weight of a data sector in a parity sector. Every square of a Cauchy matrix has an
  /// inverse.
  unsigned char weight(int parity_sector, int data_sector) const {
    return gf_inv(static_cast<unsigned char>((data + parity_sector) ^ data_sector));
  }

  int data;
  int parity;
};

unsigned char* sector_at(char* stripe, std::uint64_t number) {
  return reinterpret_cast<unsigned char*>(stripe + number * kSectorBytes);
}

/// Makes each of `outputs` the sum of `inputs`, weighted by its row of `matrix`.
void multiply(Matrix matrix, Sectors inputs, Sectors outputs) {
  const auto columns = static_cast<int>(inputs.size());
  const auto rows = static_cast<int>(outputs.size());
  Matrix tables(32 * matrix.size());
  ec_init_tables(columns, rows, matrix.data(), tables.data());
  ec_encode_data(kSectorContent, columns, rows, tables.data(), inputs.data(), outputs.data());
}

std::uint32_t checksum_of(const char* sector, std::uint64_t number, std::uint32_t seed) {
  return crc32(std::as_bytes(std::span(sector, kSectorBytes - 4)),
               seed + static_cast<std::uint32_t>(number));
}

bool is_intact(const char* sector, std::uint64_t number, std::uint32_t seed) {
  return get<std::uint32_t>({sector, kSectorBytes}, kSectorBytes - 4) ==
         checksum_of(sector, number, seed);
}

/// Adds the parity and the checksums to a stripe that has its content.
void seal(char* stripe, std::uint32_t content_size, std::uint64_t number, std::uint32_t seed) {
  const Geometry geometry(content_size);
  Matrix matrix;
  Sectors data;
  Sectors parity;
  for (int i = 0; i < geometry.data; ++i) data.push_back(sector_at(stripe, i));
  for (int row = 0; row < geometry.parity; ++row) {
    parity.push_back(sector_at(stripe, geometry.data + row));
    for (int i = 0; i < geometry.data; ++i) matrix.push_back(geometry.weight(row, i));
  }
  multiply(std::move(matrix), std::move(data), std::move(parity));
  for (int i = 0; i < geometry.data + geometry.parity; ++i) {
    char* sector = stripe + i * kSectorBytes;
    std::memcpy(sector + kSectorContent, &content_size, 4);
    const std::uint32_t checksum = checksum_of(sector, number * kStripeSectors + i, seed);
    std::memcpy(sector + kSectorContent + 4, &checksum, 4);
  }
}

/// Works out the `lost` data sectors from the others and from as many parity sectors, `rows`.
void solve(char* stripe, const Geometry& geometry, const std::vector<int>& lost,
           const std::vector<int>& rows) {
  const auto count = static_cast<int>(lost.size());
  Matrix square;
  for (const int row : rows) {
    for (const int sector : lost) square.push_back(geometry.weight(row, sector));
  }
  Matrix inverse(square.size());
  gf_invert_matrix(square.data(), inverse.data(), count);

  // In this field, adding the share of the intact data to a parity sector takes it out.
  Sectors inputs;
  for (const int row : rows) inputs.push_back(sector_at(stripe, geometry.data + row));
  std::vector<int> intact;
  for (int sector = 0; sector < geometry.data; ++sector) {
    if (std::ranges::count(lost, sector) > 0) continue;
    intact.push_back(sector);
    inputs.push_back(sector_at(stripe, sector));
  }
  Matrix matrix;
  Sectors outputs;
  for (int i = 0; i < count; ++i) {
    outputs.push_back(sector_at(stripe, lost[i]));
    const auto weights = std::span(inverse).subspan(std::size_t{lost.size()} * i, count);
    matrix.insert(matrix.end(), weights.begin(), weights.end());
    for (const int sector : intact) {
      unsigned char& sum = matrix.emplace_back();
      for (int j = 0; j < count; ++j) sum ^= gf_mul(weights[j], geometry.weight(rows[j], sector));
    }
  }
  multiply(std::move(matrix), std::move(inputs), std::move(outputs));
}

/// The sector of the file that holds a byte of its content.
std::uint64_t sector_with(std::uint64_t offset) {
  return offset / kStripeContent * kStripeSectors + offset % kStripeContent / kSectorContent;
}

/// Calls `use` with each sector's number, and where and how long its share of a range is.
template <class Use>
void for_each_sector(std::uint64_t offset, std::uint64_t count, const Use& use) {
  for (const std::uint64_t end = offset + count; offset < end;) {
    const std::uint64_t skip = offset % kSectorContent;
    const std::uint64_t size = std::min(kSectorContent - skip, end - offset);
    use(sector_with(offset), skip, size);
    offset += size;
  }
}

}  // namespace

std::uint64_t protected_size(std::uint64_t content_size) {
  const std::uint64_t rest = content_size % kStripeContent;
  return content_size / kStripeContent * kStripeBytes + (rest > 0 ? Geometry(rest).bytes() : 0);
}

void protect(std::string_view content, std::uint64_t first_stripe, std::uint32_t seed,
             std::string& sectors) {
  sectors.resize(protected_size(content.size()));
  for (std::uint64_t i = 0; i * kStripeContent < content.size(); ++i) {
    const std::string_view part = content.substr(i * kStripeContent, kStripeContent);
    char* stripe = &sectors[i * kStripeBytes];
    for_each_sector(0, part.size(), [&](std::uint64_t number, auto /*skip*/, std::uint64_t size) {
      char* sector = stripe + number * kSectorBytes;
      part.copy(sector, size, number * kSectorContent);
      std::fill(sector + size, sector + kSectorContent, '\0');
    });
    seal(stripe, static_cast<std::uint32_t>(part.size()), first_stripe + i, seed);
  }
}

ProtectedFile ProtectedFile::measured(SourcePtr sectors, std::uint32_t seed) {
  ProtectedFile file(std::move(sectors), 0, seed);
  // Each sector knows the size of its stripe. Of the last five, one is intact if the file can heal.
  std::array<char, kSectorBytes> sector{};
  const std::uint64_t count = file.sectors_->size() / kSectorBytes;
  for (std::uint64_t number = count; number > 0 && count - number < 5;) {
    file.read_sectors(--number * kSectorBytes, sector);
    const auto size = get<std::uint32_t>({sector.data(), sector.size()}, kSectorContent);
    if (!is_intact(sector.data(), number, seed) || size > kStripeContent) continue;
    file.size_ = number / kStripeSectors * kStripeContent + size;
    break;
  }
  return file;
}

void ProtectedFile::read_sectors(std::uint64_t offset, std::span<char> out) const {
  const std::uint64_t present =
      std::min<std::uint64_t>(out.size(), sectors_->size() - std::min(offset, sectors_->size()));
  std::ranges::fill(out.subspan(present), '\0');
  try {
    if (present > 0) sectors_->read(offset, std::as_writable_bytes(out.first(present)));
  } catch (const std::filesystem::filesystem_error& error) {
    // So a disk says that it has lost a sector. From a server, it is a failed request.
    if (error.code() != std::errc::io_error || sectors_->access() != Access::Parallel) throw;
    std::ranges::fill(out, '\0');
    for (std::size_t at = 0; out.size() > kSectorBytes && at < out.size(); at += kSectorBytes)
      read_sectors(offset + at, out.subspan(at, kSectorBytes));
  }
}

Stripe ProtectedFile::stripe(std::uint64_t number) const {
  const auto content_size =
      static_cast<std::uint32_t>(std::min(kStripeContent, size_ - number * kStripeContent));
  const Geometry geometry(content_size);
  Stripe stripe{std::string(geometry.bytes(), '\0')};
  read_sectors(number * kStripeBytes, stripe.sectors);
  std::vector<int> lost;
  std::vector<int> rows;
  for (int i = 0; i < geometry.data + geometry.parity; ++i) {
    const bool is_good =
        is_intact(&stripe.sectors[i * kSectorBytes], number * kStripeSectors + i, seed_);
    if (!is_good) ++stripe.damaged;
    if (!is_good && i < geometry.data) lost.push_back(i);
    if (is_good && i >= geometry.data && rows.size() < lost.size())
      rows.push_back(i - geometry.data);
  }
  stripe.is_lost = rows.size() < lost.size();
  if (stripe.is_lost || stripe.damaged == 0) return stripe;
  if (!lost.empty()) solve(stripe.sectors.data(), geometry, lost, rows);
  seal(stripe.sectors.data(), content_size, number, seed_);
  return stripe;
}

bool ProtectedFile::read_intact(std::uint64_t offset, std::uint64_t count,
                                std::string& content) const {
  if (count == 0) {
    content.clear();
    return true;
  }
  const std::uint64_t first = sector_with(offset);
  content.resize((sector_with(offset + count - 1) + 1 - first) * kSectorBytes);
  read_sectors(first * kSectorBytes, content);
  bool is_good = true;
  char* end = content.data();
  for_each_sector(offset, count, [&](std::uint64_t number, std::uint64_t skip, std::uint64_t size) {
    const char* sector = &content[(number - first) * kSectorBytes];
    is_good = is_good && is_intact(sector, number, seed_);
    std::memmove(end, sector + skip, size);
    end += size;
  });
  content.resize(count);
  return is_good;
}

bool ProtectedFile::read(std::uint64_t offset, std::uint64_t count, std::string& content) const {
  if (read_intact(offset, count, content)) return true;
  content.clear();
  bool is_good = true;
  Stripe healed;
  for_each_sector(offset, count, [&](std::uint64_t number, std::uint64_t skip, std::uint64_t size) {
    if (healed.sectors.empty() || number % kStripeSectors == 0)
      healed = stripe(number / kStripeSectors);
    const char* sector = &healed.sectors[number % kStripeSectors * kSectorBytes];
    is_good = is_good && is_intact(sector, number, seed_);
    content.append(sector + skip, size);
  });
  return is_good;
}

}  // namespace tensorkeep::store
