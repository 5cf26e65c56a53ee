#include "streams.hpp"

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "errors.hpp"
#include "io/posix/files.hpp"
#include "io/posix/platform.hpp"

namespace tensorkeep::python {
namespace {

template <class Call>
decltype(auto) call_python(Owner owner, const Call& call) {
  if (owner == Owner::Driver) return call_driver(call);
  const nb::gil_scoped_acquire gil;
  return call();
}

std::size_t read_into(const nb::object& reader, Owner owner, std::uint64_t offset,
                      std::span<std::byte> out) {
  return call_python(owner, [&] {
    const nb::object count =
        with_memoryview(out, [&](nb::handle view) { return reader.attr("read")(offset, view); });
    return std::min(out.size(), nb::cast<std::size_t>(count));
  });
}

class ReaderSource final : public Source {
 public:
  ReaderSource(nb::handle reader, Owner owner)
      : reader_(share(reader)),
        owner_(owner),
        size_(nb::cast<std::uint64_t>(reader.attr("size"))),
        version_(to_utf8(reader.attr("version"))),
        is_sequential_(nb::cast<bool>(reader.attr("is_sequential"))),
        counts_requests_(nb::cast<bool>(reader.attr("counts_requests"))) {}

  std::uint64_t size() const override { return size_; }
  Access access() const override { return is_sequential_ ? Access::Sequential : Access::Latent; }
  bool is_remote() const override { return owner_ == Owner::Driver; }
  std::string version() const override { return version_; }
  bool counts_requests() const { return counts_requests_; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    std::unique_lock lock(position_, std::defer_lock);
    if (is_sequential_) lock.lock();
    if (!counts_requests_) out = out.first(std::min(out.size(), kChunkBytes));
    return read_into(*reader_, owner_, offset, out);
  }

  Shared reader_;
  Owner owner_;
  std::uint64_t size_;
  std::string version_;
  bool is_sequential_;
  bool counts_requests_;
  mutable std::mutex position_;
};

class WriterSink final : public Sink {
 public:
  WriterSink(nb::handle writer, Owner owner) : writer_(share(writer)), owner_(owner) {}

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
    call_python(owner_, [&] { writer_->attr("begin")(size); });
  }

  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    // A copy, because file objects may keep what they are given.
    call_python(owner_, [&] { writer_->attr("write")(nb::bytes(bytes.data(), bytes.size())); });
  }

  void commit() override {
    call_python(owner_, [&] { writer_->attr("commit")(); });
    is_committed_ = true;
  }

 private:
  Shared writer_;
  Owner owner_;
  bool is_committed_ = false;
};

/// Fills one bytes object, on all threads, and hands that over.
class WholeSink final : public Sink {
 public:
  WholeSink(nb::handle writer, Owner owner) : writer_(share(writer)), owner_(owner) {}

  bool can_seek() const override { return true; }

  void reserve(std::uint64_t size) override {
    const nb::gil_scoped_acquire gil;
    bytes_ = share(checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size))));
    memory_ = std::as_writable_bytes(std::span(PyBytes_AsString(bytes_->ptr()), size));
    platform::advise_huge_pages(memory_);
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    const auto place = memory_.subspan(offset, bytes.size());
    platform::prefault(place);
    std::ranges::copy(bytes, place.begin());
  }

  void commit() override {
    call_python(owner_, [&] {
      writer_->attr("write")(*std::exchange(bytes_, nullptr));
      writer_->attr("commit")();
    });
  }

 private:
  Shared writer_;
  Owner owner_;
  Shared bytes_;
  std::span<std::byte> memory_;
};

class DriverDirectory final : public Directory {
 public:
  explicit DriverDirectory(nb::handle driver) : driver_(share(driver)) {}

  std::string location(const std::string& name) const override {
    return call_driver([&] { return to_utf8(call("location", name)); });
  }
  Guarantees guarantees() const override {
    return call_driver([&] { return nb::cast<Guarantees>(driver_->attr("guarantees")()); });
  }
  std::vector<std::string> list() const override {
    return call_driver(
        [&] { return nb::cast<std::vector<std::string>>(driver_->attr("names")()); });
  }
  std::optional<Status> status(const std::string& name) const override {
    return call_driver([&] { return nb::cast<std::optional<Status>>(call("status", name)); });
  }
  DirectoryPtr subfolder(const std::string& name) const override {
    return call_driver([&] { return make_directory(call("subfolder", name)); });
  }
  SourcePtr open(const std::string& name) const override {
    return call_driver([&] { return make_source(call("open", name), Owner::Driver); });
  }
  std::unique_ptr<Sink> create(const std::string& name, Creation creation) const override {
    return call_driver([&] {
      return make_sink(call("create", name, creation == Creation::IfAbsent), Owner::Driver);
    });
  }
  void remove(const std::string& name) const override {
    call_driver([&] { call("remove", name); });
  }

 private:
  template <class... Others>
  nb::object call(const char* method, const std::string& name, Others... others) const {
    return driver_->attr(method)(to_str(name), others...);
  }

  Shared driver_;
};

}  // namespace

SourcePtr make_source(nb::handle reader, Owner owner) {
  if (const nb::object descriptor = reader.attr("descriptor"); !descriptor.is_none()) {
    return skip_bytes(open_descriptor(nb::cast<int>(descriptor), to_utf8(reader.attr("name"))),
                      nb::cast<std::uint64_t>(reader.attr("start")));
  }
  if (const nb::object content = reader.attr("content"); !content.is_none()) {
    const nb::bytes bytes(content);
    const std::span memory(static_cast<const std::byte*>(bytes.data()), bytes.size());
    return skip_bytes(storage_source(borrow(memory, share(bytes))),
                      nb::cast<std::uint64_t>(reader.attr("start")));
  }
  if (reader.attr("size").is_none()) {
    return without_gil([owner, stream = share(reader)] {
      return spool([&](std::span<std::byte> out) { return read_into(*stream, owner, 0, out); });
    });
  }
  constexpr std::size_t kEndBytes = std::size_t{32} << 10;
  const auto source = std::make_shared<ReaderSource>(reader, owner);
  if (source->access() != Access::Latent) return source;
  return keep_ends(source->counts_requests() ? read_ahead(source) : source, kEndBytes);
}

std::unique_ptr<Sink> make_sink(nb::handle writer, Owner owner) {
  if (nb::cast<bool>(writer.attr("takes_whole"))) return std::make_unique<WholeSink>(writer, owner);
  return std::make_unique<WriterSink>(writer, owner);
}

DirectoryPtr make_directory(nb::handle driver) { return std::make_shared<DriverDirectory>(driver); }

}  // namespace tensorkeep::python
