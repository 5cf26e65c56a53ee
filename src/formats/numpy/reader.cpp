#include <algorithm>
#include <charconv>

#include "base/limits.hpp"
#include "base/little_endian.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/pickle/latin1.hpp"
#include "formats/torch/files.hpp"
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
  std::string dtype{};   ///< Such as "<f4", or empty if it has fields.
  std::string fields{};  ///< Then the header from their list on.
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
  if (dtype.starts_with('['))
    header.fields = version == 3 ? std::string(dtype) : latin1_to_utf8(dtype);
  if (header.dtype.empty() && header.fields.empty()) damaged();
  return header;
}

/// Takes one value off the text: a string without escapes, an integer, or a list or tuple of those.
Node* parse_literal(std::string_view& text, Graph& graph, int depth = 0) {
  constexpr int kDeepest = 64;
  if (text.empty() || depth > kDeepest) damaged();
  const char opener = text.front();
  if (opener == '\'' || opener == '"') {
    const std::size_t end = text.find(opener, 1);
    if (end == std::string_view::npos) damaged();
    const std::string_view content = text.substr(1, end - 1);
    if (content.find('\\') != std::string_view::npos)
      throw FormatError("a field of a NumPy array has a name with an escape, which is not read");
    text.remove_prefix(end + 1);
    return graph.text(content);
  }
  if (opener != '[' && opener != '(') {
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc()) damaged();
    text.remove_prefix(end - text.data());
    return graph.add(number);
  }
  Items items;
  for (text.remove_prefix(1);; items.push_back(parse_literal(text, graph, depth + 1))) {
    text.remove_prefix(std::min(text.find_first_not_of(" ,L"), text.size()));
    if (text.starts_with(opener == '[' ? ']' : ')')) break;
  }
  text.remove_prefix(1);
  return opener == '[' ? graph.add(List{std::move(items)}) : graph.add(Tuple{std::move(items)});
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
    if (code == "O" || header.fields.find("'|O'") != std::string::npos)
      return {of_objects(rest), content->size()};
    return {of_anything_else(header, rest), content->size()};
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
    return read_plain_pickle(input, graph_, budget_);
  }

  // As pickle's protocol 5 has it.
  Node* of_anything_else(const Header& header, const StoragePtr& rest) {
    const auto call = [&](Name function, Items args) {
      return graph_.add(Object{.callee = graph_.add(std::move(function)),
                               .args = graph_.add(Tuple{std::move(args)})});
    };
    std::string_view fields = header.fields;
    Node* dtype = fields.empty() ? graph_.text(header.dtype) : parse_literal(fields, graph_);
    Tuple shape;
    for (const std::int64_t size : header.shape) shape.items.push_back(graph_.add(size));
    return call({"numpy._core.numeric", "_frombuffer"},
                {graph_.add(Bytes{in_memory(rest), true}), call({"numpy", "dtype"}, {dtype}),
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
  const auto [array, end] = ArrayReader(file.graph, source->size())
                                .read(read_header(*source), range_of(source, 0, source->size()));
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
