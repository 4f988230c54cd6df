cmake_minimum_required(VERSION 3.22)
project(shardkeep LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "shardkeep builds on Linux only")
endif()

option(SHARDKEEP_PYTHON "Build the Python module" OFF)
option(SHARDKEEP_TESTS "Build the C++ tests, which need GoogleTest, RapidCheck and zlib" OFF)
option(SHARDKEEP_BENCHMARKS "Offer the target scale, which simulates thousands of ranks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(SHARDKEEP_WARNINGS -Wall -Wextra -Wpedantic)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # false alarms inside std::string
endif()

find_package(Threads REQUIRED)
if(SHARDKEEP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  # Both libraries come as build requirements from the package index.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import nanobind, nlohmann_json as j; print(nanobind.cmake_dir(), *j.__path__, sep=';')"
    OUTPUT_VARIABLE package_paths OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(GET package_paths 0 nanobind_DIR)
  list(GET package_paths 1 json_package)
  find_package(nanobind CONFIG REQUIRED)
endif()
find_path(NLOHMANN_JSON_INCLUDE nlohmann/json.hpp HINTS "${json_package}/include" REQUIRED NO_CACHE)

file(GLOB core_sources CONFIGURE_DEPENDS core/*/*.cc)
add_library(shardkeep_core STATIC ${core_sources})
target_include_directories(shardkeep_core PUBLIC core)
target_include_directories(shardkeep_core SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE}")
target_compile_options(shardkeep_core PRIVATE ${SHARDKEEP_WARNINGS})
target_link_libraries(shardkeep_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(SHARDKEEP_PYTHON)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc)
  nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN shardkeep ${binding_sources})
  target_compile_options(_core PRIVATE ${SHARDKEEP_WARNINGS})
  target_link_libraries(_core PRIVATE shardkeep_core)
  # Nothing of ours may collide with a framework's libraries in the same process.
  target_link_options(_core PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map")
  install(TARGETS _core LIBRARY DESTINATION shardkeep)
endif()

if(SHARDKEEP_TESTS)
  add_subdirectory(tests/core)
  add_subdirectory(tests/simulation)
  add_subdirectory(tests/fuzz)
endif()
if(SHARDKEEP_BENCHMARKS)
  add_subdirectory(benchmarks/scale)
endif()
