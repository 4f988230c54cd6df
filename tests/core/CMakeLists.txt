find_package(GTest REQUIRED)
find_package(ZLIB REQUIRED)
find_library(RAPIDCHECK_LIBRARY rapidcheck REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
add_executable(core_tests ${test_sources})
target_include_directories(core_tests PRIVATE .)
target_compile_options(core_tests PRIVATE ${SHARDKEEP_WARNINGS})
# Test code is slow to optimise, and gains nothing from it but where it walks every element.
target_compile_options(core_tests PRIVATE -O0)
set_source_files_properties(support/job.cc PROPERTIES COMPILE_OPTIONS -O1)
target_compile_definitions(
  core_tests PRIVATE STOCK_CHECKPOINTS="${PROJECT_SOURCE_DIR}/tests/python/stock_checkpoints")
target_link_libraries(core_tests PRIVATE shardkeep_core GTest::gtest_main ZLIB::ZLIB
                                         ${RAPIDCHECK_LIBRARY})
