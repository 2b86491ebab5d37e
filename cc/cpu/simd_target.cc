#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd_target.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

int64_t CompiledFor() { return HWY_TARGET; }

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
namespace {

std::vector<int64_t> Targets() {
  // Asked only once, because hwy::SupportedTargets() points the dispatch back at the best target.
  static const int64_t supported = hwy::SupportedTargets() & HWY_TARGETS;
  std::vector<int64_t> targets;
  for (int64_t rest = supported; rest != 0; rest &= rest - 1) targets.push_back(rest & -rest);
  return targets;
}

}  // namespace

HWY_EXPORT(CompiledFor);

std::string SimdTarget() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(CompiledFor)()); }

std::vector<std::string> SimdTargets() {
  std::vector<std::string> names;
  for (int64_t target : Targets()) names.push_back(hwy::TargetName(target));
  return names;
}

void UseSimdTarget(const std::string& name) {
  for (int64_t target : Targets()) {
    if (name != hwy::TargetName(target)) continue;
    hwy::DisableTargets(target - 1);  // Better targets have lower bits.
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  }
}

}  // namespace manyclass::cpu
#endif
