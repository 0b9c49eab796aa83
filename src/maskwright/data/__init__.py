"""Training batches, and the caches behind them."""
