#include <cmath>
#include <numeric>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "formats/pickle/latin1.hpp"
#include "value/number_kernels.hpp"

namespace tensorkeep::testing {
namespace {

/// Runs `check` with each instruction set that this processor has.
template <class Check>
void for_each_target(const Check& check) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Kernels, EverySmallFloatSurvivesWidening) {
  std::vector<std::uint16_t> codes(0xFFFF);
  std::iota(codes.begin(), codes.end(), 0);
  for_each_target([&] {
    for (const DType dtype : {DType::Float16, DType::BFloat16}) {
      std::vector<float> floats(codes.size());
      std::vector<std::uint16_t> back(codes.size());
      const auto wide = std::as_writable_bytes(std::span(floats));
      kernels::cast(dtype, DType::Float32, std::as_bytes(std::span(codes)), wide);
      kernels::cast(DType::Float32, dtype, wide, std::as_writable_bytes(std::span(back)));
      EXPECT_EQ(floats[1], dtype == DType::Float16 ? 0x1p-24F : 0x1p-133F);
      for (const std::uint16_t code : codes)
        ASSERT_EQ(back[code], std::isnan(floats[code]) ? 0x7FFF : code);
    }
  });
}

TEST(Kernels, SumsCountEachValueOnce) {
  std::vector<double> before(21);
  std::iota(before.begin(), before.end(), 1);
  std::vector<double> after = before;
  after.front() += 3;
  after.back() -= 4;
  for_each_target([&] {
    const kernels::Changes changes = kernels::sum_changes(before, after);
    EXPECT_EQ(std::tie(changes.count, changes.largest, changes.squares, changes.squares_before),
              std::tuple(2U, 4.0, 25.0, 3311.0));
    const kernels::Spread spread = kernels::spread_of(before);
    EXPECT_EQ(std::tie(spread.min, spread.max, spread.mean, spread.squares),
              std::tuple(1.0, 21.0, 11.0, 770.0));
  });
}

TEST(Kernels, BytesTravelAsText) {
  std::string bytes;
  std::string text;
  for (unsigned i = 0; i < 5001; ++i) {
    const unsigned code = i * i * 2654435761U >> 24;
    bytes += static_cast<char>(code);
    if (code >= 0x80) text += static_cast<char>(0xC0 | code >> 6);
    text += static_cast<char>(code >= 0x80 ? code & 0xBF : code);
  }
  for_each_target([&] {
    EXPECT_EQ(latin1_to_utf8(bytes), text);
    EXPECT_EQ(utf8_to_latin1(text), bytes);
  });
}

}  // namespace
}  // namespace tensorkeep::testing
