#include "bindings.hpp"

NB_MODULE(_core, module) {
  using namespace tensorkeep::python;
  module.doc() =
      "The C++ core. Its functions release the GIL while they touch files or tensor data.";
  // A daemon thread may still hold an open file when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = TENSORKEEP_VERSION;
  bind_errors();
  bind_value(module);
  bind_files(module);
  bind_capture(module);
  bind_fingerprints(module);
  bind_loader(module);
  bind_commands(module);
  bind_weights(module);
  bind_inspection(module);
  bind_python2(module);
  bind_devices(module);
  bind_background(module);
  bind_store(module);
  bind_trainers(module);
  bind_dcp(module);
}
