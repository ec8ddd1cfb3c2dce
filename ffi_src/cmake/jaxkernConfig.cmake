# What `find_package(jaxkern)` provides, and what jaxkern's own kernels are built with:
#
#   jaxkern_add_library(<name> [SOURCES <file>...] [CPU <file>...] [CUDA <file>...]
#                       [DESTINATION <folder>])
#
# It adds the targets <name>_cpu and <name>_cuda, each if that platform has files and a compiler.
# SOURCES, such as the bindings, go into both. They are plain shared libraries that link neither
# Python nor a CUDA driver. They are installed in DESTINATION, which by default is <name>.
include_guard()
cmake_policy(VERSION 3.26)
enable_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter)

# A CMake variable that defaults to the environment's, since that is easier to pass through pip.
function(jaxkern_switch name default description)
  if(DEFINED ENV{${name}})
    set(default "$ENV{${name}}")
  endif()
  set(${name} "${default}" CACHE STRING "${description}")
endfunction()

jaxkern_switch(JAXKERN_CUDA AUTO "Build the CUDA library: ON, OFF, or AUTO (on Linux)")
jaxkern_switch(JAXKERN_CUDA_ARCHITECTURES "80;90a-real" "As CMAKE_CUDA_ARCHITECTURES")

# Sets `variable` to where `path` lies among the build environment's Python packages. Unless
# OPTIONAL follows, it must be there.
function(jaxkern_find_in_python variable path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import os, sys; print(next(filter(os.path.exists, (f'{p}/${path}' for p in sys.path if p)), ''))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT found AND NOT "OPTIONAL" IN_LIST ARGN)
    message(FATAL_ERROR "No package of ${Python_EXECUTABLE} provides ${path}. Build with "
                        "`pip install .`, or set JAXKERN_CUDA=OFF if that is a CUDA file.")
  endif()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

jaxkern_find_in_python(JAXKERN_XLA_INCLUDE jaxlib/include)

if(JAXKERN_CUDA AND (CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT JAXKERN_CUDA STREQUAL "AUTO"))
  include("${CMAKE_CURRENT_LIST_DIR}/find_nvcc.cmake")
  jaxkern_find_nvcc(JAXKERN_NVCC JAXKERN_WHY_NO_NVCC)
  if(JAXKERN_NVCC)
    set(CMAKE_CUDA_COMPILER "${JAXKERN_NVCC}")
    if(JAXKERN_NVCC MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")  # PyPI's does not find its own libraries
      set(CMAKE_CUDA_FLAGS_INIT "-L\"${CMAKE_MATCH_1}/lib\"")
    endif()
    set(CMAKE_CUDA_ARCHITECTURES ${JAXKERN_CUDA_ARCHITECTURES})
    enable_language(CUDA)
  elseif(JAXKERN_CUDA STREQUAL "AUTO")
    message(WARNING "Building for the CPU alone, because ${JAXKERN_WHY_NO_NVCC}")
  else()
    message(FATAL_ERROR "JAXKERN_CUDA is ON, but ${JAXKERN_WHY_NO_NVCC}")
  endif()
endif()

# Lets `target`, a part of the library `name` for "cpu" or "cuda", compile against the headers.
function(jaxkern_use_headers target name platform)
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH root)
  target_include_directories(${target} PRIVATE "${root}/include")
  target_compile_definitions(${target} PRIVATE JAXKERN_LIBRARY="${name}")
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CUDA_STANDARD 20 CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
    POSITION_INDEPENDENT_CODE ON CXX_SCAN_FOR_MODULES OFF)
  if(platform STREQUAL "cuda")
    list(JOIN JAXKERN_CUDA_ARCHITECTURES " " architectures)
    target_compile_definitions(${target} PRIVATE
      JAXKERN_CUDA="CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  else()
    # Vectors cross only inlined calls, so GCC's notes on their calling convention do not apply.
    target_compile_options(${target} PRIVATE -Wno-psabi -fno-math-errno -fno-trapping-math)
  endif()
endfunction()

function(jaxkern_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" DESTINATION "SOURCES;CPU;CUDA")
  if(arg_UNPARSED_ARGUMENTS OR NOT (arg_CPU OR arg_CUDA))
    message(FATAL_ERROR "Write jaxkern_add_library(${name} [SOURCES ...] CPU ... CUDA ...)")
  endif()
  if(NOT arg_DESTINATION)
    set(arg_DESTINATION ${name})
  endif()

  cmake_path(REPLACE_FILENAME CMAKE_CURRENT_FUNCTION_LIST_DIR xla OUTPUT_VARIABLE xla)
  set(layer array.cc call.cc nonlinearity.cc)
  set(layer_cpu ${layer} cpu_parallel.cc cpu_platform.cc)
  set(layer_cuda ${layer} platform.cu)
  foreach(platform cpu cuda)
    string(TOUPPER ${platform} keyword)
    if(NOT arg_${keyword} OR (platform STREQUAL "cuda" AND NOT JAXKERN_NVCC))
      continue()
    endif()
    set(target ${name}_${platform})
    list(TRANSFORM layer_${platform} PREPEND "${xla}/")
    add_library(${target} MODULE ${arg_${keyword}} ${arg_SOURCES} ${layer_${platform}})
    jaxkern_use_headers(${target} ${name} ${platform})
    target_include_directories(${target} SYSTEM PRIVATE "${JAXKERN_XLA_INCLUDE}")
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
      # The first keeps the static CUDA runtime's symbols away from the one that JAX loads. The
      # second makes a launcher that is declared and not defined an error here, and not at import.
      target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
    endif()
    install(TARGETS ${target} DESTINATION ${arg_DESTINATION})
  endforeach()

  if(arg_CUDA AND JAXKERN_WHY_NO_NVCC)
    # pip hides CMake's warning, so the loader repeats the reason to whoever asks for a CUDA kernel.
    set(note "${CMAKE_CURRENT_BINARY_DIR}/lib${name}_cuda_failure.txt")
    file(WRITE "${note}" "${JAXKERN_WHY_NO_NVCC}\n")
    install(FILES "${note}" DESTINATION ${arg_DESTINATION})
  endif()
endfunction()
