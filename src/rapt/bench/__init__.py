"""The benchmark: cases, inputs, contenders, timing and results. `rapt bench` is its public face."""
