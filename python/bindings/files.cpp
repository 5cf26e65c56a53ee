#include "api/files.hpp"

#include "bindings.hpp"
#include "cli/run.hpp"
#include "errors.hpp"
#include "formats/registry.hpp"
#include "streams.hpp"
#include "tensorkeep/progress.hpp"
#include "tensorkeep/text.hpp"
#include "value.hpp"

namespace tensorkeep::python {
namespace {

using Resolver = nb::typed<nb::callable, Address(nb::bytes)>;
using Draw = nb::typed<nb::callable, nb::object(nb::str)>;

std::string to_name(const nb::bytes& name) {
  char* text = nullptr;
  // Without a length, this refuses a name with a null byte in it.
  if (PyBytes_AsStringAndSize(name.ptr(), &text, nullptr) != 0) throw nb::python_error();
  return text;
}

UrlResolver make_resolver(nb::handle resolve_url) {
  return [resolver = share(resolve_url)](const std::string& url) {
    return call_driver(
        [&] { return nb::cast<Address>((*resolver)(nb::bytes(url.data(), url.size()))); });
  };
}

std::optional<Format> format_named(const std::optional<std::string>& name) {
  if (!name) return std::nullopt;
  if (*name == "legacy") return Format::TorchLegacy;
  return *name == "safetensors" ? Format::Safetensors : Format::TorchZip;
}

struct Parsed {
  Value root;

  const File& file() const { return root.document->file; }
};

struct Progress {
  std::shared_ptr<ProgressBar> bar;
};

void bind_progress(nb::module_& module) {
  nb::class_<Progress>(module, "ProgressBar", "include/tensorkeep/progress.hpp documents it.")
      .def(
          "__init__",
          [](Progress* self, const Draw& draw) {
            new (self)
                Progress{std::make_shared<ProgressBar>([draw = share(draw)](std::string_view text) {
                  const nb::gil_scoped_acquire gil;
                  (*draw)(to_str(text));
                })};
          },
          "draw"_a)
      .def(
          "watch",
          [](const Progress& self, const Address& address) {
            return with_progress(address, self.bar);
          },
          "address"_a)
      .def("finish", [](const Progress& self) { without_gil([&] { self.bar->finish(); }); });
}

void bind_directory_structs(nb::module_& module) {
  using Status = Directory::Status;
  using Guarantees = Directory::Guarantees;
  nb::class_<Status>(module, "Status")
      .def(
          "__init__",
          [](Status* self, bool is_folder, std::uint64_t size) {
            new (self) Status{is_folder ? Status::Kind::Folder : Status::Kind::File, size};
          },
          "is_folder"_a, "size"_a)
      .def_prop_ro("is_folder",
                   [](const Status& self) { return self.kind == Status::Kind::Folder; })
      .def_ro("size", &Status::size);
  nb::class_<Guarantees>(module, "Guarantees")
      .def(nb::init<bool, bool>(), "replaces_atomically"_a = false, "creates_exclusively"_a = false)
      .def_ro("replaces_atomically", &Guarantees::replaces_atomically)
      .def_ro("creates_exclusively", &Guarantees::creates_exclusively);
}

struct OpenFile {
  SourcePtr source;
};

struct NewFile {
  std::shared_ptr<Sink> sink;

  Sink& get() const {
    if (!sink) throw std::logic_error("the sink has been committed");
    return *sink;
  }

