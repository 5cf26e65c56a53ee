#include "streams.hpp"

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "api/locator.hpp"

namespace tensorkeep::python {
namespace {

std::size_t read_into(const nb::object& reader, std::uint64_t offset, std::span<std::byte> out) {
  const nb::gil_scoped_acquire gil;
  const nb::object count =
      with_memoryview(out, [&](nb::handle view) { return reader.attr("read")(offset, view); });
  return std::min(out.size(), nb::cast<std::size_t>(count));
}

class ReaderSource final : public Source {
 public:
  explicit ReaderSource(nb::handle reader)
      : reader_(share(reader)),
        size_(nb::cast<std::uint64_t>(reader.attr("size"))),
        is_sequential_(nb::cast<bool>(reader.attr("is_sequential"))) {}

  std::uint64_t size() const override { return size_; }
  Access access() const override { return is_sequential_ ? Access::Sequential : Access::Latent; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    std::unique_lock lock(position_, std::defer_lock);
    if (is_sequential_) lock.lock();
    return read_into(*reader_, offset, out.first(std::min(out.size(), kChunkBytes)));
  }

  Shared reader_;
  std::uint64_t size_;
  bool is_sequential_;
  mutable std::mutex position_;
};

class WriterSink final : public Sink {
 public:
  explicit WriterSink(Shared writer) : writer_(std::move(writer)) {}

  ~WriterSink() override {
    if (is_committed_) return;
    const nb::gil_scoped_acquire gil;
    // The error that brought us here is the one to report.
    const nb::error_scope pending;
    Py_XDECREF(PyObject_CallMethod(writer_->ptr(), "abort", nullptr));
    PyErr_Clear();
  }

  // Even a file that can seek may be in append mode, or compress what it is given.
  bool can_seek() const override { return false; }

  void reserve(std::uint64_t size) override {
    const nb::gil_scoped_acquire gil;
    writer_->attr("begin")(size);
  }

  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    const nb::gil_scoped_acquire gil;
    // A copy, because file objects may keep what they are given.
    writer_->attr("write")(nb::bytes(bytes.data(), bytes.size()));
  }

  void commit() override {
    const nb::gil_scoped_acquire gil;
    writer_->attr("commit")();
    is_committed_ = true;
  }

 private:
  Shared writer_;
  bool is_committed_ = false;
};

class CallbackStorage final : public Storage {
 public:
  CallbackStorage(nb::handle read, std::uint64_t size) : read_(share(read)), size_(size) {}

  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const nb::gil_scoped_acquire gil;
    with_memoryview(out, [&](nb::handle view) { return (*read_)(offset, view); });
  }

 private:
  Shared read_;
  std::uint64_t size_;
};

SourcePtr make_source(nb::handle target) {
  if (const nb::object descriptor = target.attr("descriptor"); !descriptor.is_none()) {
    return skip_bytes(open_descriptor(nb::cast<int>(descriptor), to_utf8(target.attr("name"))),
                      nb::cast<std::uint64_t>(target.attr("start")));
  }
  if (!target.attr("size").is_none()) {
    constexpr std::size_t kEndBytes = std::size_t{32} << 10;
    const SourcePtr source = std::make_shared<ReaderSource>(target);
    return source->access() == Access::Latent ? keep_ends(source, kEndBytes) : source;
  }
  return without_gil([reader = share(target)] {
    return spool([&](std::span<std::byte> out) { return read_into(*reader, 0, out); });
  });
}

class RemoteDirectory final : public Directory {
 public:
  explicit RemoteDirectory(nb::handle folder)
      : folder_(share(folder)), location_(to_utf8(folder.attr("name"))) {}

  std::filesystem::path location() const override { return location_; }

  std::vector<std::string> list() const override {
    const nb::gil_scoped_acquire gil;
    std::vector<std::string> names;
    for (const nb::handle name : folder_->attr("list")()) names.push_back(to_utf8(name));
    return names;
  }

  SourcePtr open(const std::string& name) const override {
    const nb::gil_scoped_acquire gil;
    return make_source(folder_->attr("open")(to_str(name)));
  }

  std::unique_ptr<Sink> create(const std::string& name) const override {
    const nb::gil_scoped_acquire gil;
    return std::make_unique<WriterSink>(share(folder_->attr("create")(to_str(name))));
  }

  void remove(const std::string& name) const override {
    const nb::gil_scoped_acquire gil;
    folder_->attr("remove")(to_str(name));
  }

 private:
  Shared folder_;
  std::string location_;
};

}  // namespace

std::filesystem::path to_path(nb::handle bytes) {
  char* text = nullptr;
  // Without a length, this refuses a path with a null byte in it.
  if (PyBytes_AsStringAndSize(bytes.ptr(), &text, nullptr) != 0) throw nb::python_error();
  return text;
}

DirectoryPtr make_directory(nb::handle folder) {
  if (nb::isinstance<nb::bytes>(folder)) return local_directory(to_path(folder));
  return std::make_shared<RemoteDirectory>(folder);
}

File read_target(nb::handle target, bool verify) {
  if (nb::isinstance<nb::tuple>(target)) {
    const nb::object file = target[1];
    const SourcePtr source = file.is_none() ? nullptr : make_source(file);
    return without_gil([&, folder = make_directory(nb::object(target[0]))] {
      return source ? read_file_in(*folder, source, verify) : read_folder(*folder, verify);
    });
  }
  if (nb::isinstance<nb::bytes>(target)) {
    return without_gil([&, path = to_path(target)] { return open_unlabelled(path, verify); });
  }
  return without_gil([&, source = make_source(target)] { return read_file(source, verify); });
}

SinkOpener make_sink_opener(nb::handle target) {
  if (nb::isinstance<nb::bytes>(target))
    return [path = to_path(target)] { return open_sink(path); };
  return [writer = share(target)] { return std::make_unique<WriterSink>(writer); };
}

StoragePtr callback_storage(nb::handle read, std::uint64_t size) {
  return std::make_shared<CallbackStorage>(read, size);
}

Transfer make_transfer(StoragePtr from, nb::handle destination) {
  Transfer transfer{std::move(from)};
  if (nb::isinstance<nb::int_>(destination)) {
    transfer.memory = static_cast<std::byte*>(PyLong_AsVoidPtr(destination.ptr()));
    if (!transfer.memory && transfer.from->size() > 0) {
      throw nb::value_error("torch gave a tensor without memory");
    }
  } else if (!destination.is_none()) {
    transfer.consumer = [write = share(destination)](std::uint64_t offset, auto bytes) {
      const nb::gil_scoped_acquire gil;
      // ctypes gives no address for memory that is read-only. Nothing writes to it.
      const std::span writable(const_cast<std::byte*>(bytes.data()), bytes.size());
      with_memoryview(writable, [&](nb::handle view) { return (*write)(offset, view); });
    };
  }
  return transfer;
}

}  // namespace tensorkeep::python
