"""From a graph and example inputs to passes and their buffers. Needs no adapter."""
