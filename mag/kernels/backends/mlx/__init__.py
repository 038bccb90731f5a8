"""Apple Silicon, through MLX. See docs/apple.md."""
