"""GPU kernels, installed as `fastcore.kernels`. They are internal: `fastcore._ops` launches them."""
