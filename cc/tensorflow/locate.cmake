# Sets TF_VERSION, TF_DIR, TF_INCLUDE and TF_DEFINITIONS from the build's Python.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
import tensorflow as tf
config = tf.sysconfig
definitions = [flag for flag in config.get_compile_flags() if flag.startswith("-D")]
print(tf.__version__, config.get_lib(), config.get_include(), *definitions, sep=";", end="")
]]
  OUTPUT_VARIABLE TF_DEFINITIONS
  ERROR_VARIABLE tensorflow_log
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import TensorFlow:\n${tensorflow_log}")
endif()
list(POP_FRONT TF_DEFINITIONS TF_VERSION TF_DIR TF_INCLUDE)
