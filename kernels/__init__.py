"""GPU kernels, installed as `fastcore.kernels`. They are internal: `fastcore._backends.cuda` launches them."""
