// A device for torch whose memory the host cannot touch, and which counts its transfers.
// tests/python/mock_device.py builds and loads it.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <thread>

struct Counters {
  std::atomic<std::int64_t> downloads, downloaded_bytes, uploads, from_other_threads, bytes_in_use,
      capacity;
};

extern "C" {
Counters counters;  // NOLINT(misc-use-internal-linkage): the tests read it through ctypes.
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const std::thread::id main_thread = std::this_thread::get_id();

/// Between the device's addresses and the host's. The former are not mapped.
void* translate(const void* address) {
  constexpr std::uintptr_t kMark = std::uintptr_t{1} << 55;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) ^ kMark);
}

struct Allocator final : c10::Allocator {
  using Block = std::vector<std::byte>;

  c10::DataPtr allocate(std::size_t size) override {
    const auto wanted = static_cast<std::int64_t>(size);
    TORCH_CHECK_WITH(OutOfMemoryError,
                     counters.capacity == 0 || counters.bytes_in_use + wanted <= counters.capacity,
                     "the mock device is out of memory");
    counters.bytes_in_use += wanted;
    auto* block = new Block(size);
    const auto release = [](void* context) {
      const std::unique_ptr<Block> freed(static_cast<Block*>(context));
      counters.bytes_in_use -= std::ssize(*freed);
    };
    return {size > 0 ? translate(block->data()) : nullptr, block, release, {kType, 0}};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(translate(to), translate(from), size);
  }
} allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size) const override {
    c10::DataPtr moved = allocator.allocate(size);
    if (size > 0)
      allocator.copy_data(moved.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(moved));
    storage.set_nbytes(size);
  }
};

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor& set_view(at::Tensor& self, at::Storage storage, std::int64_t offset,
                     at::IntArrayRef size, at::IntArrayRef stride) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage) {
  const auto count = static_cast<std::int64_t>(storage.nbytes() / self.itemsize());
  return set_view(self, std::move(storage), 0, {count}, {1});
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(translate(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.options().device(at::kCPU));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  counters.downloads += to.is_cpu() ? 1 : 0;
  counters.downloaded_bytes += to.is_cpu() ? static_cast<std::int64_t>(from.nbytes()) : 0;
  counters.uploads += from.is_cpu() ? 1 : 0;
  counters.from_other_threads += std::this_thread::get_id() == main_thread ? 0 : 1;
  if (to.numel() > 0) on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.set_(to.new_empty(from.sizes()));
  return copy_from(from, to, false);
}

at::Tensor& set_tensor(at::Tensor& self, const at::Tensor& source) {
  return set_view(self, source.storage(), source.storage_offset(), source.sizes(),
                  source.strides());
}

void on_the_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  at::native::cpu_fallback(operation, stack);
}

}  // namespace

REGISTER_ALLOCATOR(kType, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::NoOpDeviceGuardImpl<kType>);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  static Hooks hooks;
  at::RegisterPrivateUse1HooksInterface(&hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view", at::native::view);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<on_the_cpu>());
}
