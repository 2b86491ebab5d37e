file(GLOB cuda_sources CONFIGURE_DEPENDS *.cu)
add_library(manyclass_cuda STATIC ${cuda_sources})
set_target_properties(manyclass_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON
  CUDA_RUNTIME_LIBRARY None CUDA_VISIBILITY_PRESET hidden)
target_compile_options(manyclass_cuda PRIVATE
  ${MANYCLASS_GENCODE} -Xcompiler=-Wall,-Wextra -Xfatbin=-compress-all -Wno-deprecated-gpu-targets
  "$<$<BOOL:${MANYCLASS_WERROR}>:-Werror=all-warnings;-Xcompiler=-Werror>")
target_link_libraries(manyclass_cuda PRIVATE manyclass_flags PUBLIC ${MANYCLASS_CUDART} dl pthread rt)
