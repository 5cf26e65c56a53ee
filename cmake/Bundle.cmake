# Gives the extension and the command their own copies of the libraries that we link, so that they
# need nothing of the system but the C and C++ runtimes. A logged MLflow model takes the extension to
# other machines.
#
# Static linking would be simpler, but neither Debian nor conda-forge has a static ISA-L.

# Installs the copies in `destination`, which the installed `target` reaches by `relative_path`.
# Their names start with `prefix` in place of "lib".
function(tensorkeep_bundle_libraries target destination relative_path prefix)
  find_program(TENSORKEEP_PATCHELF patchelf REQUIRED)
  # The same path leads there in the build folder, so the target runs before it is installed.
  get_target_property(target_folder ${target} BINARY_DIR)
  cmake_path(SET folder NORMALIZE ${target_folder}/${relative_path})
  file(MAKE_DIRECTORY ${folder})
  set(replacements "")
  foreach(library ${tensorkeep_libraries})
    get_target_property(type ${library} TYPE)
    if(type STREQUAL INTERFACE_LIBRARY)
      continue()
    endif()
    get_target_property(original ${library} LOCATION)
    if(NOT original MATCHES "\\.so(\\.|$)")
      continue()
    endif()
    file(REAL_PATH ${original} original)
    execute_process(COMMAND ${TENSORKEEP_PATCHELF} --print-soname ${original}
      OUTPUT_VARIABLE old_name OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX REPLACE "^lib" ${prefix} new_name ${old_name})
    file(COPY_FILE ${original} ${folder}/${new_name})
    execute_process(COMMAND ${TENSORKEEP_PATCHELF} --set-soname ${new_name} ${folder}/${new_name}
      COMMAND_ERROR_IS_FATAL ANY)
    install(FILES ${folder}/${new_name} DESTINATION ${destination} COMPONENT command)
    list(APPEND replacements --replace-needed ${old_name} ${new_name})
  endforeach()
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH "$ORIGIN/${relative_path}" BUILD_WITH_INSTALL_RPATH ON)
  # Some compilers add a path of their own, which means nothing on another machine.
  add_custom_command(TARGET ${target} POST_BUILD VERBATIM
    COMMAND ${TENSORKEEP_PATCHELF} --set-rpath "$ORIGIN/${relative_path}" $<TARGET_FILE:${target}>)
  if(replacements)
    add_custom_command(TARGET ${target} POST_BUILD
      COMMAND ${TENSORKEEP_PATCHELF} ${replacements} $<TARGET_FILE:${target}>)
  endif()
endfunction()
