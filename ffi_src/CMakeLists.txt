# Builds libjaxkern_cpu.so and libjaxkern_cuda.so as an extension's libraries are built, and installs
# what an extension needs for that.
cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

include(cmake/jaxkernConfig.cmake)
install(DIRECTORY cmake include xla DESTINATION jaxkern)

jaxkern_switch(JAXKERN_STRICT OFF "Fail if a CUDA kernel spills registers")
jaxkern_switch(JAXKERN_SANITIZE OFF "Build the CPU library with ASan and UBSan")

include_directories(.)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(JAXKERN_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
endif()

# A file's name says which library it is for, so a new family needs no change here:
#   cpu*.cc            the CPU's
#   *.cu and cuda*.cc  CUDA's
#   sm90/*             CUDA's, compiled for Hopper alone
#   any other *.cc     each library that has a file from the same folder
function(find_sources variable)
  list(TRANSFORM ARGN PREPEND "ops/*/")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  list(TRANSFORM sources REPLACE "[^/]+$" "*.cc" OUTPUT_VARIABLE neighbours)
  list(REMOVE_DUPLICATES neighbours)
  file(GLOB shared CONFIGURE_DEPENDS ${neighbours})
  list(FILTER shared EXCLUDE REGEX "/(cpu|cuda)[^/]*$")
  set(${variable} ${sources} ${shared} PARENT_SCOPE)
endfunction()

# These kernels use instructions that no other chip has, earlier or later. They take the longest to
# compile, and Ninja starts targets in the order that they are added.
if(JAXKERN_NVCC AND JAXKERN_CUDA_ARCHITECTURES MATCHES "(^|;)90a")
  jaxkern_find_in_python(cutlass_include cutlass_library/source/include)
  file(GLOB sources CONFIGURE_DEPENDS ops/*/sm90/*.cu ops/*/sm90/*.cc)
  add_library(sm90 OBJECT ${sources})
  jaxkern_use_headers(sm90 jaxkern cuda)
  target_include_directories(sm90 SYSTEM PRIVATE "${cutlass_include}")
  set_target_properties(sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
endif()

find_sources(cpu_sources cpu*.cc)
find_sources(cuda_sources *.cu cuda*.cc)
jaxkern_add_library(jaxkern CPU ${cpu_sources} CUDA ${cuda_sources})
if(TARGET sm90)
  target_link_libraries(jaxkern_cuda PRIVATE sm90)
  target_compile_definitions(jaxkern_cuda PRIVATE JAXKERN_SM90)
endif()

if(JAXKERN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(jaxkern_cpu PRIVATE ${sanitizers} -O1 -g1)
  target_link_options(jaxkern_cpu PRIVATE ${sanitizers})
endif()
