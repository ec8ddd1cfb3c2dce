# Builds libjaxkern_cpu.so and libjaxkern_cuda.so: plain shared libraries that link neither Python
# nor a CUDA driver. Each is the bindings plus one platform's kernels.
cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

set(JAXKERN_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO (on Linux)")
set(JAXKERN_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "As CMAKE_CUDA_ARCHITECTURES")

find_package(Python REQUIRED COMPONENTS Interpreter)

# Sets `variable` to where `path` lies among the build environment's Python packages.
function(find_in_python variable path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import os, sys; print(next(filter(os.path.exists, (f'{p}/${path}' for p in sys.path if p)), ''))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT found)
    message(FATAL_ERROR "No installed Python package provides ${path}. Build with `pip install .`, "
                        "which fetches it, or set JAXKERN_CUDA=OFF if that is a CUDA file.")
  endif()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

find_in_python(xla_include jaxlib/include)

function(add_platform platform)
  file(GLOB sources CONFIGURE_DEPENDS ${platform}/*.cc ${platform}/*.cu bindings/*.cc)
  set(library jaxkern_${platform})
  add_library(${library} MODULE ${sources})
  target_include_directories(${library} PRIVATE .)
  target_include_directories(${library} SYSTEM PRIVATE "${xla_include}")
  target_compile_options(${library} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
  set_target_properties(${library} PROPERTIES
    CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
    CXX_SCAN_FOR_MODULES OFF)
  install(TARGETS ${library} DESTINATION jaxkern)
endfunction()

add_platform(cpu)
# Vectors cross only inlined calls, so GCC's notes on their calling convention do not apply.
target_compile_options(jaxkern_cpu PRIVATE -Wno-psabi -fno-math-errno -fno-trapping-math)

if(JAXKERN_CUDA STREQUAL "AUTO")
  string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux JAXKERN_CUDA)
endif()
if(NOT JAXKERN_CUDA)
  return()
endif()

# The machine's own nvcc is likelier to match its driver than the one from PyPI.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
  if(nvcc)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
    string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  endif()
  if(NOT nvcc OR NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.4)
    find_in_python(toolkit nvidia/cu13/bin/nvcc)
    set(nvcc "${toolkit}")
    cmake_path(SET toolkit_lib NORMALIZE "${toolkit}/../../lib")
    set(CMAKE_CUDA_FLAGS_INIT "-L\"${toolkit_lib}\"")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
set(CMAKE_CUDA_ARCHITECTURES ${JAXKERN_CUDA_ARCHITECTURES})
enable_language(CUDA)

add_platform(cuda)
list(JOIN JAXKERN_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(jaxkern_cuda PRIVATE
  JAXKERN_CUDA="CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
target_compile_options(jaxkern_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
# Keeps the static CUDA runtime's symbols away from the one that JAX loads.
target_link_options(jaxkern_cuda PRIVATE LINKER:--exclude-libs,ALL)
