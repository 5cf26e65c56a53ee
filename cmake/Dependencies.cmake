# Finds the given packages and the libraries that have none. It looks for all of them first, so that
# one message can name all that are missing.
function(tensorkeep_find_dependencies)
  find_package(Threads REQUIRED)
  set(missing "")
  foreach(package ${ARGN})
    find_package(${package} QUIET)
    if(NOT ${package}_FOUND)
      list(APPEND missing ${package})
    endif()
  endforeach()

  set(names hwy isal xxhash zstd)
  set(headers hwy/highway.h isa-l/crc.h xxhash.h zstd.h)
  foreach(name header IN ZIP_LISTS names headers)
    find_path(TENSORKEEP_${name}_INCLUDE_DIR ${header})
    find_library(TENSORKEEP_${name}_LIBRARY ${name})
    if(NOT TENSORKEEP_${name}_INCLUDE_DIR OR NOT TENSORKEEP_${name}_LIBRARY)
      list(APPEND missing ${name})
    elseif(NOT TARGET tensorkeep::${name})
      add_library(tensorkeep::${name} UNKNOWN IMPORTED GLOBAL)
      set_target_properties(tensorkeep::${name} PROPERTIES
        IMPORTED_LOCATION ${TENSORKEEP_${name}_LIBRARY}
        INTERFACE_INCLUDE_DIRECTORIES ${TENSORKEEP_${name}_INCLUDE_DIR})
    endif()
  endforeach()

  if(missing)
    list(JOIN missing ", " missing)
    message(FATAL_ERROR
      "tensorkeep needs libraries that were not found: ${missing}. Install them with one of:\n"
      "  apt-get install zlib1g-dev libhwy-dev libisal-dev libxxhash-dev libzstd-dev libfmt-dev libcli11-dev nlohmann-json3-dev\n"
      "  conda install -c conda-forge zlib libhwy isa-l xxhash zstd fmt cli11 nlohmann_json\n"
      "  brew install zlib highway isa-l xxhash zstd fmt cli11 nlohmann-json\n")
  endif()
endfunction()
