#pragma once

#include "gil.hpp"

// The parts of tensorkeep._core. Its stub is generated from their signatures and docstrings.
namespace tensorkeep::python {

void bind_errors();
void bind_value(nb::module_& module);
void bind_files(nb::module_& module);
void bind_capture(nb::module_& module);
void bind_fingerprints(nb::module_& module);
void bind_loader(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_commands(nb::module_& module);
void bind_python2(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_background(nb::module_& module);
void bind_store(nb::module_& module);
void bind_trainers(nb::module_& module);
void bind_dcp(nb::module_& module);

}  // namespace tensorkeep::python
