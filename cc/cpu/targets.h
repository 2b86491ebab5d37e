// The SIMD targets to compile: AVX-512, AVX2 and SSE2 on x86, NEON on Arm. Include this first.
#ifndef MANYCLASS_CPU_TARGETS_H_
#define MANYCLASS_CPU_TARGETS_H_

#if defined(HWY_DISABLED_TARGETS)  // The caller has chosen.
#elif defined(__x86_64__) && !defined(__SSSE3__)
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2))
#elif defined(__aarch64__)
#define HWY_DISABLED_TARGETS (~HWY_NEON_WITHOUT_AES)
#endif

#endif  // MANYCLASS_CPU_TARGETS_H_
