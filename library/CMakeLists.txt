include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Shared, so that the core stays private and a program needs none of its dependencies.
file(GLOB library_sources CONFIGURE_DEPENDS *.cc)
add_library(shardkeep SHARED ${library_sources})
add_library(shardkeep::shardkeep ALIAS shardkeep)
target_compile_features(shardkeep PUBLIC cxx_std_20)
target_compile_options(shardkeep PRIVATE ${SHARDKEEP_WARNINGS})
target_include_directories(shardkeep PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(shardkeep SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE}")
target_link_libraries(shardkeep PRIVATE shardkeep_core)
target_link_options(shardkeep PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# The source stays compatible. The layout of its structures may grow with each minor version.
set_target_properties(shardkeep PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/shardkeep")
write_basic_package_version_file(shardkeep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS shardkeep EXPORT shardkeep)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" TYPE INCLUDE)
install(EXPORT shardkeep FILE shardkeep-config.cmake NAMESPACE shardkeep::
        DESTINATION "${package_directory}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/shardkeep-config-version.cmake"
        DESTINATION "${package_directory}")
