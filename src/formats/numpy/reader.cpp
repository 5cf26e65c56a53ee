#include <algorithm>
#include <charconv>

#include "base/limits.hpp"
#include "base/little_endian.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/torch/pickle.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/context.hpp"
#include "value/numpy.hpp"
#include "value/views.hpp"

// An .npy is a signature, a version, the length of a header, and the header, which is Python
// source:
//
//   {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
//
// The elements follow, or if they are objects, a pickle of the whole array.

namespace tensorkeep {
namespace {

constexpr std::string_view kSignature = "\x93NUMPY";
constexpr std::string_view kSuffix = ".npy";

struct Header {
  std::string dtype{};  ///< Such as "<f4", or empty if it has fields.
  bool is_fortran = false;
  Shape shape{};
  std::uint64_t size = 0;  ///< Of all that comes before the elements.
};

[[noreturn]] void damaged() { throw CorruptError("the header of a NumPy array is damaged"); }

/// From the start of the key's value on. A field of a structured dtype is never followed by a
/// colon.
std::string_view value_of(std::string_view text, std::string_view key) {
  const std::size_t at = text.find(key);
  const std::size_t start = text.find_first_not_of(' ', std::min(at, text.size()) + key.size());
  if (start == std::string_view::npos) damaged();
  return text.substr(start);
}

Shape parse_shape(std::string_view text) {
  if (!text.starts_with('(') || text.find(')') == std::string_view::npos) damaged();
  text = text.substr(1, text.find(')') - 1);
  Shape shape;
  // Python 2 wrote an L after some numbers.
  for (std::size_t at = 0; (at = text.find_first_not_of(" ,L", at)) != std::string_view::npos;) {
    const auto [end, error] =
        std::from_chars(text.data() + at, text.data() + text.size(), shape.emplace_back());
    if (error != std::errc() || shape.size() > limits::kRank) damaged();
    at = end - text.data();
  }
  return shape;
}

Header read_header(const Source& source) {
  constexpr std::uint64_t kLongest = 1 << 20;
  const std::string start = source.read_string(0, std::min<std::uint64_t>(12, source.size()));
  if (!start.starts_with(kSignature)) damaged();
  const auto version = get<std::uint8_t>(start, kSignature.size());
  if (version < 1 || version > 3) throw FormatError("it is a NumPy array of an unknown version");
  const std::uint64_t length =
      version == 1 ? get<std::uint16_t>(start, 8) : get<std::uint32_t>(start, 8);
  if (length > kLongest) damaged();
  const std::uint64_t begin = version == 1 ? 10 : 12;
  const std::string text = source.read_string(begin, length);

  Header header{.is_fortran = value_of(text, "'fortran_order':").starts_with("True"),
                .shape = parse_shape(value_of(text, "'shape':")),
                .size = begin + length};
  const std::string_view dtype = value_of(text, "'descr':");
  if (dtype.starts_with('\'')) header.dtype = dtype.substr(1, dtype.find('\'', 1) - 1);
  return header;
}

class ArrayReader {
 public:
  ArrayReader(Graph& graph, std::uint64_t file_size) : graph_(graph), budget_(file_size) {}

  /// `content` is the whole .npy. Returns the array, and where it ends.
  std::pair<Node*, std::uint64_t> read(const Header& header, const StoragePtr& content) {
    const StoragePtr rest = slice(content, header.size, content->size() - header.size);
    const std::string_view code =
        std::string_view(header.dtype).substr(header.dtype.empty() ? 0 : 1);
    if (const std::optional<DType> dtype = dtype_of_code(code)) {
      const Tensor tensor = of_numbers(header, *dtype, rest);
      return {graph_.add(tensor), header.size + tensor.storage->size()};
    }
    if (code == "O") return {of_objects(rest), content->size()};
    if (code.find_first_of("USMm") == 0) return {of_text_or_times(header, rest), content->size()};
    const Tensor unknown = tensor_of_unknown_dtype(
        graph_, code.empty() ? "structured" : header.dtype, header.shape, rest);
    check_bounds(unknown);
    return {graph_.add(unknown), content->size()};
  }

 private:
  static Tensor of_numbers(const Header& header, DType dtype, const StoragePtr& rest) {
    Tensor tensor{.dtype = dtype,
                  .array = ArrayKind::Numpy2,
                  .shape = header.shape,
                  .strides = Shape(header.shape.size())};
    check_bounds(tensor);  // So that the strides cannot overflow.
    tensor.strides =
        header.is_fortran ? fortran_strides(header.shape) : contiguous_strides(header.shape);
    if (tensor.extent() > rest->size())
      throw CorruptError("a NumPy array is truncated", "Copy or download it again");
    tensor.storage = slice(rest, 0, tensor.extent());
    if (header.dtype.starts_with('>')) tensor.storage = swap_bytes(tensor.storage, dtype);
    return tensor;
  }

  Node* of_objects(const StoragePtr& rest) {
    const SourcePtr pickle = storage_source(own(in_memory(rest)));
    Cursor input(*pickle);
    return read_torch_pickle(input, graph_, {.budget = &budget_});
  }

  // As pickle's protocol 5 has it.
  Node* of_text_or_times(const Header& header, const StoragePtr& rest) {
    const auto call = [&](Name function, Items args) {
      return graph_.add(Object{.callee = graph_.add(std::move(function)),
                               .args = graph_.add(Tuple{std::move(args)})});
    };
    Tuple shape;
    for (const std::int64_t size : header.shape) shape.items.push_back(graph_.add(size));
    return call({"numpy._core.numeric", "_frombuffer"},
                {graph_.add(Bytes{in_memory(rest), true}),
                 call({"numpy", "dtype"}, {graph_.text(header.dtype)}),
                 graph_.add(std::move(shape)), graph_.text(header.is_fortran ? "F" : "C")});
  }

  std::string in_memory(const StoragePtr& bytes) {
    budget_.spend(bytes->size() / kArrayDiscount, "inflating its arrays of text and objects");
    return read_verified(bytes);
  }

  Graph& graph_;
  Budget budget_;
};

}  // namespace

bool starts_as_npy(std::string_view head) { return head.starts_with(kSignature); }

File read_npy(const SourcePtr& source, const ReadOptions& /*options*/) {
  File file{.format = Format::Numpy};
  const auto [array, end] =
      ArrayReader(file.graph, source->size())
          .read(read_header(*source), range_of(source, 0, source->size(), "its data"));
  file.graph.set_root(array);
  file.size = end;
  return file;
}

bool is_npz(const ZipReader& zip) {
  return !zip.records().empty() && std::ranges::all_of(zip.records(), [](const auto& record) {
    return record.name.ends_with(kSuffix);
  });
}

void read_npz(const ZipReader& zip, const ReadOptions& options, File& file) {
  ArrayReader reader(file.graph, file.size);
  Dict arrays;
  for (const ZipReader::Record& record : zip.records()) {
    const std::string name = record.name.substr(0, record.name.size() - kSuffix.size());
    try {
      with_context([&] { return in_quotes(name); },
                   [&] {
                     // Opened apart, so that an inflater's buffers do not outlive the header.
                     const Header header = read_header(*storage_source(zip.open(record)));
                     Node* array = reader.read(header, zip.open(record)).first;
                     arrays.pairs.emplace_back(file.graph.text(name), array);
                   });
    } catch (const CorruptError&) {
      if (!options.salvage) throw;
      file.lost.push_back(name);
    }
  }
  file.format = Format::Numpy;
  file.graph.set_root(file.graph.add(std::move(arrays)));
}

}  // namespace tensorkeep
