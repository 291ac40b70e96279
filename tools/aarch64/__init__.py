"""Cross-compiles the extension for aarch64, and runs its vector loops under qemu."""
