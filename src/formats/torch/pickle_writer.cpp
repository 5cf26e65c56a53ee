#include <algorithm>
#include <utility>

#include "base/scratch.hpp"
#include "formats/pickle/writer.hpp"
#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "formats/torch/types.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/numpy.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

constexpr std::string_view kUtils = "torch._utils";
constexpr std::string_view kJaggedModule = "torch.nested._internal.nested_tensor";

class TorchPickler final : public PickleWriter {
 public:
  TorchPickler(const std::vector<StorageUse>& uses, const TorchPickleStyle& style) : style_(style) {
    slots_.reserve(uses.size());
    for (const StorageUse& use : uses) {
      const DType dtype = use.tensors.front()->as<Tensor>()->dtype;
      const bool one_dtype = std::ranges::all_of(
          use.tensors, [&](const Node* node) { return node->as<Tensor>()->dtype == dtype; });
      slots_[use.storage.get()] = {storages_.size(), one_dtype && storage_class_of(dtype)};
      storages_.push_back(use.storage);
    }
  }

  TorchPickle run(const Node& root) {
    StoragePtr content = dump(root);
    return {std::move(content), std::move(storages_), std::move(counts_)};
  }

 private:
  struct StorageSlot {
    std::size_t key;
    /// torch gives a storage one dtype. One that several view is written as bytes.
    bool typed;
  };

  void write_tensor(const Tensor& tensor) override {
    if (tensor.is_array()) return write_array(tensor);
    if (tensor.layout == Layout::Unknown) {
      throw UnsavableError("it has a tensor of the unknown dtype " + in_quotes(dtype_name(tensor)),
                           "Exclude that one");
    }
    if (style_.is_whole && tensor.storage && style_.is_whole(slot_of(tensor).key, tensor)) {
      integer(static_cast<std::int64_t>(slot_of(tensor).key));
      return op(Op::BinPersId);
    }
    if (tensor.layout == Layout::RawStorage) return write_raw_storage(tensor);
    if (!tensor.is_parameter) return write_instance(tensor, tensor.attributes);
    call(kUtils, tensor.attributes ? "_rebuild_parameter_with_state" : "_rebuild_parameter", [&] {
      write_instance(tensor, nullptr);
      boolean(tensor.requires_grad);
      empty_ordered_dict();
      if (tensor.attributes) write(*tensor.attributes);
    });
  }

  void write_array(Tensor array) {
    const bool is_old = std::exchange(array.array, ArrayKind::None) == ArrayKind::Numpy1;
    if (slots_.contains(array.storage.get()))
      return call("numpy", "asarray", [&] { write_tensor(array); });
    call(is_old ? "numpy.core.multiarray" : "numpy._core.multiarray", "_reconstruct", [&] {
      name("numpy", "ndarray");
      integers({0});
      bytes("b");
    });
    const bool is_fortran = !is_row_major(array) && array.strides == fortran_strides(array.shape);
    tuple([&] {
      integer(1);
      integers(array.shape);
      write_array_dtype(array.dtype);
      boolean(is_fortran);
      unique_bytes(is_fortran ? array.storage : row_major(array));
    });
    op(Op::Build);
  }

  // Its state is (version, byte order, subarray, names, fields, size, alignment, flags).
  void write_array_dtype(DType dtype) {
    const std::optional<std::string_view> code = code_of_dtype(dtype);
    if (!code) throw UnsavableError("NumPy has no dtype " + std::string(info(dtype).name));
    call("numpy", "dtype", [&] {
      text(*code);
      boolean(false);
      boolean(true);
    });
    tuple([&] {
      integer(3);
      text(info(dtype).size == 1 ? "|" : "<");
      for (int field = 0; field < 3; ++field) op(Op::None);
      for (const int field : {-1, -1, 0}) integer(field);
    });
    op(Op::Build);
  }

  void write_instance(const Tensor& tensor, const Node* state) {
    const auto function_and_arguments = [&](const auto& between) {
      write_rebuilder(tensor);
      between();
      tuple([&] { write_arguments(tensor); });
    };
    if (!tensor.type && !state) {
      function_and_arguments([] {});
      return op(Op::Reduce);
    }
    call("torch._tensor", "_rebuild_from_type_v2", [&] {
      function_and_arguments([&] {
        if (tensor.type) return write(*tensor.type);
        if (tensor.layout == Layout::Jagged) return name(kJaggedModule, "NestedTensor");
        name("torch", "Tensor");
      });
      if (state) {
        write(*state);
      } else {
        op(Op::EmptyDict);
      }
    });
  }

