# A project of its own, which takes the library in with add_subdirectory as a user's would.
cmake_minimum_required(VERSION 3.24)
project(tensorkeep_tests LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(FUZZ "Build the fuzzers, which need Clang" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SANITIZE})
endif()
if(FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
# Clang blames us for what GCC 12's std::stable_sort calls.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
add_subdirectory(../.. tensorkeep)
if(FUZZ)
  add_subdirectory(../../fuzz fuzz)
endif()

find_package(GTest REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tensorkeep_tests ${sources})
target_link_libraries(tensorkeep_tests PRIVATE tensorkeep::tensorkeep tensorkeep_internals tensorkeep::hwy
  GTest::gtest_main)

enable_testing()
add_test(NAME core COMMAND tensorkeep_tests --gtest_brief=1)
add_test(NAME core_portable_io COMMAND tensorkeep_tests --gtest_brief=1 --gtest_filter=OnDisk.*:Crash.*:Mounts.*)
set_tests_properties(core_portable_io PROPERTIES ENVIRONMENT TENSORKEEP_PORTABLE_IO=1)
