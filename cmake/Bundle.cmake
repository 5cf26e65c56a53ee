# Gives a shared module its own copies of the libraries that we link, so that it needs nothing of
# the system but the C and C++ runtimes. A logged MLflow model takes it to other machines.
#
# Static linking would be simpler, but Debian has no static ISA-L. Each copy gets a name of its own,
# because the loader would take any library of the old name that is already in the process.
function(tensorkeep_bundle_libraries target destination)
  find_program(TENSORKEEP_PATCHELF patchelf REQUIRED)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/libs)
  file(MAKE_DIRECTORY ${folder})
  set(replacements "")
  foreach(library ${ARGN})
    get_target_property(original ${library} LOCATION)
    if(NOT original MATCHES "\\.so(\\.|$)")
      continue()
    endif()
    file(REAL_PATH ${original} original)
    execute_process(COMMAND ${TENSORKEEP_PATCHELF} --print-soname ${original}
      OUTPUT_VARIABLE old_name OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX REPLACE "^lib" "libtensorkeep-" new_name ${old_name})
    file(COPY_FILE ${original} ${folder}/${new_name})
    execute_process(COMMAND ${TENSORKEEP_PATCHELF} --set-soname ${new_name} ${folder}/${new_name}
      COMMAND_ERROR_IS_FATAL ANY)
    install(FILES ${folder}/${new_name} DESTINATION ${destination}/libs COMPONENT command)
    list(APPEND replacements --replace-needed ${old_name} ${new_name})
  endforeach()

  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/libs" BUILD_WITH_INSTALL_RPATH ON)
  if(replacements)
    add_custom_command(TARGET ${target} POST_BUILD
      COMMAND ${TENSORKEEP_PATCHELF} ${replacements} $<TARGET_FILE:${target}>)
  endif()
endfunction()
