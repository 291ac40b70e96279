// A norm's activations, with their derivatives. The compiler drops whichever of the two is not used.
#pragma once

#include "../norm.h"
#include "vec.h"

namespace fastcore {
namespace {

struct Activated {
  Vec value, slope;
};

FASTCORE_INLINE Vec from_0_to_6(Vec z) { return min(splat(6.f), max(Vec{}, z)); }

FASTCORE_INLINE Activated elu(Vec z, Vec alpha) {
  const Vec e = exp_neg(abs(z));
  // Near zero, e - 1 would cancel.
  const Vec series = z + z * z * (1.f / 2 + z * (1.f / 6 + z * (1.f / 24 + z * (1.f / 120 + z * (1.f / 720)))));
  return {z > 0.f ? z : alpha * (z > -0.25f ? series : e - 1.f), z > 0.f ? splat(1.f) : alpha * e};
}

// z * sigmoid(u), where `rate` is the derivative of u by z.
FASTCORE_INLINE Activated gated(Vec z, Vec u, Vec rate) {
  const Vec e = exp_neg(abs(u)), large = 1.f / (1.f + e), small = e * large, gate = u < 0.f ? small : large;
  return {z * gate, gate + z * (large * small) * rate};
}

FASTCORE_INLINE Activated silu(Vec z) { return gated(z, z, splat(1.f)); }

// (1 + tanh(u)) / 2 is sigmoid(2 u).
FASTCORE_INLINE Activated gelu_by_tanh(Vec z) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  return gated(z, z * (kLinear + kCubic * z * z), kLinear + 3 * kCubic * z * z);
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
FASTCORE_INLINE Activated gelu(Vec z) {
  const Vec density = 0.39894228f * exp_neg(0.5f * z * z), t = 1.f / (1.f + 0.2316419f * abs(z));
  const Vec tail =
      density * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  // Near zero, that takes more roundings than the series does.
  const Vec s = z * z, series = 1.f + s * (-1.f / 6 + s * (1.f / 40 + s * (-1.f / 336 + s * (1.f / 3456))));
  const Vec below = s < 0.25f ? 0.5f + 0.39894228f * z * series : z < 0.f ? tail : 1.f - tail;
  return {z * below, below + z * density};
}

// One of those that are compiled as `kActivation`.
template <NormActivation kActivation>
struct Activation {
  Vec slope;
  NormActivation activation;

  FASTCORE_INLINE Activated smooth(Vec z) const {
    if (activation == NormActivation::elu) return elu(z, slope);
    if (activation == NormActivation::silu) return silu(z);
    return activation == NormActivation::gelu ? gelu(z) : gelu_by_tanh(z);
  }

  FASTCORE_INLINE Vec activate(Vec z) const {
    if constexpr (kActivation == NormActivation::hard)
      return activation == NormActivation::relu6 ? from_0_to_6(z) : z * (from_0_to_6(z + 3.f) * (1.f / 6));
    if constexpr (kActivation == NormActivation::smooth) return smooth(z).value;
    return gate(z, z);
  }

  // Multiplies by the activation's derivative at z. NaN passes where it does in torch's vector loops.
  FASTCORE_INLINE Vec gate(Vec z, Vec value) const {
    if constexpr (kActivation == NormActivation::smooth) return value * smooth(z).slope;
    if (kActivation == NormActivation::hard && activation == NormActivation::relu6)
      return only((z > 0.f) & (z < 6.f), value);
    if (kActivation == NormActivation::hard)
      return z >= 3.f ? value : unless(z <= -3.f, value * (z * (1.f / 3) + 0.5f));
    if (kActivation == NormActivation::relu) return unless(z <= 0.f, value);
    if (kActivation == NormActivation::leaky) return z > 0.f ? value : value * slope;
    return value;
  }
};

template <NormActivation kActivation>
struct Kind {
  static constexpr NormActivation value = kActivation;
};

// Calls body(kind), for what the activation is compiled as.
template <class F>
FASTCORE_INLINE void with_kind(NormActivation activation, F body) {
  if (activation == NormActivation::none) return body(Kind<NormActivation::none>{});
  if (activation == NormActivation::relu) return body(Kind<NormActivation::relu>{});
  if (activation == NormActivation::leaky) return body(Kind<NormActivation::leaky>{});
  activation < NormActivation::relu6 ? body(Kind<NormActivation::smooth>{}) : body(Kind<NormActivation::hard>{});
}

}  // namespace
}  // namespace fastcore
