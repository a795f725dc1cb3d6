"""The built-in adapters: one module per library, with its known deviations beside it."""