  void write_rebuilder(const Tensor& tensor) {
    switch (tensor.layout) {
      case Layout::Strided: break;
      case Layout::Nested: return name(kUtils, "_rebuild_nested_tensor");
      case Layout::Jagged: return name(kJaggedModule, "_rebuild_njt");
      case Layout::Wrapper: return name(kUtils, "_rebuild_wrapper_subclass");
      default: return name(kUtils, "_rebuild_sparse_tensor");
    }
    if (!tensor.storage) return name(kUtils, "_rebuild_meta_tensor_no_storage");
    if (tensor.part("scheme")) return name(kUtils, "_rebuild_qtensor");
    name(kUtils, slot_of(tensor).typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
  }

  void write_arguments(const Tensor& tensor) {
    switch (tensor.layout) {
      case Layout::Strided: return tensor.storage ? write_strided(tensor) : write_meta(tensor);
      case Layout::Nested:
        for (const auto& part : tensor.parts) write(*part.second);
        return;
      case Layout::Jagged: return write_jagged(tensor);
      case Layout::Wrapper: return write_wrapper(tensor);
      default: return write_sparse(tensor);
    }
  }

  void write_strided(const Tensor& tensor) {
    const StorageSlot slot = slot_of(tensor);
    write_storage_id(slot, tensor.dtype, tensor.device);
    integer(tensor.offset);
    integers(tensor.shape);
    integers(tensor.strides);
    if (const Node* scheme = tensor.part("scheme")) {
      if (!slot.typed) {
        throw UnsavableError("a quantized tensor shares its memory with one of another dtype");
      }
      tuple([&] {
        name("torch", scheme->as<Text>()->utf8);
        for (const auto& part : std::span(tensor.parts).subspan(1)) write(*part.second);
      });
    }
    write_requires_grad(tensor);
    empty_ordered_dict();
    if (!slot.typed) name("torch", info(tensor.dtype).name);
    if (!tensor.conjugated && !tensor.negated) return;
    op(Op::EmptyDict);
    for (const auto& [bit, is_set] :
         {std::pair{"conj", tensor.conjugated}, {"neg", tensor.negated}}) {
      if (!is_set) continue;
      text(bit);
      boolean(true);
      op(Op::SetItem);
    }
  }

  void write_meta(const Tensor& tensor) {
    name("torch", info(tensor.dtype).name);
    integers(tensor.shape);
    integers(tensor.strides);
    write_requires_grad(tensor);
  }

  void write_sparse(const Tensor& tensor) {
    write_layout(name_of(tensor.layout));
    tuple([&] {
      for (const auto& part : tensor.parts) {
        if (part.second->is<Tensor>()) write(*part.second);
      }
      call("torch", "Size", [&] { integers(tensor.shape); });
      if (const Node* coalesced = tensor.part("is_coalesced")) write(*coalesced);
    });
  }

  void write_jagged(const Tensor& tensor) {
    op(Op::EmptyDict);
    for (const auto& [keyword, value] : tensor.parts) {
      unique_text(keyword);
      write(*value);
      op(Op::SetItem);
    }
  }

  void write_wrapper(const Tensor& tensor) {
    write(*tensor.type);
    name("torch", info(tensor.dtype).name);
    integers(tensor.shape);
    integers(tensor.strides);
    integer(tensor.offset);
    write_layout(tensor.part("layout")->as<Text>()->utf8);
    call("torch", "device", [&] { text(tensor.device); });
    write_requires_grad(tensor);
  }

  // A Parameter has the flag itself, and is made from data that lacks it.
  void write_requires_grad(const Tensor& tensor) {
    boolean(tensor.requires_grad && !tensor.is_parameter);
  }

  void write_layout(std::string_view layout) {
    call("torch.serialization", "_get_layout",
         [&] { unique_text("torch." + std::string(layout)); });
  }

  void write_raw_storage(const Tensor& raw) {
    StorageSlot slot = slot_of(raw);
    // A zip cannot say that one storage is part of another, so such a view gets its own record.
    if (raw.extent() != raw.storage->size() || (!slot.typed && raw.dtype != DType::UInt8)) {
      slot = {storages_.size(), storage_class_of(raw.dtype).has_value()};
      storages_.push_back(slice(raw.storage, raw.offset * info(raw.dtype).size, raw.extent()));
    }
    write_storage_id(slot, raw.dtype, raw.device);
  }

  void write_storage_id(StorageSlot slot, DType dtype, std::string_view device) {
    const auto storage_class = slot.typed ? storage_class_of(dtype) : std::nullopt;
    const std::uint64_t count =
        storages_[slot.key]->size() / (storage_class ? info(dtype).size : 1);
    if (style_.is_legacy && !storage_class) {
      throw UnsavableError("torch could not load its " + std::string(info(dtype).name) +
                           " tensors from the legacy format");
    }
    if (style_.is_legacy) counts_[slot.key] = count;
    tuple([&] {
      text("storage");
      if (storage_class) {
        name("torch", *storage_class);
      } else {
        name("torch.storage", "UntypedStorage");
      }
      unique_text(std::to_string(slot.key));
      text(device);
      integer(static_cast<std::int64_t>(count));
      if (style_.is_legacy) op(Op::None);  // It is no view of another storage.
    });
    op(Op::BinPersId);
  }

  StorageSlot slot_of(const Tensor& tensor) const { return slots_.at(tensor.storage.get()); }

  const TorchPickleStyle& style_;
  std::map<std::size_t, std::uint64_t> counts_;
  ScratchMap<const Storage*, StorageSlot> slots_;
  std::vector<StoragePtr> storages_;
};

}  // namespace

TorchPickle write_torch_pickle(Node& root, const std::vector<StorageUse>& uses,
                               const TorchPickleStyle& style) {
  return as_unsavable([&] {
    check_loadable(root);
    return TorchPickler(uses, style).run(root);
  });
}

}  // namespace tensorkeep
