// The work of one GPU thread in each of the gather's kernels. It follows the text of _gather.h.
// Threads share nothing, so the extension can run them one after another for the tests.
#ifndef FASTCORE_GATHER_THREAD_H
#define FASTCORE_GATHER_THREAD_H

namespace gather {

struct Job {
  const Plan& plan;
  const Instruction* instructions;
  const float* numbers;
  bool may_have_taps = true;  // a kernel for which this is false needs half the registers
};

FASTCORE_VOXEL bool is_separable(const Job& job) { return job.may_have_taps && job.plan.mode == kSeparable; }

// An output voxel, and what it reads in every channel. `lower` and `upper` are not for kSeparable.
struct Place {
  int voxel, at[3];
  Tap lower[3], upper[3];
};

FASTCORE_VOXEL Place locate(const Job& job, int voxel) {
  const Plan& plan = job.plan;
  const int height = plan.size[1], width = plan.size[2], mode = plan.mode, padding = plan.padding;
  Place place = {voxel, {voxel / width / height, voxel / width % height, voxel % width}, {}, {}};
  const bool warps = mode == kNearest || mode == kLinear;
  for (int to = 0; to < 3; ++to) {
    float x = 0;
    for (int axis = 0; axis < 3 && warps; ++axis) x += steps_of(plan, job.numbers, axis, to)[place.at[axis]];
    if (plan.displacement) x += reinterpret_cast<const float*>(plan.displacement)[to * voxels_of(plan) + voxel];
    const int size = plan.window[to];
    place.lower[to] = !warps             ? tap(place.at[to] + plan.origin[to], 1.f, size)
                      : mode == kNearest ? nearest(x, size, padding)
                                         : linear(x, size, padding, 0);
    place.upper[to] = linear(x, size, padding, 1);
  }
  return place;
}

FASTCORE_VOXEL long long offset_of(const Plan& plan, int channel, int i, int j, int k) {
  return channel * plan.channel_stride + i * plan.stride[0] + j * plan.stride[1] + k * plan.stride[2];
}

// Runs `count` of the plan's instructions, from number `first`.
FASTCORE_VOXEL float run_instructions(const Job& job, int first, int count, const Place& place, int channel, float v) {
  for (int index = first; index < first + count; ++index) {
    const Instruction& step = job.instructions[job.plan.program + index];
    const int opcode = step.opcode;
    if (opcode == kCast) {
      v = cast(v, step.a.stride);
      continue;
    }
    const float *a = floats_of(step.a, job.numbers, channel), b = *floats_of(step.b, job.numbers, channel);
    if (opcode < kAddBuffer) v = apply(opcode, v, *a, b);
    if (opcode == kAddBuffer) v += a[place.voxel];
    if (opcode > kAddBuffer) {
      bool inside = true;
      for (int axis = 0; axis < 3; ++axis) inside &= place.at[axis] >= a[axis] && place.at[axis] < a[3 + axis];
      if (inside == (opcode == kFillBox)) v = b;
    }
  }
  return v;
}

// Tap number `k` of an output index. It is not `inside` if it is absent.
FASTCORE_VOXEL Tap tap_along(const AxisTaps& taps, int at, int k) {
  const float weight = taps.weights ? taps.weights[at * taps.count + k] : 1.f;
  return {taps.indices ? taps.indices[at * taps.count + k] : at, weight, weight != 0};
}

// It sums one axis at a time, so that two weights that add up to 1 keep a region of ones as it is.
FASTCORE_VOXEL float weighted_sum(const Job& job, const Place& place, int channel) {
  const Plan& plan = job.plan;
  const AxisTaps planes = taps_of(plan, job.numbers, 0), rows = taps_of(plan, job.numbers, 1);
  const AxisTaps columns = taps_of(plan, job.numbers, 2);
  float total = -0.f;  // adding to +0 would change a -0
  for (int i = 0; i < planes.count; ++i) {
    const Tap a = tap_along(planes, place.at[0], i);
    float plane = -0.f;
    for (int j = 0; j < rows.count && a.inside; ++j) {
      const Tap b = tap_along(rows, place.at[1], j);
      float row = -0.f;
      for (int k = 0; k < columns.count && b.inside; ++k) {
        const Tap c = tap_along(columns, place.at[2], k);
        if (!c.inside) continue;
        const float value = read(plan.source, plan.type, offset_of(plan, channel, a.index, b.index, c.index));
        row += run_instructions(job, 0, plan.source_length, place, channel, value) * c.weight;
      }
      plane += b.inside ? row * b.weight : 0.f;
    }
    total += a.inside ? plane * a.weight : 0.f;
  }
  return total;
}

// One voxel, or in mode kLinear the blend of eight.
FASTCORE_VOXEL float sample(const Plan& plan, const Place& place, int channel) {
  float value = -0.f;
  for (int corner = 0; corner < (plan.mode == kLinear ? 8 : 1); ++corner) {
    const Tap a = corner & 4 ? place.upper[0] : place.lower[0], b = corner & 2 ? place.upper[1] : place.lower[1];
    const Tap c = corner & 1 ? place.upper[2] : place.lower[2];
    const long long i = offset_of(plan, channel, a.index, b.index, c.index);
    value +=
        a.inside && b.inside && c.inside ? read(plan.source, plan.type, i) * (a.weight * b.weight * c.weight) : 0.f;
  }
  return value;
}

FASTCORE_VOXEL float value_at(const Job& job, const Place& place, int channel) {
  const Plan& plan = job.plan;
  const float value = is_separable(job) ? weighted_sum(job, place, channel) : sample(plan, place, channel);
  return run_instructions(job, plan.source_length, plan.length, place, channel, value);
}

// All channels of one output voxel.
FASTCORE_VOXEL void store_voxel(const Job& job, int voxel) {
  const Plan& plan = job.plan;
  const Place place = locate(job, voxel);
  const long long voxels = voxels_of(plan);
  if (!moves_wide_items(plan)) {
    for (int c = 0; c < plan.channels; ++c) write(plan.out, plan.out_type, c * voxels + voxel, value_at(job, place, c));
    return;
  }
  Tap from[3];
  for (int axis = 0; axis < 3; ++axis)
    from[axis] = is_separable(job) ? tap_along(taps_of(plan, job.numbers, axis), place.at[axis], 0) : place.lower[axis];
  for (int c = 0; c < plan.channels; ++c)
    move(plan.source, plan.type, offset_of(plan, c, from[0].index, from[1].index, from[2].index),
         from[0].inside && from[1].inside && from[2].inside, plan.out, plan.out_type, c * voxels + voxel);
}

// The index of one output voxel's largest channel. As in torch, the first of equals wins, and NaN beats all.
FASTCORE_VOXEL void label_voxel(const Job& job, int voxel) {
  const Place place = locate(job, voxel);
  float best = 0;
  int label = 0;
  for (int c = 0; c < job.plan.channels; ++c) {
    const float value = value_at(job, place, c);
    if (!c || value > best || (value != value && best == best)) best = value, label = c;
  }
  write(job.plan.out, job.plan.out_type, voxel, label);
}

// A row of the table that `statistics` returns.
struct Summary {
  double count, low, high, mean, squares;
};

FASTCORE_VOXEL float infinity() { return Word{0x7f800000}.value; }

// Of one channel's voxels `first`, `first + step` and so on, or of those among them that are not 0.
FASTCORE_VOXEL Summary summarize(const Job& job, int channel, long long first, int step, bool nonzero) {
  float low = infinity(), high = -infinity();
  double shift = 0, sum = 0,
         squares = 0;  // of the distances from the first value, so that a large mean costs no digits
  int count = 0;
  for (long long voxel = first; voxel < voxels_of(job.plan) && channel < job.plan.channels; voxel += step) {
    const float value = value_at(job, locate(job, voxel), channel);
    if (nonzero && value == 0) continue;
    if (!count++ && value - value == 0) shift = value;
    sum += value - shift, squares += (value - shift) * (value - shift);
    if (value < low || value != value) low = value;
    if (value > high || value != value) high = value;
  }
  const double mean = count ? sum / count : 0;
  return {static_cast<double>(count), low, high, shift + mean, squares - sum * mean};
}

FASTCORE_VOXEL Summary merged(const Summary* parts, int count) {
  Summary total = {0, infinity(), -infinity(), 0, 0};
  for (const Summary* part = parts; part < parts + count; ++part) {
    total.count += part->count, total.mean += part->count * part->mean;
    if (part->low < total.low || part->low != part->low) total.low = part->low;
    if (part->high > total.high || part->high != part->high) total.high = part->high;
  }
  if (total.count) total.mean = total.low == total.high ? total.low : total.mean / total.count;
  for (const Summary* part = parts; part < parts + count; ++part)
    total.squares += part->squares + part->count * (part->mean - total.mean) * (part->mean - total.mean);
  return total;
}

}  // namespace gather

#endif
