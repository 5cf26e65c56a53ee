# The commands see the public headers alone. The program and the Python extension both run them.
add_library(tensorkeep_commands STATIC arguments.cpp file_commands.cpp store_commands.cpp terminal.cpp)
target_include_directories(tensorkeep_commands INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(tensorkeep_commands PUBLIC tensorkeep PRIVATE tensorkeep_settings CLI11::CLI11)

if(TENSORKEEP_COMMAND)
  add_executable(tensorkeep_cli main.cpp)
  set_target_properties(tensorkeep_cli PROPERTIES OUTPUT_NAME tensorkeep)
  # pip puts it in PREFIX/bin, from where only a path without Python's version always leads on.
  # That path is not under lib, which `pip install --target` drops.
  # The libraries keep their names, so a copy of the command elsewhere can use the system's.
  if(SKBUILD AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    tensorkeep_bundle_libraries(
      tensorkeep_cli ${SKBUILD_DATA_DIR}/libexec/tensorkeep ../libexec/tensorkeep lib)
  else()
    set_target_properties(tensorkeep_cli PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  endif()
  target_compile_definitions(tensorkeep_cli PRIVATE
    TENSORKEEP_COMMAND_WITH_DRIVERS="$<$<BOOL:${TENSORKEEP_PYTHON}>:tensorkeep-with-drivers>")
  target_link_libraries(tensorkeep_cli PRIVATE tensorkeep_commands tensorkeep_settings)
endif()
