// XLA's GPU compiler, for TensorFlow's own description of an H100. It needs no device.

#include <string>

#include "xla/backends/gpu/target_config/target_config.h"
#include "xla/debug_options_flags.h"
#include "xla/hlo/ir/hlo_module.h"
#include "xla/service/compiler.h"
#include "xla/stream_executor/cuda/cuda_platform_id.h"

namespace {

absl::StatusOr<std::string> Compile(absl::string_view serialized) {
  using xla::HloModule;
  xla::HloModuleProto proto;
  if (!proto.ParseFromString(serialized)) return absl::InvalidArgumentError("Not an HLO module");
  TF_ASSIGN_OR_RETURN(
      auto config, HloModule::CreateModuleConfigFromProto(proto, xla::GetDebugOptionsFromFlags()));
  TF_ASSIGN_OR_RETURN(auto module, HloModule::CreateFromProto(proto, config));

  TF_ASSIGN_OR_RETURN(auto h100, xla::gpu::GetGpuTargetConfig(xla::gpu::GpuModel::H100_SXM));
  TF_ASSIGN_OR_RETURN(auto target, xla::gpu::GpuTargetConfig::FromProto(h100));
  xla::Compiler::CompileOptions options;
  options.gpu_topology = xla::GetSingleDeviceGpuTopology("", target);

  TF_ASSIGN_OR_RETURN(auto compiler,
                      xla::Compiler::GetForPlatform(stream_executor::cuda::kCudaPlatformId));
  TF_ASSIGN_OR_RETURN(module, compiler->RunHloPasses(std::move(module), nullptr, options));
  std::string optimized = module->ToString();
  TF_RETURN_IF_ERROR(compiler->RunBackend(std::move(module), nullptr, options).status());
  return optimized;
}

}  // namespace

// Returns the optimized module, or the error, as text that lasts until the next call.
extern "C" const char* compile_for_h100(const char* module, size_t size, bool* accepted) {
  static std::string text;
  const absl::StatusOr<std::string> result = Compile({module, size});
  *accepted = result.ok();
  text = result.ok() ? *result : result.status().ToString();
  return text.c_str();
}
