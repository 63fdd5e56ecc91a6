cmake_minimum_required(VERSION 3.26)
project(pykvcore LANGUAGES CXX)

set(PYKVCORE_CUDA_ARCHS "" CACHE STRING
    "GPU architectures, such as \"80;90\"; the last also gets PTX. Default: the GPUs present, else 80;90")
option(PYKVCORE_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(Threads REQUIRED)
include(cuda_src/toolchain.cmake)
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

file(GLOB modules CONFIGURE_DEPENDS pykvcore/*.pyx)
foreach(source IN LISTS modules)
  cmake_path(GET source STEM name)
  add_custom_command(
    OUTPUT ${name}.cpp DEPENDS ${source} DEPFILE ${name}.cpp.dep VERBATIM
    COMMAND Python::Interpreter -m cython -3 --cplus --depfile --no-c-in-traceback -I ${PROJECT_SOURCE_DIR}
            -X c_string_type=str,c_string_encoding=ascii,annotation_typing=False,auto_pickle=False
            ${source} -o ${name}.cpp)
  # SHARED, not MODULE, so that the other modules can link to _kvcore.
  add_library(${name} SHARED ${name}.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ${module_suffix} INSTALL_RPATH "$ORIGIN"
                                           CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
  target_include_directories(${name} PRIVATE cuda_src)
  target_include_directories(${name} SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_compile_options(${name} PRIVATE -O2 -fno-strict-aliasing -fwrapv)
  if(SKBUILD_SABI_VERSION)
    target_compile_definitions(${name} PRIVATE Py_LIMITED_API=0x030C0000)
  endif()
  if(NOT name STREQUAL "_kvcore")
    target_link_libraries(${name} PRIVATE _kvcore)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION pykvcore)
endforeach()

# _kvcore alone holds the library and the CUDA runtime, so there is one copy of their state. The runtime's
# symbols stay hidden, or they would clash with torch's or CuPy's.
target_link_libraries(_kvcore PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,kvcore>" Threads::Threads ${CMAKE_DL_LIBS} rt)
target_link_options(_kvcore PRIVATE "LINKER:--exclude-libs,libcudart_static.a:libcudadevrt.a,-Bsymbolic-functions")
