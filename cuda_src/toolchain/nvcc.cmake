# Chooses the CUDA compiler and the GPU architectures. Include it before enable_language(CUDA).

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # NVIDIA's compiler from PyPI, which build_backend.py asks for where the system has none.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE pypi_toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_program(system_nvcc nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin NO_CMAKE_SYSTEM_PATH)
  if(pypi_toolkit AND EXISTS "${pypi_toolkit}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${pypi_toolkit}/bin/nvcc" CACHE FILEPATH "")
    # Its nvcc looks in lib64, but the libraries are in lib.
    set(CMAKE_CUDA_FLAGS "-L${pypi_toolkit}/lib ${CMAKE_CUDA_FLAGS}" CACHE STRING "" FORCE)
  elseif(system_nvcc)
    set(CMAKE_CUDA_COMPILER "${system_nvcc}" CACHE FILEPATH "")
  endif()
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

if(NOT PYKVCORE_CUDA_ARCHS)
  set(PYKVCORE_CUDA_ARCHS "$ENV{PYKVCORE_CUDA_ARCHS}")
endif()
string(REGEX MATCHALL "[0-9]+\\.?[0-9]" archs "${PYKVCORE_CUDA_ARCHS}")
if(PYKVCORE_CUDA_ARCHS AND NOT archs)
  message(FATAL_ERROR "PYKVCORE_CUDA_ARCHS must list architectures, such as \"80;90\"; got \"${PYKVCORE_CUDA_ARCHS}\"")
endif()
if(NOT archs)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  if(NOT failed)
    string(REGEX MATCHALL "([1-9][0-9]|[89])\\.[0-9]" archs "${present}")
  endif()
endif()
if(NOT archs)
  set(archs 80 90)
endif()
list(TRANSFORM archs REPLACE "\\." "")
list(REMOVE_DUPLICATES archs)
list(SORT archs COMPARE NATURAL)
list(GET archs 0 oldest)
if(oldest LESS 80)
  message(FATAL_ERROR "pykvcore needs sm_80 or newer; got sm_${oldest}")
endif()
# Later GPUs run PTX. That of sm_90a would not do, and one more pass for it takes a quarter of the build.
set(portable ${archs})
if(oldest LESS 90)
  list(REMOVE_ITEM portable 90)
endif()
list(GET portable -1 newest)
# Prefill uses Hopper's own instructions, which only sm_90a has.
list(TRANSFORM archs REPLACE "^90$" "90a")
list(TRANSFORM archs APPEND "-real")
set(CMAKE_CUDA_ARCHITECTURES ${archs} ${newest}-virtual)
message(STATUS "pykvcore: building for ${CMAKE_CUDA_ARCHITECTURES}")
