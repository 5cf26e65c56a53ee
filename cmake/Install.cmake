# The component "command" is the command and the Python extension, and is what a wheel holds.
# The component "library" is the package for find_package(tensorkeep).
include(CMakePackageConfigHelpers)

if(TENSORKEEP_COMMAND)
  if(SKBUILD)
    set(CMAKE_INSTALL_BINDIR ${SKBUILD_SCRIPTS_DIR})
  endif()
  install(TARGETS tensorkeep_cli DESTINATION ${CMAKE_INSTALL_BINDIR} COMPONENT command)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorkeep)
set(version_file ${PROJECT_BINARY_DIR}/tensorkeepConfigVersion.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
install(TARGETS tensorkeep EXPORT tensorkeepTargets COMPONENT library)
install(DIRECTORY include/tensorkeep TYPE INCLUDE COMPONENT library)
install(EXPORT tensorkeepTargets NAMESPACE tensorkeep:: DESTINATION ${package_folder} COMPONENT library)
install(FILES cmake/tensorkeepConfig.cmake cmake/Dependencies.cmake ${version_file}
  DESTINATION ${package_folder} COMPONENT library)
