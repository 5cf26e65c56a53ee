#pragma once

#include <functional>

#include "gil.hpp"
#include "io/device.hpp"

// Between the core and the memory of torch's tensors, wherever that is. These functions need the
// GIL.
namespace tensorkeep::python {

/// `downloader` is a tensorkeep._torch._staging.Downloader.
std::shared_ptr<Downloads> make_downloads(nb::handle downloader);

struct Delivery {
  StoragePtr from;
  /// An address, None to verify alone, or a tensorkeep._torch._staging.Target.
  nb::object destination;
};

/// Reads and verifies each storage. An error's message starts with `describe(index)`.
void deliver(const std::vector<Delivery>& deliveries,
             const std::function<std::string(std::size_t)>& describe);

}  // namespace tensorkeep::python
