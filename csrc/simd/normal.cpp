// NumPy's legacy normal deviates: MT19937, then Marsaglia's polar method. The compiler vectorises the plain loops.
#include "../normal.h"

#include "twister.h"

namespace fastcore {
namespace {

void draw_points(Twister& twister, Point* points, int64_t n) {
  uint32_t words[kWords];
  double coordinates[kWords / 2];
  for (int64_t found = 0; found < n;) {
    // A candidate takes four words and gives at most one point, so these are all needed.
    const int candidates = n - found < kWords / 4 ? n - found : kWords / 4;
    take_words(twister, words, 4 * candidates);
    for (int i = 0; i < 2 * candidates; ++i)  // 53 bits, as a number in [-1, 1). No step rounds
      coordinates[i] =
          (int32_t(tempered(words[2 * i]) >> 5) * 0x1p-26 - 1) + int32_t(tempered(words[2 * i + 1]) >> 6) * 0x1p-52;
    for (int i = 0; i < candidates; ++i) {
      const Point point{coordinates[2 * i], coordinates[2 * i + 1]};
      const double r2 = squared_radius(point);
      uint64_t bits;
      __builtin_memcpy(&bits, &r2, sizeof bits);
      points[found] = point;
      found += bits - 1 < 0x3ff0000000000000u - 1;  // 0 < r2 < 1, without a branch
    }
  }
}

using Doubles = Register<double>::type;
using Longs = Register<uint64_t>::type;
constexpr int kDoubles = kLanes / 2;

// ln(x) for normal x > 0, to 2^-44 relative: that of a factor m in [sqrt(1/2), sqrt(2)) is 2 atanh((m - 1) / (m + 1)).
FASTCORE_INLINE Doubles logarithm(Doubles x) {
  const Longs biased = ((Longs)x + (0x3ff0000000000000u - 0x3fe6a09e667f3bcdu)) >> 52;
  const Doubles m = (Doubles)((Longs)x - ((biased - 1023) << 52));
  const Doubles exponent = (Doubles)(biased | 0x4330000000000000u) - (0x1p52 + 1023);
  const Doubles s = (m - 1) / (m + 1), s2 = s * s, s4 = s2 * s2;
  const Doubles low = (2 + s2 * (2. / 3)) + s4 * (2. / 5 + s2 * (2. / 7));
  const Doubles high = (2. / 9 + s2 * (2. / 11)) + s4 * (2. / 13 + s2 * (2. / 15));
  return exponent * 0.6931471805599453 + s * (low + s4 * s4 * high);
}

void write_deviates(const Point* points, int64_t total, double mean, double deviation, float* out) {
  constexpr int kBatch = 256;
  alignas(64) double x2[kBatch], y2[kBatch], factors[kBatch];
  for (int64_t start = 0; start < total; start += kBatch, points += kBatch, out += 2 * kBatch) {
    const int n = total - start < kBatch ? total - start : kBatch;
    // Near 1, the last bit of r2 decides the logarithm. Storing the squares rounds them as NumPy does.
    for (int i = 0; i < n; ++i) x2[i] = points[i].x * points[i].x, y2[i] = points[i].y * points[i].y;
    for (int i = n; i % kDoubles; ++i) x2[i] = y2[i] = 0.25;
    asm("" : : "r"(x2), "r"(y2) : "memory");
    for (int i = 0; i < n; i += kDoubles) {
      const Doubles r2 = load<Doubles>(x2 + i) + load<Doubles>(y2 + i);
      store(factors + i, -2 * logarithm(r2) / r2);
    }
    int doubtful = 0;
    const auto deviate = [&](double term) __attribute__((always_inline)) {
      // NumPy's double lies within this of ours, so it rounds to the same float unless the two ends differ.
      const double error = __builtin_fabs(term) * 0x1p-42 + __builtin_fabs(mean) * 0x1p-50;
      const float low = mean + term - error, high = mean + term + error;
      doubtful |= low != high;
      return low;
    };
    for (int i = 0; i < n; ++i) {
      const double factor = __builtin_sqrt(factors[i]) * deviation;
      out[2 * i] = deviate(factor * points[i].y), out[2 * i + 1] = deviate(factor * points[i].x);
    }
    for (int i = 0; doubtful && i < n; ++i) {
      const double factor = polar_factor(points[i]);
      out[2 * i] = scaled_deviate(factor * points[i].y, mean, deviation);
      out[2 * i + 1] = scaled_deviate(factor * points[i].x, mean, deviation);
    }
  }
}

}  // namespace

NormalLoops normal_loops(isa::FASTCORE_ISA) { return {draw_points, write_deviates}; }

}  // namespace fastcore
