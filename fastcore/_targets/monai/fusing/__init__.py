"""Takes samples through a Compose: by its transforms' rules where they fit, and as MONAI wrote it elsewhere."""
