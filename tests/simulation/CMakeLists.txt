file(GLOB simulation_sources CONFIGURE_DEPENDS *.cc)
add_library(simulation_objects OBJECT ${simulation_sources})
target_compile_options(simulation_objects PRIVATE ${SHARDKEEP_WARNINGS})
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # false alarms for nested designated initializers
  target_compile_options(simulation_objects PRIVATE -Wno-maybe-uninitialized)
endif()
target_link_libraries(simulation_objects PUBLIC shardkeep_core)
# The core's calls of these go to system_calls.cc. The last is machine_identity().
foreach(symbol open fstat write fsync close _ZN9shardkeep16machine_identityB5cxx11Ev)
  target_link_options(simulation_objects INTERFACE "LINKER:--wrap=${symbol}")
endforeach()

add_executable(simulation)
target_link_libraries(simulation PRIVATE simulation_objects)

# mutate.py puts changed copies of the core's files there. The linker prefers them to the library's.
file(GLOB_RECURSE patched_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_BINARY_DIR}/patched/*.cc")
add_executable(mutant EXCLUDE_FROM_ALL ${patched_sources})
target_link_libraries(mutant PRIVATE simulation_objects)
