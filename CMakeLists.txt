cmake_minimum_required(VERSION 3.26)
project(pykvcore LANGUAGES CXX)

set(PYKVCORE_CUDA_ARCHS "" CACHE STRING
    "GPU architectures, such as \"80;90\". Default: the GPUs present, else 80;90")
option(PYKVCORE_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(Threads REQUIRED)
include(cuda_src/toolchain/nvcc.cmake)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(PYKVCORE_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-g1;-O1;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(cuda_src)

set(module_suffix ".${Python_SOABI}.so")
if(SKBUILD_SABI_VERSION)
  set(module_suffix ".abi3.so")
endif()

# One process translates all modules, since most of Cython's time for a module goes into starting up. Its
# output is one flat folder, so no two .pyx files may have the same name.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} pykvcore/*.pyx)
file(GLOB_RECURSE declarations CONFIGURE_DEPENDS pykvcore/*.pxd)
set(translated ${PROJECT_BINARY_DIR}/cython)
add_custom_command(
  OUTPUT ${translated}/stamp DEPENDS ${sources} ${declarations} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM
  COMMAND ${CMAKE_COMMAND} -E make_directory ${translated}
  COMMAND Python::Interpreter -m cython -3 --cplus --no-c-in-traceback -I . -o ${translated}
          -X c_string_type=str,c_string_encoding=ascii,annotation_typing=False,auto_pickle=False ${sources}
  COMMAND ${CMAKE_COMMAND} -E touch ${translated}/stamp)
add_custom_target(cythonize DEPENDS ${translated}/stamp)

# A module's target has its dotted name.
set(library_module pykvcore._core.kvcore)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  cmake_path(GET source PARENT_PATH folder)
  string(REPLACE "/" "." module ${folder}/${name})
  file(RELATIVE_PATH to_library /${folder} /pykvcore/_core)
  # Only a module whose translation has changed is compiled again.
  add_custom_command(
    OUTPUT ${name}.cpp DEPENDS ${translated}/stamp VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy_if_different ${translated}/${name}.cpp ${name}.cpp)
  # SHARED, not MODULE, so that the other modules can link to the library's.
  add_library(${module} SHARED ${name}.cpp)
  add_dependencies(${module} cythonize)
  set_target_properties(${module} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} SUFFIX ${module_suffix} LIBRARY_OUTPUT_DIRECTORY ${folder}
    INSTALL_RPATH "$ORIGIN/${to_library}" CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
  target_include_directories(${module} PRIVATE cuda_src)
  target_include_directories(${module} SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_compile_options(${module} PRIVATE -O2 -fno-strict-aliasing -fwrapv)
  if(SKBUILD_SABI_VERSION)
    target_compile_definitions(${module} PRIVATE Py_LIMITED_API=0x030C0000)
  endif()
  if(NOT module STREQUAL library_module)
    target_link_libraries(${module} PRIVATE ${library_module})
  endif()
  install(TARGETS ${module} LIBRARY DESTINATION ${folder})
endforeach()

# One module holds the library and the CUDA runtime, so there is one copy of their state. The runtime's
# symbols stay hidden, or they would clash with torch's or CuPy's.
target_link_libraries(${library_module} PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,kvcore>" Threads::Threads ${CMAKE_DL_LIBS} rt)
target_link_options(${library_module} PRIVATE
  "LINKER:--exclude-libs,libcudart_static.a:libcudadevrt.a,-Bsymbolic-functions")
