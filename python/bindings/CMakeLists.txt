find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_libraries(_core PRIVATE tensorkeep_commands tensorkeep_internals tensorkeep::xxhash)
target_precompile_headers(_core PRIVATE gil.hpp)
install(TARGETS _core LIBRARY DESTINATION tensorkeep COMPONENT command)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Under their own names, the loader would take any that are already in the process.
  tensorkeep_bundle_libraries(_core tensorkeep/libs libs libtensorkeep-)
endif()

nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION tensorkeep COMPONENT command)
