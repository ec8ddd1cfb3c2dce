# Sets `result` to the first nvcc that works on this machine, or else `reason` to why none does.
#
# CUDACXX names the only one to try. Otherwise the machine's own comes first, since it is likelier to
# match the driver than the one from PyPI.
function(jaxkern_find_nvcc result reason)
  if(CMAKE_CUDA_COMPILER)
    set(candidates "${CMAKE_CUDA_COMPILER}")
  elseif(DEFINED ENV{CUDACXX})
    set(candidates "$ENV{CUDACXX}")
  else()
    find_program(on_path nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
    jaxkern_find_in_python(from_pypi nvidia/cu13/bin/nvcc OPTIONAL)
    set(candidates ${on_path} ${from_pypi})
    list(FILTER candidates EXCLUDE REGEX "-NOTFOUND$")
  endif()

  # A C library or a g++ that is newer than nvcc fails in these headers.
  set(trial "${CMAKE_BINARY_DIR}/trial.cu")
  file(WRITE "${trial}" [[
#include <algorithm>
#include <cmath>
#include <functional>
#include <sstream>
#include <thread>
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
#error jaxkern needs CUDA 12.4 or later
#endif
]])
  if(DEFINED ENV{CUDAHOSTCXX})
    set(host -ccbin "$ENV{CUDAHOSTCXX}")
  endif()
  separate_arguments(flags NATIVE_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")

  set(failures "")
  foreach(nvcc IN LISTS candidates)
    execute_process(
      COMMAND "${nvcc}" ${host} ${flags} -std=c++20 -arch=sm_80 -c "${trial}" -o "${trial}.o"
      RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(status EQUAL 0)
      set(${result} "${nvcc}" PARENT_SCOPE)
      return()
    endif()
    string(REGEX MATCH "(error|fatal)[^\n]*" line "${log}\nerror: ${status}")
    string(APPEND failures " ${nvcc} gave \"${line}\".")
  endforeach()
  set(${result} "" PARENT_SCOPE)
  set(${reason} "no CUDA compiler worked.${failures} Reinstall with CUDACXX set to an nvcc that \
supports this machine's g++ and C library" PARENT_SCOPE)
endfunction()
