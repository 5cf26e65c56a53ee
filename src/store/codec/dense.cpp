#include "store/codec/dense.hpp"

#include <numeric>

#include "store/codec/dense_kernels.hpp"
#include "store/wire.hpp"

namespace tensorkeep::store {
namespace {

using namespace dense;

using Counts = std::array<std::uint32_t, kContexts * kSymbols>;

Rows rows_of(ByteSpan base, ElementLayout layout, std::uint8_t top_exponent) {
  return {base.data(), base.size() / layout.width / kStates * kStates, layout, top_exponent};
}

Counts count_keys(std::span<const std::uint16_t> keys) {
  // In four tables, so that a common key does not wait for its own last increment.
  std::array<Counts, 4> tables{};
  for (std::size_t i = 0; i < keys.size(); i += tables.size()) {
    for (std::size_t table = 0; table < tables.size(); ++table) ++tables[table][keys[i + table]];
  }
  Counts counts{};
  for (const Counts& table : tables)
    std::ranges::transform(counts, table, counts.begin(), std::plus());
  return counts;
}

/// Turns counts into frequencies that sum to kScale, and are 0 only where the counts were.
void normalize(std::span<std::uint32_t> counts) {
  const std::uint32_t total = std::reduce(counts.begin(), counts.end());
  if (total == 0) return;
  std::uint32_t sum = 0;
  for (std::uint32_t& count : counts) {
    if (count > 0) count = std::max(1U, (count * kScale + total / 2) / total);
    sum += count;
  }
  for (; sum > kScale; --sum) --*std::ranges::max_element(counts);
  *std::ranges::max_element(counts) += kScale - sum;
}

/// Writes one context's frequencies, and fills its part of the encoder's table.
void put_frequencies(std::span<const std::uint32_t> frequencies, std::int32_t* table,
                     std::string& out) {
  std::size_t end = frequencies.size();
  while (end > 0 && frequencies[end - 1] == 0) --end;
  put_number(out, end);
  std::uint32_t start = 0;
  for (std::size_t symbol = 0; symbol < end; ++symbol) {
    put_number(out, frequencies[symbol]);
    table[symbol] = encoder_entry(start, frequencies[symbol]);
    start += frequencies[symbol];
    if (frequencies[symbol] > 0) continue;
    const std::size_t first_zero = symbol;
    while (frequencies[symbol + 1] == 0) ++symbol;
    put_number(out, symbol - first_zero);
  }
}

/// An unused context keeps the entries of an earlier record, which are wrong but harmless.
void take_frequencies(FieldReader& input, std::int32_t* table) {
  const std::size_t end = input.number(kSymbols);
  std::uint32_t start = 0;
  for (std::uint32_t symbol = 0; symbol < end; ++symbol) {
    const auto frequency = static_cast<std::uint32_t>(input.number(kScale - start));
    std::iota(table + start, table + start + frequency, decoder_entry(symbol, frequency, 0));
    start += frequency;
    if (frequency == 0) symbol += input.number(kSymbols);
  }
  input.require(end == 0 || start == kScale);
}

void append(std::string& out, ByteSpan bytes) {
  out.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

}  // namespace

void encode_dense(ByteSpan chunk, ByteSpan base, ElementLayout layout, std::string& out) {
  // A few outliers must not use up the contexts.
  const Rows rows = rows_of(base, layout, exponent_quantile(base, layout, 0.99));
  auto* keys = scratch<std::uint16_t, struct Keys>(rows.count);
  find_keys(rows, chunk.data(), keys);
  Counts counts = count_keys({keys, rows.count});

  put(out, rows.top_exponent);
  std::array<std::int32_t, kContexts * kSymbols> table{};
  for (std::size_t first = 0; first < counts.size(); first += kSymbols) {
    const auto frequencies = std::span(counts).subspan(first, kSymbols);
    normalize(frequencies);
    put_frequencies(frequencies, &table[first], out);
  }
  States states{};
  auto* stream = scratch<std::uint16_t, struct Units>((rows.count / kStates + 1) * kRowUnits);
  const std::size_t units = encode(rows, chunk.data(), keys, table.data(), states, stream);
  append(out, std::as_bytes(std::span(states)));
  append(out, chunk.subspan(rows.count * layout.width));
  append(out, std::as_bytes(std::span(stream, units)));
}

void apply_dense(std::string_view difference, ElementLayout layout, std::span<std::byte> chunk) {
  FieldReader input(difference, "a record of the store");
  const Rows rows = rows_of(chunk, layout, input.fixed<std::uint8_t>());
  auto* table = scratch<std::int32_t, struct Slots>(kContexts * kScale);
  for (std::size_t context = 0; context < kContexts; ++context)
    take_frequencies(input, table + context * kScale);
  States states{};
  for (std::uint32_t& state : states) state = input.fixed<std::uint32_t>();
  const auto last_words = chunk.subspan(rows.count * layout.width);
  std::ranges::copy(std::as_bytes(std::span(input.bytes(last_words.size()))), last_words.begin());

  const std::string_view bytes = input.rest();
  const std::size_t units = bytes.size() / 2;
  auto* stream = scratch<std::uint16_t, struct Padded>(units + 2 * kRowUnits) + kRowUnits;
  std::memcpy(stream, bytes.data(), 2 * units);
  input.require(decode(rows, table, states, {stream, units}, chunk.data()));
}

}  // namespace tensorkeep::store
