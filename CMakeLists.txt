cmake_minimum_required(VERSION 3.24)
project(hybrid_runtime LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Clang ${CMAKE_CXX_COMPILER_VERSION} is too old: "
    "set CXX to Clang 16 or later, or to GCC 12 or later")
endif()

option(RUNTIME_PYTHON "Build the Python module" ON)
option(RUNTIME_TESTS "Build the GoogleTest suite" OFF)
option(RUNTIME_ONEDNN "Use oneDNN if it is found" ON)
set(RUNTIME_SANITIZE "" CACHE STRING "thread, or address (which adds undefined behaviour)")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Multiply-adds fuse only where the source says so: results must not depend on the tile shape.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if(RUNTIME_SANITIZE STREQUAL "address")
  set(sanitizer -fsanitize=address,undefined -fno-sanitize-recover=all)
elseif(RUNTIME_SANITIZE)
  set(sanitizer -fsanitize=${RUNTIME_SANITIZE})
endif()
if(sanitizer)
  add_compile_options(${sanitizer} -O1 -g1)
  add_link_options(${sanitizer})
endif()
include_directories(cpp)
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  cpp/threads/*.cpp cpp/quant/*.cpp cpp/onednn/*.cpp cpp/ops/*.cpp cpp/loading/*.cpp
  cpp/program/*.cpp)
# One file differs with oneDNN, so turning it on or off rebuilds nothing else.
include(third_party/onednn.cmake)
if(onednn_found)
  list(FILTER core_sources EXCLUDE REGEX "onednn/absent.cpp$")
  set_source_files_properties(cpp/onednn/library.cpp PROPERTIES
    INCLUDE_DIRECTORIES "${ONEDNN_INCLUDE_DIR}"
    COMPILE_DEFINITIONS RUNTIME_ONEDNN_LIBRARY="${ONEDNN_LIBRARY}")
else()
  list(FILTER core_sources EXCLUDE REGEX "onednn/library.cpp$")
endif()
add_library(runtime_core STATIC ${core_sources} cpp/kernels/dispatch.cpp)
target_link_libraries(runtime_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# The kernels are compiled once for each instruction set, and one is chosen at run time.
file(GLOB kernel_sources CONFIGURE_DEPENDS
  cpp/kernels/*.cpp cpp/kernels/direct/*.cpp cpp/kernels/matmul/*.cpp cpp/kernels/stored/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "dispatch.cpp$")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  file(GLOB x86_sources CONFIGURE_DEPENDS cpp/kernels/x86/*.cpp)
endif()
if(sanitizer)
  set(per_form_sources ${kernel_sources} ${x86_sources} cpp/kernels/extensions/vnni_matmul.cpp)
  list(FILTER per_form_sources INCLUDE REGEX "/direct/|(block|rounding|vnni)_matmul")
  set_source_files_properties(${per_form_sources} PROPERTIES
    COMPILE_OPTIONS -Og COMPILE_DEFINITIONS RUNTIME_FEW_COPIES)
endif()
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  if(NOT isa STREQUAL "scalar")
    target_sources(kernels_${isa} PRIVATE ${x86_sources})
  endif()
  target_compile_definitions(kernels_${isa} PRIVATE
    RUNTIME_ISA=${isa} RUNTIME_ISA_HEADER="kernels/isa/${isa}.h")
  # A damaged model's NaNs become codes whose sums wrap. GCC 12 warns about its own intrinsics'
  # undefined operands.
  target_compile_options(kernels_${isa} PRIVATE ${ARGN} -fwrapv
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_sources(runtime_core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  target_sources(kernels_avx2 PRIVATE cpp/kernels/extensions/vnni_matmul.cpp)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512bw ${avx512} -mtune=skylake-avx512)
  add_kernels(avx512 ${avx512} -mavx512vnni -mtune=icelake-server)
  target_sources(kernels_avx512 PRIVATE cpp/kernels/amx/tile_matmul.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_kernels(neon -march=armv8.2-a+dotprod)
  target_sources(kernels_neon PRIVATE cpp/kernels/extensions/i8mm_matmul.cpp)
  set_source_files_properties(cpp/kernels/extensions/i8mm_matmul.cpp PROPERTIES
    COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm)
endif()

if(RUNTIME_PYTHON)
  include(third_party/pybind11.cmake)
  file(GLOB binding_sources CONFIGURE_DEPENDS cpp/bindings/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_compile_options(_native PRIVATE -O1)
  target_link_libraries(_native PRIVATE runtime_core)
  install(TARGETS _native DESTINATION runtime)
endif()

if(RUNTIME_TESTS)
  include(third_party/googletest.cmake)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(runtime_tests ${test_sources})
  target_compile_options(runtime_tests PRIVATE -O1)
  target_include_directories(runtime_tests PRIVATE tests/cpp)
  target_link_libraries(runtime_tests PRIVATE runtime_core GTest::gtest_main)
endif()
