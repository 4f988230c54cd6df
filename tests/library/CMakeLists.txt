find_package(GTest REQUIRED)

add_executable(library_tests library_test.cc ../core/support/time_limit.cc)
target_compile_options(library_tests PRIVATE ${SHARDKEEP_WARNINGS} -O0)
target_compile_definitions(
  library_tests PRIVATE STOCK_CHECKPOINTS="${PROJECT_SOURCE_DIR}/tests/python/stock_checkpoints")
target_link_libraries(library_tests PRIVATE shardkeep::shardkeep GTest::gtest_main)

# So that the linter knows how the example is compiled.
add_library(example_source OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/cpp/reshard.cc")
target_link_libraries(example_source PRIVATE shardkeep::shardkeep)
