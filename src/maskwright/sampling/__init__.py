"""Crops and tokens to train on, and the stores behind them."""
