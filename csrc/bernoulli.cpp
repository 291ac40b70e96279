// torch's Bernoulli draws, which make dropout's masks. They take one thread, since each state follows from the last.
#include "bernoulli.h"

#include <cmath>

#include "twister_argument.h"

namespace fastcore::bernoulli {
namespace {

// Fills `output`, and returns the generator's new key and position.
py::tuple draw(const py::bytes& key, int position, double probability, py::handle output) {
  require(probability >= 0 && probability <= 1, "a probability must lie between 0 and 1");
  Twister twister = twister_of(key, position);
  const int64_t count = Tensor(output).numel;
  float* const out = floats(output, count, "the output");
  const Loop fill = dispatch([](auto isa) { return loop(isa); });
  {
    const py::gil_scoped_release unlocked;
    fill(twister, std::ceil(std::ldexp(probability, kBits)), out, count);
  }
  return py::make_tuple(key_of(twister), twister.position);
}

const Binding binding([](py::module_& m) { m.def("bernoulli", draw); });

}  // namespace
}  // namespace fastcore::bernoulli
