#include "errors.hpp"

#include "bindings.hpp"
#include "store/step_reader.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep::python {
namespace {

std::string advice_for(const Remedy& remedy) {
  using enum Remedy::Action;
  switch (remedy.action) {
    case ChooseKey:
      return "Choose one with key=, or take them all under dotted names with key=" + remedy.detail;
    case UseKey: return "To go on, pass key=" + remedy.detail;
    case TakeWeights: return "Take its weights with tk.load_state_dict first";
    case AllowOverflow: return "Choose a wider dtype";
    case SkipChecksums:
      return "Restore the file from a copy, take the tensors that are whole with tk.open(f, "
             "salvage=True), or load it with verify=False to take the values as they are";
    case Salvage:
      return "Get the file again, or take the tensors that are whole with tk.open(f, salvage=True)";
    case ReadTensors: return "tk.open reads any tensor in it, and tk.load the whole value";
    case ReadEachSave: return "Open it, and call tk.load on the open file once for each";
    default: return remedy.detail;
  }
}

const char* class_name_of(const Error& error) {
  if (dynamic_cast<const CorruptError*>(&error)) return "CorruptError";
  if (dynamic_cast<const EmptyError*>(&error)) return "EmptyError";
  if (dynamic_cast<const FormatError*>(&error)) return "FormatError";
  if (dynamic_cast<const MismatchError*>(&error)) return "MismatchError";
  return dynamic_cast<const UnsavableError*>(&error) ? "UnsavableError" : "Error";
}

void raise(const nb::object& exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error_class(class_name_of(error))(to_str(error.cause()), "file"_a = to_str(error.file()),
                                            "place"_a = to_str(error.place()),
                                            "remedy"_a = to_str(advice_for(error.remedy()))));
  } catch (const std::filesystem::filesystem_error& error) {
    const nb::object path = checked(PyUnicode_DecodeFSDefault(error.path1().c_str()));
    const nb::object kind = dynamic_cast<const store::Removed*>(&error)
                                ? error_class("StepRemovedError")
                                : nb::borrow(PyExc_OSError);
    raise(kind(error.code().value(), to_str(cause_of(error)), path));
  }
}

}  // namespace

void rethrow_for_core(const nb::python_error& error) {
  const auto field = [&](const char* name) { return to_utf8(nb::str(error.value().attr(name))); };
  if (error.matches(PyExc_OSError) && !error.value().attr("errno").is_none()) {
    throw PathError(field("strerror"), field("filename"),
                    static_cast<std::errc>(nb::cast<int>(error.value().attr("errno"))));
  }
  if (error.matches(error_class("CorruptError")))
    throw CorruptError(field("cause"), field("remedy"));
  if (error.matches(error_class("UnsavableError")))
    throw UnsavableError(field("cause"), field("remedy"));
  throw;
}

void bind_errors() { nb::register_exception_translator(translate); }

}  // namespace tensorkeep::python
