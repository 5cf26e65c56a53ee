#include "devices.hpp"

#include "bindings.hpp"
#include "io/mover.hpp"

namespace tensorkeep::python {
namespace {

void upload_to(const nb::list& targets, const std::vector<StoragePtr>& storages,
               const std::function<std::string(std::size_t)>& describe) {
  const nb::object uploader =
      nb::module_::import_("tensorkeep._torch._staging").attr("Uploader")(targets);
  const Stage stage{.reserve =
                        [&](std::uint64_t size) {
                          const nb::gil_scoped_acquire gil;
                          return address_in(uploader.attr("reserve")(size));
                        },
                    .send =
                        [&](const StagedBatch& batch) {
                          const nb::gil_scoped_acquire gil;
                          uploader.attr("send")(batch.pieces);
                        }};
  without_gil([&] { upload(storages, stage, describe); });
  uploader.attr("wait")();
}

}  // namespace

std::shared_ptr<Downloads> make_downloads(nb::handle downloader) {
  const auto fetch = [downloader = share(downloader)](const StagedBatch& batch) -> StoragePtr {
    const nb::gil_scoped_acquire gil;
    const nb::object bytes = downloader->attr("fetch")(batch.pieces, batch.size);
    return borrow({address_in(bytes.attr("data_ptr")()), nb::len(bytes)}, share(bytes));
  };
  const bool takes_threads = nb::cast<bool>(downloader.attr("takes_threads"));
  return std::make_shared<Downloads>(fetch, takes_threads ? Access::Parallel : Access::Sequential);
}

void deliver(const std::vector<Delivery>& deliveries,
             const std::function<std::string(std::size_t)>& describe) {
  std::vector<Transfer> direct;
  std::vector<StoragePtr> staged;
  nb::list targets;
  std::vector<std::size_t> direct_indices;
  std::vector<std::size_t> staged_indices;
  for (std::size_t i = 0; i < deliveries.size(); ++i) {
    const auto& [from, destination] = deliveries[i];
    if (!destination.is_none() && !nb::isinstance<nb::int_>(destination)) {
      staged.push_back(from);
      targets.append(destination);
      staged_indices.push_back(i);
      continue;
    }
    direct.push_back({from, destination.is_none() ? nullptr : address_in(destination)});
    direct_indices.push_back(i);
    if (!destination.is_none() && !direct.back().memory && from->size() > 0)
      throw nb::value_error("torch gave a tensor without memory");
  }
  without_gil(
      [&] { run_transfers(direct, [&](std::size_t i) { return describe(direct_indices[i]); }); });
  if (!staged.empty())
    upload_to(targets, staged, [&](std::size_t i) { return describe(staged_indices[i]); });
}

void bind_devices(nb::module_& module) {
  nb::class_<ByteView>(module, "ByteView", "include/tensorkeep/storage.hpp documents it.")
      .def_ro("offset", &ByteView::offset)
      .def_ro("shape", &ByteView::shape)
      .def_ro("strides", &ByteView::strides);
  nb::class_<StagedPiece>(module, "StagedPiece", "src/io/device.hpp documents it.")
      .def_ro("storage", &StagedPiece::storage)
      .def_ro("views", &StagedPiece::views)
      .def_ro("offset", &StagedPiece::offset)
      .def_ro("size", &StagedPiece::size)
      .def_ro("at", &StagedPiece::at);
}

}  // namespace tensorkeep::python
