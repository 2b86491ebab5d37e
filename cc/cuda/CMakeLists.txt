file(GLOB cuda_sources CONFIGURE_DEPENDS *.cu)
add_library(manyclass_cuda STATIC ${cuda_sources})
set_target_properties(manyclass_cuda PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(manyclass_cuda PRIVATE manyclass_flags)

if(MANYCLASS_EMULATE_CUDA)
  # The host compiler takes the same sources, and finds the tests' cuda_runtime.h for NVIDIA's.
  set(emulation ${CMAKE_CURRENT_SOURCE_DIR}/../../tests/native/emulation)
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  target_sources(manyclass_cuda PRIVATE ${emulation}/emulation.cc)
  target_include_directories(manyclass_cuda PRIVATE ${emulation})
  target_compile_options(manyclass_cuda PRIVATE -O2 -fno-strict-aliasing -Wno-unknown-pragmas)
else()
  find_package(CUDAToolkit REQUIRED)
  set_target_properties(manyclass_cuda PROPERTIES
    CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(manyclass_cuda PRIVATE
    ${MANYCLASS_GENCODE} -Xcompiler=-Wall,-Wextra -Xfatbin=-compress-all
    "$<$<BOOL:${MANYCLASS_WERROR}>:-Werror=all-warnings;-Xcompiler=-Werror>")
  target_link_libraries(manyclass_cuda PUBLIC CUDA::cudart_static)
endif()
