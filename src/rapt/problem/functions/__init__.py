"""Score and mask functions: from Python callables to code that every back end evaluates."""
