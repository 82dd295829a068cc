"""The default recipe beside LightGBM on every open dataset. `python -m benchmarks.suite --help` lists the options."""
