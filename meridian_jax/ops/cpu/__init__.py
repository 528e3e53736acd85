"""Native CPU kernels: their C++ sources, and the Python that loads and calls them."""
