"""TensorRT engines: finding the library, building plans, caching them and running them."""