  std::shared_ptr<Sink> take() {
    get();
    return std::exchange(sink, nullptr);
  }
};

// Python reaches a Directory through these, and so does the suite that every driver passes.
void bind_directory_access(nb::class_<Address>& address, nb::module_& module) {
  nb::class_<OpenFile>(module, "Source")
      .def_prop_ro("size", [](const OpenFile& self) { return self.source->size(); })
      .def_prop_ro("version", [](const OpenFile& self) { return to_str(self.source->version()); })
      .def(
          "read",
          [](const OpenFile& self, std::uint64_t offset, std::uint64_t count) {
            const std::string bytes =
                without_gil([&] { return self.source->read_string(offset, count); });
            return nb::bytes(bytes.data(), bytes.size());
          },
          "offset"_a, "count"_a);
  nb::class_<NewFile>(module, "Sink", "Dropping one without a commit abandons it.")
      .def(
          "write_all",
          [](const NewFile& self, const nb::bytes& data) {
            const std::span bytes(static_cast<const std::byte*>(data.data()), data.size());
            without_gil([&] {
              self.get().reserve(bytes.size());
              self.get().write(0, bytes);
            });
          },
          "data"_a)
      .def("commit", [](NewFile& self) {
        // A failure abandons it now. The garbage collector might do so on the driver's own thread.
        without_gil([&] { self.take()->commit(); });
      });

  const auto released = nb::call_guard<nb::gil_scoped_release>();
  address
      .def(
          "child",
          [](const Address& self, const std::string& name) {
            return Address{self.as_folder(), name};
          },
          "name"_a, released)
      .def(
          "names", [](const Address& self) { return self.as_folder()->list(); }, released)
      .def(
          "guarantees", [](const Address& self) { return self.folder->guarantees(); }, released)
      .def(
          "status", [](const Address& self) { return self.folder->status(self.name); }, released)
      .def(
          "make_parent", [](const Address& self) { self.folder->make(); }, released)
      .def(
          "open", [](const Address& self) { return OpenFile{self.folder->open(self.name)}; },
          released)
      .def(
          "create",
          [](const Address& self, bool if_absent) {
            return NewFile{self.folder->create(self.name, if_absent
                                                              ? Directory::Creation::IfAbsent
                                                              : Directory::Creation::Replace)};
          },
          "if_absent"_a = false, released)
      .def("remove", [](const Address& self) { self.folder->remove(self.name); }, released);
}

void bind_addresses(nb::module_& module) {
  bind_directory_structs(module);
  nb::class_<Address> address(module, "Address", "include/tensorkeep/io.hpp documents it.");
  address
      .def(
          "__init__",
          [](Address* self, nb::handle driver, const std::string& name) {
            new (self) Address{make_directory(driver), name};
          },
          "driver"_a, "name"_a)
      .def_prop_ro("label", [](const Address& self) { return printable(self.label()); });
  bind_directory_access(address, module);
  module.def(
      "resolve",
      [](const nb::bytes& name, const Resolver& resolve_url) {
        return without_gil([name = to_name(name), resolver = make_resolver(resolve_url)] {
          return resolve(name, resolver);
        });
      },
      "name"_a, "resolve_url"_a);
  module.def(
      "copy",
      [](const Address& from, const Address& to) {
        without_gil([&] {
          copy(from.folder->open(from.name),
               *to.folder->create(to.name, Directory::Creation::Replace));
        });
      },
      "source"_a, "destination"_a);
  module.def("is_url", [](const nb::bytes& name) { return is_url(to_name(name)); }, "name"_a);
  module.def(
      "without_secrets", [](const nb::str& name) { return to_str(without_secrets(to_utf8(name))); },
      "name"_a);
}

void bind_reading(nb::module_& module) {
  nb::class_<ReadOptions>(module, "ReadOptions", "include/tensorkeep/file.hpp documents it.")
      .def(nb::init<bool, bool, bool, bool>(), "verify"_a, "salvage"_a, "big_endian"_a,
           "is_read_twice"_a);
  nb::class_<Parsed>(module, "File", "include/tensorkeep/file.hpp documents its fields.")
      .def_ro("root", &Parsed::root)
      .def_prop_ro("is_torchscript",
                   [](const Parsed& self) { return self.file().format == Format::TorchScript; })
      .def_prop_ro("size", [](const Parsed& self) { return self.file().size; })
      .def_prop_ro("version", [](const Parsed& self) { return to_str(self.file().version); })
      .def_prop_ro("step", [](const Parsed& self) { return self.file().step; })
      .def_prop_ro("lost",
                   [](const Parsed& self) {
                     std::vector<nb::str> paths;
                     for (const std::string& path : self.file().lost) paths.push_back(to_str(path));
                     return paths;
                   })
      .def_prop_ro("metadata", [](const Parsed& self) { return self.file().metadata; });
  module.def(
      "read",
      [](const Address& address, const ReadOptions& options) {
        return Parsed{Value::root_of({without_gil([&] { return open(address, options); })})};
      },
      "address"_a, "options"_a);
  module.def(
      "read_stream",
      [](nb::handle reader, const ReadOptions& options) {
        const SourcePtr source = make_source(reader, Owner::Caller);
        File file = without_gil([&] { return open(source, options); });
        if (reader.attr("size").is_none() &&
            starts_as_save(head_of(*skip_bytes(source, file.size)))) {
          throw FormatError(
              "it holds several saves, but cannot seek, so all but the first would be lost",
              "Copy it to a file, open that, and load once for each");
        }
        return Parsed{Value::root_of({std::move(file)})};
      },
      "reader"_a, "options"_a);
}

void bind_writing(nb::module_& module) {
  nb::class_<Output>(module, "Output", "include/tensorkeep/convert.hpp documents it.")
      .def(
          "__init__",
          [](Output* self, const std::optional<std::string>& format,
             const std::optional<std::string>& max_shard_size) {
            new (self)
                Output{format_named(format), max_shard_size ? parse_size(*max_shard_size) : 0};
          },
          "format"_a = nb::none(), "max_shard_size"_a = nb::none());
  module.def(
      "write",
      [](const Value& root, const Address& address, const Metadata& metadata,
         const Output& output) {
        without_gil([&] {
          if (output.max_shard_size == 0)
            return save_in_place(*root.node, address, metadata, output.format);
          write_output(root.document->file.graph, metadata, address, output);
        });
      },
      "root"_a, "address"_a, "metadata"_a, "output"_a);
  module.def(
      "write_stream",
      [](const Value& root, nb::handle writer, const Metadata& metadata, const Output& output) {
        if (output.max_shard_size > 0) throw nb::value_error("shards need a path or a URL");
        const Format chosen = output.format.value_or(format_for(to_utf8(writer.attr("name"))));
        std::unique_ptr<Sink> sink = make_sink(writer, Owner::Caller);
        without_gil(
            [&] { write_file(*root.node, chosen, [&] { return std::move(sink); }, metadata); });
      },
      "root"_a, "writer"_a, "metadata"_a, "output"_a);
}

int run_command(const std::vector<nb::bytes>& arguments, const Resolver& resolve_url) {
  std::vector<std::string> words;
  for (const nb::bytes& argument : arguments) words.push_back(to_name(argument));
  return without_gil(
      [&, resolver = make_resolver(resolve_url)] { return cli::run(words, resolver); });
}

}  // namespace

void bind_files(nb::module_& module) {
  bind_addresses(module);
  bind_progress(module);
  bind_reading(module);
  bind_writing(module);
  module.def("run_command", &run_command, "arguments"_a, "resolve_url"_a,
             "Returns its exit status.");
}

}  // namespace tensorkeep::python
