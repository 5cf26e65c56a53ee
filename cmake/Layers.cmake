# A layer may include only itself and those that were added before it. Its include path is a folder of
# links to just those, so any other include fails to compile.

set(tensorkeep_fmt fmt::fmt)
if(TENSORKEEP_HEADER_ONLY_FMT)
  set(tensorkeep_fmt fmt::fmt-header-only)
endif()
set(tensorkeep_libraries
  ${tensorkeep_fmt} Threads::Threads ZLIB::ZLIB tensorkeep::hwy tensorkeep::isal tensorkeep::xxhash
  tensorkeep::zstd)

# What all of our own code is built with.
add_library(tensorkeep_settings INTERFACE)
target_compile_options(tensorkeep_settings INTERFACE -Wall -Wextra)
target_compile_definitions(tensorkeep_settings INTERFACE TENSORKEEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorkeep_settings INTERFACE ${tensorkeep_fmt} nlohmann_json::nlohmann_json)

# Adds the target tensorkeep_NAME for src/NAME. The other arguments are its public headers.
function(tensorkeep_add_layer name)
  set(links ${PROJECT_BINARY_DIR}/layers/${name})
  file(REMOVE_RECURSE ${links})
  file(MAKE_DIRECTORY ${links}/src ${links}/include/tensorkeep)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${name} ${links}/src/${name} SYMBOLIC)
  foreach(header ${ARGN})
    set(path include/tensorkeep/${header}.hpp)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${links}/${path} SYMBOLIC)
  endforeach()

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name}/*.cpp)
  add_library(tensorkeep_${name} OBJECT ${sources})
  target_include_directories(tensorkeep_${name} PUBLIC ${links}/src ${links}/include)
  target_link_libraries(tensorkeep_${name}
    PUBLIC ${tensorkeep_top_layer}
    PRIVATE tensorkeep_settings ${tensorkeep_libraries})

  # Parsing these would be half of the time that most files take.
  if(tensorkeep_top_layer AND NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(tensorkeep_${name} REUSE_FROM tensorkeep_base)
  else()
    target_precompile_headers(tensorkeep_${name} PRIVATE <algorithm> <deque> <filesystem> <functional>
      <map> <memory_resource> <mutex> <unordered_map> <unordered_set> <variant> <fmt/format.h>)
  endif()
  # In a debug build, fmt's pragmas would keep GCC from compiling Highway's intrinsics.
  list(FILTER sources INCLUDE REGEX "(_kernels|latin1)\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  set(tensorkeep_top_layer tensorkeep_${name} PARENT_SCOPE)
  set(tensorkeep_layer_objects ${tensorkeep_layer_objects} $<TARGET_OBJECTS:tensorkeep_${name}> PARENT_SCOPE)
endfunction()
