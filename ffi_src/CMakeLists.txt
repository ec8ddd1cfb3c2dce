# Builds libjaxkern_cpu.so and libjaxkern_cuda.so: plain shared libraries that link neither Python
# nor a CUDA driver. Each is the call layer, the bindings and one platform's kernels.
cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

set(JAXKERN_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO (on Linux)")
set(JAXKERN_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "As CMAKE_CUDA_ARCHITECTURES")
option(JAXKERN_STRICT "Fail if a CUDA kernel spills registers")
option(JAXKERN_SANITIZE "Build the CPU library with ASan and UBSan")

find_package(Python REQUIRED COMPONENTS Interpreter)

# Sets `variable` to where `path` lies among the build environment's Python packages. Unless
# OPTIONAL follows, it must be there.
function(find_in_python variable path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import os, sys; print(next(filter(os.path.exists, (f'{p}/${path}' for p in sys.path if p)), ''))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT found AND NOT "OPTIONAL" IN_LIST ARGN)
    message(FATAL_ERROR "No installed Python package provides ${path}. Build with `pip install .`, "
                        "which fetches it, or set JAXKERN_CUDA=OFF if that is a CUDA file.")
  endif()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

find_in_python(xla_include jaxlib/include)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include_directories(. include)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")

# A file's name says which library it is for, so a new family needs no change here:
#   cpu*.cc            the CPU's
#   *.cu and cuda*.cc  CUDA's
#   sm90/*             CUDA's, compiled for Hopper alone
#   any other *.cc     each library that has a file from the same folder
function(add_platform platform)
  list(TRANSFORM ARGN PREPEND "ops/*/" OUTPUT_VARIABLE in_ops)
  list(TRANSFORM ARGN PREPEND "xla/" OUTPUT_VARIABLE in_xla)
  file(GLOB sources CONFIGURE_DEPENDS ${in_ops} ${in_xla})
  list(TRANSFORM sources REPLACE "[^/]+$" "*.cc" OUTPUT_VARIABLE neighbours)
  list(REMOVE_DUPLICATES neighbours)
  file(GLOB shared CONFIGURE_DEPENDS ${neighbours})
  list(FILTER shared EXCLUDE REGEX "/(cpu|cuda)[^/]*$")
  set(library jaxkern_${platform})
  add_library(${library} MODULE ${sources} ${shared})
  target_include_directories(${library} SYSTEM PRIVATE "${xla_include}")
  install(TARGETS ${library} DESTINATION jaxkern)
endfunction()

add_platform(cpu cpu*.cc)
# Vectors cross only inlined calls, so GCC's notes on their calling convention do not apply.
target_compile_options(jaxkern_cpu PRIVATE -Wno-psabi -fno-math-errno -fno-trapping-math)
if(JAXKERN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(jaxkern_cpu PRIVATE ${sanitizers} -O1 -g1)
  target_link_options(jaxkern_cpu PRIVATE ${sanitizers})
endif()

if(NOT JAXKERN_CUDA OR (JAXKERN_CUDA STREQUAL "AUTO" AND NOT CMAKE_SYSTEM_NAME STREQUAL "Linux"))
  return()
endif()

include(find_nvcc.cmake)
find_nvcc(nvcc why_not)
if(NOT nvcc AND JAXKERN_CUDA STREQUAL "AUTO")
  # pip hides this warning, so the loader repeats the reason to whoever asks for a CUDA kernel.
  message(WARNING "Building for the CPU alone, because ${why_not}")
  file(WRITE "${CMAKE_BINARY_DIR}/cuda_build_failure.txt" "${why_not}\n")
  install(FILES "${CMAKE_BINARY_DIR}/cuda_build_failure.txt" DESTINATION jaxkern)
  return()
elseif(NOT nvcc)
  message(FATAL_ERROR "JAXKERN_CUDA is ON, but ${why_not}")
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}")
if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")  # PyPI's nvcc does not find its own libraries
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${CMAKE_MATCH_1}/lib\"")
endif()
set(CMAKE_CUDA_ARCHITECTURES ${JAXKERN_CUDA_ARCHITECTURES})
enable_language(CUDA)
if(JAXKERN_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
endif()

add_platform(cuda *.cu cuda*.cc)
if(JAXKERN_CUDA_ARCHITECTURES MATCHES "(^|;)90a")
  # These kernels use instructions that no other chip has, earlier or later.
  find_in_python(cutlass_include cutlass_library/source/include)
  file(GLOB sources CONFIGURE_DEPENDS ops/*/sm90/*.cu ops/*/sm90/*.cc)
  add_library(sm90 OBJECT ${sources})
  target_include_directories(sm90 SYSTEM PRIVATE "${cutlass_include}")
  set_target_properties(sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(jaxkern_cuda PRIVATE sm90)
  target_compile_definitions(jaxkern_cuda PRIVATE JAXKERN_SM90)
  list(APPEND cuda_targets sm90)
endif()
list(JOIN JAXKERN_CUDA_ARCHITECTURES " " architectures)
foreach(target jaxkern_cuda ${cuda_targets})
  target_compile_definitions(${target} PRIVATE
    JAXKERN_CUDA="CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
endforeach()
# Keeps the static CUDA runtime's symbols away from the one that JAX loads.
target_link_options(jaxkern_cuda PRIVATE LINKER:--exclude-libs,ALL)
