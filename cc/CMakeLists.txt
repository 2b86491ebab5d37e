cmake_minimum_required(VERSION 3.25)
project(manyclass LANGUAGES CXX)

set(MANYCLASS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc 12 or 13 is found")
option(MANYCLASS_WERROR "Treat warnings as errors" OFF)
option(MANYCLASS_EMULATE_CUDA "For tests: add manyclass_emulated, which runs the CUDA kernels on the host" OFF)

set(CMAKE_CXX_STANDARD 17)  # TensorFlow's absl does not link under C++20.
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(tensorflow/locate.cmake)
include(cuda_toolkit.cmake)

add_library(manyclass_flags INTERFACE)
target_include_directories(manyclass_flags INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(manyclass_flags INTERFACE cxx_std_17)
target_compile_options(manyclass_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-fno-trapping-math>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${MANYCLASS_WERROR}>>:-Werror>")

# The CPU kernels take Highway from TensorFlow's wheel, and nothing else of TensorFlow.
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
add_library(manyclass_cpu OBJECT ${cpu_sources})
target_include_directories(manyclass_cpu SYSTEM PRIVATE ${TF_INCLUDE}/external/highway)
target_link_libraries(manyclass_cpu PRIVATE manyclass_flags)

add_library(tensorflow_headers INTERFACE)
target_include_directories(tensorflow_headers SYSTEM INTERFACE
  ${TF_INCLUDE} ${TF_INCLUDE}/external/highwayhash ${TF_INCLUDE}/external/farmhash_archive/src)
target_compile_options(tensorflow_headers INTERFACE ${TF_DEFINITIONS} -DNDEBUG -O1)

file(GLOB bridge_sources CONFIGURE_DEPENDS tensorflow/*.cc)
list(FILTER bridge_sources EXCLUDE REGEX "build_info|xla_handler")
add_library(manyclass_bridge OBJECT ${bridge_sources})
target_compile_definitions(manyclass_bridge PRIVATE MC_WITH_GPU=$<BOOL:${MANYCLASS_WITH_CUDA}>)
target_link_libraries(manyclass_bridge PRIVATE manyclass_flags tensorflow_headers)

if(MANYCLASS_WITH_CUDA)
  add_subdirectory(cuda)
endif()
if(MANYCLASS_EMULATE_CUDA)
  add_subdirectory(../tests/native/emulation emulation EXCLUDE_FROM_ALL)
endif()

# Builds `folder`/_manyclass.so, and beside it the description that Python reads before it loads a
# library that another TensorFlow could not link. The other arguments are the CUDA kernels, if any.
file(GLOB op_sources CONFIGURE_DEPENDS ops/*.cc ffi/*.cc)
function(add_op_library target folder architectures)
  add_library(${target} MODULE ${op_sources} tensorflow/build_info.cc tensorflow/xla_handler.cc)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME _manyclass LIBRARY_OUTPUT_DIRECTORY ${folder}
    SKIP_BUILD_RPATH ON)  # TensorFlow is loaded first.
  target_compile_definitions(${target} PRIVATE MC_WITH_CPU=1 "MC_WITH_CUDA=$<BOOL:${ARGN}>")
  target_link_directories(${target} PRIVATE ${TF_DIR})
  # The CUDA runtime must come before TensorFlow, whose stubs would take its calls otherwise.
  target_link_libraries(${target} PRIVATE manyclass_flags manyclass_cpu manyclass_bridge ${ARGN}
    tensorflow_headers -l:libtensorflow_framework.so.2 -l:libtensorflow_cc.so.2)
  target_link_options(${target} PRIVATE LINKER:-z,defs LINKER:--exclude-libs,ALL)
  file(CONFIGURE OUTPUT ${folder}/_manyclass.json CONTENT
    "{\"tensorflow\": \"${TF_VERSION}\", \"cuda_architectures\": \"${architectures}\"}\n")
endfunction()

if(MANYCLASS_WITH_CUDA)
  add_op_library(manyclass ${PROJECT_BINARY_DIR} "${MANYCLASS_ARCHITECTURES}"
    manyclass_cuda CUDA::cudart_static)
else()
  add_op_library(manyclass ${PROJECT_BINARY_DIR} "")
endif()
install(TARGETS manyclass DESTINATION tf_ops)
install(FILES ${PROJECT_BINARY_DIR}/_manyclass.json DESTINATION tf_ops)

if(MANYCLASS_EMULATE_CUDA)
  add_op_library(manyclass_emulated ${PROJECT_BINARY_DIR}/emulated "" manyclass_emulation)
  target_link_libraries(manyclass_emulated PRIVATE manyclass_emulated_xla)
  target_compile_definitions(manyclass_emulated PRIVATE MC_EMULATE_CUDA=1)
  set_target_properties(manyclass_emulated PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
