// XLA's call_frame.h wants one name from MLIR's header, which cannot compile from TensorFlow's
// wheel.
namespace mlir {
class DictionaryAttr;
}
