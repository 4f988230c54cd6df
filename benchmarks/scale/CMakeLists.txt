file(GLOB scale_sources CONFIGURE_DEPENDS *.cc)
set(support "${PROJECT_SOURCE_DIR}/tests/core/support")
add_executable(scale EXCLUDE_FROM_ALL ${scale_sources} "${support}/memory_store.cc"
                                      "${support}/faulty_store.cc")
target_include_directories(scale PRIVATE "${support}/..")
target_compile_options(scale PRIVATE ${SHARDKEEP_WARNINGS})
target_link_libraries(scale PRIVATE shardkeep_core)
