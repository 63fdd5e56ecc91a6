# The native library. It has a folder of its own in the build tree because each isolated `pip install`
# clears the top one's objects, and these are the slow ones to make again.

file(GLOB_RECURSE native_sources CONFIGURE_DEPENDS *.cpp *.cu)
add_library(kvcore STATIC ${native_sources})
target_include_directories(kvcore PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(kvcore SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Without contraction, CPU results don't depend on whether the processor has FMA.
target_compile_options(kvcore PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-math-errno;-fno-semantic-interposition>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
