#pragma once

#include <cstdint>
#include <string_view>

// The constants of the zip format that the reader and the writer share.
namespace tensorkeep::zip {

constexpr std::string_view kLocalSignature = "PK\x03\x04";
constexpr std::string_view kDescriptorSignature = "PK\x07\x08";
constexpr std::string_view kEntrySignature = "PK\x01\x02";
constexpr std::string_view kEnd64Signature = "PK\x06\x06";
constexpr std::string_view kLocatorSignature = "PK\x06\x07";
constexpr std::string_view kEndSignature = "PK\x05\x06";

// Sizes without the variable parts.
constexpr std::size_t kLocalBytes = 30;
constexpr std::size_t kEntryBytes = 46;
constexpr std::size_t kEnd64Bytes = 56;
constexpr std::size_t kLocatorBytes = 20;
constexpr std::size_t kEndBytes = 22;
/// With its signature, and sizes of 32 or of 64 bits.
constexpr std::size_t kShortDescriptor = 16;
constexpr std::size_t kLongDescriptor = 24;
/// As much of a descriptor as it takes to know one: its signature, its CRC and one size.
constexpr std::size_t kDescriptorCrcAndSize = 12;

constexpr std::uint16_t kStored = 0;
constexpr std::uint16_t kDeflated = 8;

constexpr std::uint16_t kEncrypted = 1;
constexpr std::uint16_t kHasDescriptor = 8;
/// The flags of the records that torch and we write.
constexpr std::uint16_t kDescriptorAndUtf8 = 0x0808;
/// The extra field with which torch aligns a record's data, and the byte that fills it.
constexpr std::string_view kPaddingField = "FB";
constexpr char kPadding = 'Z';

/// A 32-bit field with this value has its real one in the zip64 extra field.
constexpr std::uint32_t kSeeZip64 = 0xFFFFFFFF;
constexpr std::uint16_t kZip64Field = 1;

}  // namespace tensorkeep::zip
